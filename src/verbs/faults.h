/*
 * Calls that fail before they do anything: because a fault says so, or because their device has failed or gone. An int
 * is 0, or an errno that has been set and explained.
 */
#pragma once

#include "verbs/adapter.h"
#include "verbs/qp.h"

/* Off the data path. These take the control lock. */

/* `ibv` is the context or object that the verb acts on. It is not read, so a bad one is left for the verb to refuse. */
int fault_in_call(enum verb verb, const void *ibv);
int fault_in_modify_qp(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask);
int fault_in_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *attr);

/* For a call that has no context. `device` and `peer` may be NULL. */
int fault_on_device(enum verb verb, const struct device *device, const struct gid *peer);

/* Warns, once, of a device= that fits none of the process's devices. Needs the control lock. */
void faults_check_devices(void);

/* On the data path. Call them only if `faults_strike`, which costs one load. */

static inline bool faults_strike(const struct worker *worker, enum fault_action action)
{
    return stage_has(&worker->links.stage, FAULT_BIT(action));
}

/* FAULT_FAIL. These need the QP's lock. The first request of a list or batch decides which rules fit. */
int fault_in_post_send(struct verbs_qp *vqp, enum verb verb, const struct ibv_send_wr *wr);
int fault_in_wr_complete(struct verbs_qp *vqp);
int fault_in_post_recv(struct verbs_qp *vqp);

/* FAULT_FAIL, in a call on a CQ or an SRQ. */
int fault_in_queue(enum verb verb, const struct object *queue);

/* FAULT_SEND_STATUS. Marks those of the `count` requests about to be posted that are to fail. Needs the QP's lock. */
void faults_force_statuses(struct verbs_qp *vqp, uint32_t count);
