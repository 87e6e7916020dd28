#include "link/udp/liveness.h"

#include <errno.h>
#include <stdio.h>

#include "fabric/local.h"
#include "link/udp/udp.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/settings.h"

/* How long a running process may take to answer, and the least time between two probes. */
#define ANSWER_TIME MILLISECONDS(10)

static struct socket_name {
    char text[24];
} socket_name(uint8_t slot)
{
    struct socket_name name;
    snprintf(name.text, sizeof name.text, "door/%u", slot);
    return name;
}

/* A process that cannot answer must not seem to be stopped, so it stops listening. */
static void answer(struct watch *watch)
{
    struct udp_link *udp = CONTAINER_OF(watch, struct udp_link, probe_listener);

    /* What the prober has sent may still be unread. */
    if (udp_has_backlog(udp, clock_now()))
        return;
    int fd = local_accept(watch->fd, NULL);
    if (fd < 0 && errno != EAGAIN && errno != EACCES)
        event_loop_close_watch(&udp->link.links->loop, watch);
    descriptor_close(fd);
}

void liveness_probe_listen(struct udp_link *udp)
{
    struct event_loop *loop = &udp->link.links->loop;

    udp->probe_listener = (struct watch){local_listen(settings()->port, socket_name(udp->slot).text), answer};
    if (event_loop_add(loop, &udp->probe_listener, EPOLLIN))
        event_loop_close_watch(loop, &udp->probe_listener);
}

static void end_probe(struct watch *watch)
{
    event_loop_close_watch(CONTAINER_OF(watch, struct liveness_probe, watch)->loop, watch);
}

bool liveness_is_unanswered(struct udp_link *udp, uint8_t slot, uint64_t now)
{
    struct liveness_probe *probe = &udp->probes[slot];

    if (!probe->loop)
        *probe = (struct liveness_probe){.watch = {-1, end_probe}, .loop = &udp->link.links->loop};
    if (now < probe->sent_at + ANSWER_TIME)
        return false;
    if (probe->watch.fd >= 0 && !local_is_hung_up(probe->watch.fd))
        return true;
    end_probe(&probe->watch);
    probe->sent_at = now;
    probe->watch.fd = local_connect(settings()->port, socket_name(slot).text, NULL);
    if (event_loop_add(probe->loop, &probe->watch, EPOLLIN))
        end_probe(&probe->watch);
    return false;
}
