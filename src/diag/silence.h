/* Chooses the best of what is known about why a QP gets no answer. These run under the QP's lock. */
#pragma once

#include "diag/inquiry.h"
#include "diag/text.h"

/* Adds the cause, and returns whether it is more than the usual list of things to check. */
bool silence_add_cause(struct text *text, const struct verbs_qp *vqp, const struct qp_facts *peer, uint64_t waited);

/* Keeps a cause that has been printed, to repeat when the retries run out. */
void silence_remember(struct verbs_qp *vqp, const struct text *cause);

static inline uint64_t accepted_packets(const struct verbs_qp *vqp)
{
    return vqp->engine.counters[COUNTER_RECEIVED_PACKETS] - vqp->engine.counters[COUNTER_DROPPED_PACKETS];
}
