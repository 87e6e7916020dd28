/* Says in plain words why a QP failed or is getting nowhere, and keeps quiet about races and teardown. */
#pragma once

#include "verbs/qp.h"

/* These run under the QP's lock. */

void explain_failure(struct queue_pair *pair, const struct send_wqe *request, const struct packet *packet);

/* `pair` is NULL if the packet is for no QP of ours. */
void explain_drop(struct queue_pair *pair, const struct diagnosis *why, const struct path *path,
                  const struct packet *packet);

/* The oldest request has met an RNR NAK, or is being sent again for want of an answer. */
void explain_rnr(struct queue_pair *pair);
void explain_silence(struct queue_pair *pair);

/* The QP's timer has run. */
void explain_review(struct queue_pair *pair, uint64_t now);

/* The QP is about to be reset or destroyed. */
void explain_reset(struct queue_pair *pair);

/* The connection manager has ended this QP's connection. Needs the control lock. */
void explain_disconnected(uint32_t qp_number);

/* A packet or a connection message came in another format than --link says. */
void explain_link_format(const struct path *path);
