/* Says in plain words why a QP failed or is getting nowhere, and keeps quiet about races and teardown. */
#pragma once

#include "verbs/qp.h"

/* These run under the QP's lock. */

void explain_failure(struct verbs_qp *vqp, const struct send_wqe *request, const struct packet *packet);

/* `vqp` is NULL if the packet is for no QP of ours. */
void explain_drop(struct verbs_qp *vqp, const struct diagnosis *why, const struct path *path,
                  const struct packet *packet);

/* The oldest request has met an RNR NAK, or is being sent again for want of an answer. */
void explain_rnr(struct verbs_qp *vqp);
void explain_silence(struct verbs_qp *vqp);

/* The QP's timer has run. */
void explain_review(struct verbs_qp *vqp, uint64_t now);

/* The QP is about to be reset or destroyed. */
void explain_reset(struct verbs_qp *vqp);

/* The connection manager has ended this QP's connection. Needs the control lock. */
void explain_disconnected(uint32_t qp_number);

/* A packet or a connection message came in another format than --link says. */
void explain_link_format(const struct path *path);

/* As worker_ops.report. */
void explain_event(struct worker *worker, const struct engine_event *event);
