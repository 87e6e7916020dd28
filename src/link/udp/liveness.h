/*
 * Tells a process on this host that is not running (stopped in a debugger, frozen or starved) from one that has
 * nothing to say, when there is no ring to show it. A probe is a connection to its control socket, which a running
 * process closes as soon as it has read its UDP sockets. It sends a byte first if they have overflowed lately. All of
 * this needs the worker's lock.
 */
#pragma once

#include "link/ops.h"
#include "os/event_loop.h"

struct udp_link;

/* Zero to begin with. A process has at most one probe under way to each slot. */
struct liveness {
    unsigned deferred_count;
    int deferred[256]; /* others' probes, which wait until a round leaves our UDP sockets empty */
    struct liveness_probe {
        struct watch watch;
        struct event_loop *loop; /* NULL before the first probe */
        uint64_t sent_at;
        bool overflowed; /* by the latest answer */
    } sent[256];
};

void liveness_serve(struct link *link, int connection, const void *body, size_t size, int passed);
void liveness_answer_deferred(struct udp_link *udp, uint64_t now);

/* What the earlier probes of a slot show. If none is waiting for its answer, this sends another. */
enum silence_cause liveness_probe(struct udp_link *udp, uint8_t slot, uint64_t now);
