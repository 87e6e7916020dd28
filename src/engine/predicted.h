/*
 * The engine's part of header prediction (transport/predicted.h): short packets between a QP and a shared link, with no
 * scheduler, round or clock in between. Whatever it leaves, the general path takes up as if it had not been tried.
 */
#pragma once

#include "engine/worker.h"

/* Says whether a locked QP is one that prediction serves. Call it when its state or path may have changed. */
void predicted_review(struct engine_qp *eqp);

/* Sends a locked QP's requests, and the ACK that it owes. False if some are left. */
bool predicted_send(struct engine_qp *eqp);

/*
 * Takes a locked shard's short packets, and adds to the round. An ACK may wait `ack_delay` during a stand-by. Signals
 * must be deferred. False if it has left work for shard_run.
 */
bool predicted_receive(struct worker *worker, struct shard *shard, uint64_t ack_delay, struct round *round);
