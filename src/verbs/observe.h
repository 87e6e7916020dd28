/*
 * --log trace, --check and --adapter stand between the engine and the transport only when they are on, so that the
 * data path need not ask.
 */
#pragma once

#include "verbs/qp.h"

/* verbs_qp_ops and worker_receive, or wrappers that trace and check. These need the control lock. */
const struct transport_ops *observe_operations(void);
void observe_worker(struct worker *worker);

bool observe_is_on(void);

/* For a QP that is `observed`. A free slot is about to be filled in. Returns 0 or an errno that has been explained. */
int observe_request(struct verbs_qp *vqp, uint32_t ahead, unsigned opcode);
/* Likewise, as verbs_qp_post_and_unlock. */
void observe_post_and_unlock(struct verbs_qp *vqp, uint32_t count);

/* The attributes in `mask` have just been changed. Needs the control lock, the worker's and the QP's. */
void observe_modified(struct verbs_qp *vqp, int mask);
