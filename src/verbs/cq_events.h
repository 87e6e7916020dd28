/* Completion events, which a sender on this host may announce before the completion is there (link/event_slots.h). */
#pragma once

#include "verbs/cq.h"

struct engine_qp;

/*
 * For a locked CQ that has just been disarmed by an event. Returns whether the caller must still raise it, once it has
 * given the lock. `eqp` is the QP whose completion it is, or NULL.
 */
bool cq_take_event_slot(struct cq *cq, struct engine_qp *eqp, bool is_receive);

/* For a locked CQ that has just been armed. Returns whether it shows that to senders. */
bool cq_arm_event_slot(struct cq *cq);

/* The program has had an event of this CQ, and has yet to acknowledge it. */
void cq_note_event(struct cq *cq);

/* As event_queue.find_event, for a completion channel. */
bool channel_find_event(struct event_queue *events);

/* Comes before the CQ's events are retired, and again after, since the last of them may have opened a slot. */
void cq_close_event_slot(struct cq *cq);
