/*
 * The requester's side of transport_ops.record_ack on shared memory. A peer may die with an ACK unsent, but it has left
 * the PSN in our ring, and the QP is given that ACK here. All of this needs the worker's lock.
 */
#pragma once

#include "engine/worker.h"

/* Fetches what the peer has recorded for one QP, or for all that use a channel. Neither takes a QP's lock. */
void last_ack_collect(struct engine_qp *eqp);
void last_acks_collect(struct links *links, const struct link_channel *channel);

void last_ack_discard(struct engine_qp *eqp);

/* For a round in which the worker has `last_acks`. */
void last_acks_deliver(struct worker *worker, uint64_t now);
