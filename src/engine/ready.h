/*
 * The ready list: QPs that have received something in this round, and so may have an ACK or more requests to send. It
 * also decides when an ACK waits for the program's reply. Each shard has one, under its lock.
 */
#pragma once

#include "engine/worker.h"

void ready_add(struct engine_qp *eqp);
void ready_remove(struct engine_qp *eqp);

/* Lets each send. An ACK may wait `ack_delay` for a reply, and its QP then stays in the list. */
void ready_run(struct shard *shard, uint64_t now, uint64_t ack_delay);

/* Makes only that choice, for a locked QP. It is in the list afterwards if its ACK waits. */
bool ready_defer_ack(struct engine_qp *eqp, uint64_t delay);

/* Sends every ACK. False if a QP's lock was not free by `limit`, a real time. */
bool ready_flush(struct worker *worker, const struct timespec *limit);

/* Sends what has just been posted on a locked QP, with the ACK that it owes. Needs no other lock. */
enum unsent ready_send_reply(struct engine_qp *eqp, uint64_t now);
