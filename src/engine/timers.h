/*
 * A heap of the QPs that have a deadline. Most deadlines move later before they come, so a QP is left in at its old
 * time and looked at then. The data path thus takes the heap's lock about once a timeout, not once a packet.
 */
#pragma once

#include "engine/worker.h"

/* Makes room for this many QPs, so that arming never fails. False if there is no memory. */
bool timers_reserve(struct timers *timers, size_t count);

/* These need the QP's lock. */
NOINLINE void timers_arm(struct engine_qp *eqp, uint64_t deadline);
void timers_remove(struct engine_qp *eqp);

/* Call after anything that may have brought the QP's deadline forward. */
static inline void timers_update(struct engine_qp *eqp)
{
    uint64_t deadline = qp_deadline(&eqp->qp);
    if (deadline < eqp->armed_for)
        timers_arm(eqp, deadline);
}

/* Runs a bounded number of those that are due. Needs the worker's lock. */
void timers_run(struct worker *worker, uint64_t now);
