/* The links that a real process has. */
#include <errno.h>

#include "link/shm/shm.h"
#include "link/udp/udp.h"

int links_open(struct links *links, uint8_t slot)
{
    struct udp_link *udp = udp_new(slot);
    if (!udp)
        return ENOMEM;
    struct shm_link *shm = shm_new(slot);
    if (!shm) {
        udp_free(udp);
        return ENOMEM;
    }
    /* Without the loop, everything still works over UDP. */
    event_loop_open(&links->loop);
    links_add(links, &shm->link, &shm_ops);
    links_add(links, &udp->link, &udp_ops);
    shm_listen(shm);
    liveness_probe_listen(udp);
    return 0;
}
