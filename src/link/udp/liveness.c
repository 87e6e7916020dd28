#include "link/udp/liveness.h"

#include <errno.h>
#include <stdio.h>

#include "fabric/local.h"
#include "link/udp/udp.h"
#include "os/descriptor.h"
#include "os/settings.h"

/* How long a running process may take to answer, and the least time between two probes. */
#define ANSWER_TIME MILLISECONDS(10)

/* What the prober has sent may still be unread, however briefly we have been running again. */
void liveness_serve(struct link *link, int connection, const void *body, size_t size, int passed)
{
    struct liveness *liveness = &udp_of(link)->liveness;

    descriptor_close(passed);
    if (liveness->deferred_count < ARRAY_SIZE(liveness->deferred))
        liveness->deferred[liveness->deferred_count++] = connection;
    else
        descriptor_close(connection);
}

void liveness_answer_deferred(struct udp_link *udp, uint64_t now)
{
    struct liveness *liveness = &udp->liveness;

    while (liveness->deferred_count) {
        int connection = liveness->deferred[--liveness->deferred_count];
        if (udp_has_overflowed(udp, now))
            local_send(connection, "", 1, -1);
        descriptor_close(connection);
    }
}

/* Returns a connection, or -1 if the slot has no process that can answer. */
static int send_probe(uint8_t slot)
{
    int fd = control_socket_connect(slot, CONTROL_PROBE);

    /* Releases without a control socket have this one, on which connecting is the whole probe. */
    if (fd < 0 && errno == ECONNREFUSED) {
        char name[sizeof "door/255"];
        snprintf(name, sizeof name, "door/%u", slot);
        return local_connect(settings()->port, name, NULL);
    }
    if (fd >= 0 && control_socket_send(fd, CONTROL_PROBE, NULL, 0, -1)) {
        descriptor_close(fd);
        return -1;
    }
    return fd;
}

static void end_probe(struct watch *watch)
{
    struct liveness_probe *probe = CONTAINER_OF(watch, struct liveness_probe, watch);

    if (watch->fd >= 0)
        probe->overflowed = local_receive(watch->fd, &(char){0}, 1, NULL) == 1;
    event_loop_close_watch(probe->loop, watch);
}

static void renew_probe(struct liveness_probe *probe, uint8_t slot, uint64_t now)
{
    end_probe(&probe->watch);
    probe->sent_at = now;
    probe->watch.fd = send_probe(slot);
    if (event_loop_add(probe->loop, &probe->watch, EPOLLIN)) {
        end_probe(&probe->watch);
        probe->overflowed = false;
    }
}

enum silence_cause liveness_probe(struct udp_link *udp, uint8_t slot, uint64_t now)
{
    struct liveness_probe *probe = &udp->liveness.sent[slot];

    if (!probe->loop)
        *probe = (struct liveness_probe){.watch = {-1, end_probe}, .loop = &udp->link.links->loop};
    if (now >= probe->sent_at + ANSWER_TIME) {
        if (probe->watch.fd >= 0 && !local_is_hung_up(probe->watch.fd))
            return SILENCE_UNREAD;
        renew_probe(probe, slot, now);
    }
    return probe->overflowed ? SILENCE_OVERFLOW : SILENCE_UNEXPLAINED;
}
