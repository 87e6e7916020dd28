/*
 * The QPs that have received something and may have something to send, and when their ACKs go. The engine's lock covers
 * the list.
 */
#pragma once

#include "engine/scheduler.h"

void attention_add(struct verbs_qp *vqp);
void attention_remove(struct verbs_qp *vqp);

/* Lets each send. An ACK may wait `ack_patience` for a reply, and its QP then stays in the list. */
void attention_serve(uint64_t now, uint64_t ack_patience);

/* Sends every ACK. False if a QP's lock was not free by `limit`, a real time. */
bool attention_flush(const struct timespec *limit);

/* Sends what has just been posted on a locked QP, with the ACK that it owes. Needs no other lock. */
enum backlog_state attention_reply(struct verbs_qp *vqp, uint64_t now);

void attention_after_fork(void);
