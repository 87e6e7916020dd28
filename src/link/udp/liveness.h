/*
 * Tells a process on this host that is not running (stopped in a debugger, frozen or starved) from one that has
 * nothing to say, when there is no ring to show it. A probe is a connection, which a running process closes at once.
 * All of this needs the worker's lock.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "os/event_loop.h"

struct udp_link;

struct liveness_probe {
    struct watch watch;
    struct event_loop *loop; /* NULL before the first probe */
    uint64_t sent_at;
};

void liveness_probe_listen(struct udp_link *udp);

/* Whether the slot's owner has left an earlier probe unanswered. If none is waiting, this sends one. */
bool liveness_is_unanswered(struct udp_link *udp, uint8_t slot, uint64_t now);
