/*
 * A heap of the QPs that have a deadline. Most deadlines move later before they come, so a QP is left in at its old
 * time and looked at then. The data path thus takes the heap's lock about once a timeout, not once a packet.
 */
#pragma once

#include "verbs/qp.h"

/* Makes room for one more QP, so that arming never fails. False if there is no memory. */
bool timers_add(struct verbs_qp *vqp);
void timers_remove(struct verbs_qp *vqp);

void timers_arm(struct verbs_qp *vqp, uint64_t deadline);

/* Call with the QP locked, after anything that may have brought its deadline forward. */
static inline void timers_update(struct verbs_qp *vqp)
{
    uint64_t deadline = qp_deadline(&vqp->qp);
    if (deadline < vqp->armed_for)
        timers_arm(vqp, deadline);
}

/* The earliest time in the heap, or NEVER. */
uint64_t timers_earliest(void);

/* Takes out a QP whose time has come, or NULL. The caller, with the engine's lock, sets its `armed_for` to NEVER. */
struct verbs_qp *timers_take_due(uint64_t now);

void timers_after_fork(void);
