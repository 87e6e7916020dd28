/* The links that a real process has. */
#include <errno.h>

#include "link/shm/shm.h"
#include "link/udp/udp.h"
#include "os/settings.h"

int links_open(struct links *links, uint8_t slot, control_handler *serve_ring_offer, control_handler *serve_probe)
{
    struct udp_link *udp = udp_new(slot);
    if (!udp)
        return ENOMEM;

    /* Without the loop or shared memory, everything still works over UDP. */
    bool has_loop = event_loop_open(&links->loop) == 0;
    struct shm_link *shm = has_loop && !settings()->wire ? shm_new(slot, serve_ring_offer) : NULL;
    if (shm)
        links_add(links, &shm->link, &shm_ops);
    links_add(links, &udp->link, &udp_ops);
    control_socket_handle(CONTROL_OFFER_RING, shm ? serve_ring_offer : NULL);
    control_socket_handle(CONTROL_PROBE, serve_probe);
    return 0;
}
