/*
 * UC and UD packets that wait for a receive. An adapter delivers while the program reposts, but we may take a whole
 * queue's worth before the program runs again, and would drop what it is about to make room for. So a QP keeps copies
 * for a while, and the link goes on. All of this needs the worker's lock.
 */
#pragma once

#include "engine/worker.h"

enum {
    /* For all of a worker's QPs: as much as the largest socket buffer, which a paced sender fills in 16 ms. */
    MAX_HELD_BYTES = 8 << 20,
    /* A QP that holds this much asks its senders to pause. */
    PAUSE_HELD_BYTES = 256 << 10,
};

/* For a locked UC or UD QP. True if the packet has been kept, or dropped for want of room. */
bool hold_packet(struct engine_qp *eqp, const struct arrival *arrival, uint64_t now);

/* Gives each QP the packets that need wait no longer, a bounded number of them. */
void hold_run(struct worker *worker, uint64_t now);

void hold_discard(struct engine_qp *eqp);
