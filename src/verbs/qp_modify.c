/* ibv_modify_qp and ibv_query_qp. */
#include <stdio.h>

#include "diag/check/check.h"
#include "diag/explain.h"
#include "diag/text.h"
#include "diag/trace.h"
#include "os/clock.h"
#include "os/guard.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/observe.h"
#include "verbs/profile.h"
#include "verbs/qp.h"

#define VERB "ibv_modify_qp"

static void name_attributes(char *out, size_t size, int mask)
{
    static const char *const names[] = {"STATE",
                                        "CUR_STATE",
                                        "EN_SQD_ASYNC_NOTIFY",
                                        "ACCESS_FLAGS",
                                        "PKEY_INDEX",
                                        "PORT",
                                        "QKEY",
                                        "AV",
                                        "PATH_MTU",
                                        "TIMEOUT",
                                        "RETRY_CNT",
                                        "RNR_RETRY",
                                        "RQ_PSN",
                                        "MAX_QP_RD_ATOMIC",
                                        "ALT_PATH",
                                        "MIN_RNR_TIMER",
                                        "SQ_PSN",
                                        "MAX_DEST_RD_ATOMIC",
                                        "PATH_MIG_STATE",
                                        "CAP",
                                        "DEST_QPN",
                                        [25] = "RATE_LIMIT"};
    size_t used = 0;

    out[0] = '\0';
    for (unsigned bit = 0; bit < 32 && used < size; bit++)
        if ((unsigned)mask >> bit & 1)
            used += (size_t)snprintf(out + used, size - used, "%sIBV_QP_%s", used ? ", " : "",
                                     bit < ARRAY_SIZE(names) && names[bit] ? names[bit] : "(unknown)");
}

/* What is allowed for the first of these attributes. */
static const char *allowed_values(int mask)
{
    switch (mask & -mask) {
    case IBV_QP_CUR_STATE:
        return "cur_qp_state must be the present state";
    case IBV_QP_PKEY_INDEX:
        return "pkey_index must be 0";
    case IBV_QP_PORT:
        return "port_num must be 1";
    case IBV_QP_PATH_MTU:
        return "path_mtu must be one of IBV_MTU_256 to IBV_MTU_4096, not a number of bytes";
    case IBV_QP_TIMEOUT:
    case IBV_QP_MIN_RNR_TIMER:
        return "it is a code from 0 to 31";
    case IBV_QP_RETRY_CNT:
    case IBV_QP_RNR_RETRY:
        return "it may be at most 7";
    case IBV_QP_MAX_QP_RD_ATOMIC:
    case IBV_QP_MAX_DEST_RD_ATOMIC:
        return "it may be at most the max_qp_rd_atom of ibv_query_device";
    case IBV_QP_DEST_QPN:
        return "dest_qp_num has only 24 bits; check its byte order";
    case IBV_QP_ALT_PATH:
        return "alt_port_num must be 1, alt_pkey_index 0 and alt_timeout at most 31";
    case IBV_QP_PATH_MIG_STATE:
        return "arming needs an alternate path";
    default:
        return "see ibv_modify_qp(3)";
    }
}

static const char *transition_advice(const struct qp *qp)
{
    if (qp->state == IBV_QPS_ERR)
        return "only RESET leads out of ERR";
    if (qp->attr.sq_draining)
        return "its send queue is still draining";
    return "the way up is RESET, INIT, RTR, RTS, a step at a time";
}

static int check(struct verbs_qp *vqp, const struct ibv_qp_attr *attr, int mask)
{
    static const char *const problems[] = {
        [REFUSED_MISSING] = "also needs", [REFUSED_EXTRA] = "does not allow", [REFUSED_VALUE] = "has a bad value for"};
    const struct qp *qp = &vqp->engine.qp;
    struct modify_refusal refusal;
    char names[192];

    if (vqp->inherited)
        return refuse(EINVAL, VERB, "QP %#x belongs to the parent process", qp->number);
    if (qp_may_modify(qp, attr, mask, &refusal))
        return 0;
    const char *from = state_name(qp->state), *to = mask & IBV_QP_STATE ? state_name(attr->qp_state) : from;
    if (refusal.reason == REFUSED_TRANSITION)
        return refuse(EINVAL, VERB, "QP %#x cannot go from %s to %s; %s", qp->number, from, to, transition_advice(qp));
    name_attributes(names, sizeof names, refusal.attributes);
    return refuse(EINVAL, VERB, "going from %s to %s, QP %#x %s %s%s%s", from, to, qp->number, problems[refusal.reason],
                  names, refusal.reason == REFUSED_VALUE ? ": " : " in attr_mask",
                  refusal.reason == REFUSED_VALUE ? allowed_values(refusal.attributes) : "");
}

static int resolve_path(struct path *path, struct verbs_qp *vqp, const struct ibv_ah_attr *attr)
{
    if (device_resolve_path(vqp->device, attr, path, VERB))
        return EINVAL;
    if (gid_is_multicast(&path->destination))
        return refuse(EINVAL, VERB, "a connected QP cannot have a multicast destination");
    return device_await_neighbour(vqp->device, path, VERB);
}

/* This asks the kernel for routes, so it holds no lock of the data path. A wrong transition is refused first. */
static int resolve_paths(struct verbs_qp *vqp, const struct ibv_qp_attr *attr, int mask, struct path *path,
                         struct path *alternate)
{
    if (!(mask & (IBV_QP_AV | IBV_QP_ALT_PATH)))
        return 0;
    lock_take(&vqp->engine.lock);
    int error = check(vqp, attr, mask);
    lock_give(&vqp->engine.lock);
    if (!error && mask & IBV_QP_AV)
        error = resolve_path(path, vqp, &attr->ah_attr);
    if (!error && mask & IBV_QP_ALT_PATH)
        error = resolve_path(alternate, vqp, &attr->alt_ah_attr);
    return error;
}

static int set_paths(struct verbs_qp *vqp, const struct ibv_qp_attr *attr, int mask, const struct path *path,
                     const struct path *alternate)
{
    uint32_t dest_qp = mask & IBV_QP_DEST_QPN ? attr->dest_qp_num : vqp->engine.qp.attr.dest_qp_num;
    bool sets_path = mask & IBV_QP_AV, sets_alternate = mask & IBV_QP_ALT_PATH;

    if (sets_path)
        worker_prepare_path(vqp->engine.worker, path, vqp->device->netdev.index);
    if (sets_alternate)
        worker_prepare_path(vqp->engine.worker, alternate, vqp->device->netdev.index);
    int error = engine_qp_set_peers(&vqp->engine, sets_path ? path : NULL, sets_alternate ? alternate : NULL, dest_qp);
    if (error == EADDRNOTAVAIL)
        return refuse(error, VERB, "the device could not bind %s",
                      gid_text(&(sets_path ? path : alternate)->source).text);
    if (error)
        errno = error;
    return error;
}

static void note_transition(struct verbs_qp *vqp, enum ibv_qp_state to)
{
    trace_state(&vqp->engine.qp, to);
    explain_transition(&vqp->diag, to);
    if (to == IBV_QPS_RESET && vqp->diag.checks)
        checks_reset(vqp->diag.checks);
}

static int modify(struct verbs_qp *vqp, const struct ibv_qp_attr *attr, int mask, const struct path *path,
                  const struct path *alternate)
{
    struct qp *qp = &vqp->engine.qp;

    int error = check(vqp, attr, mask);
    if (!error)
        error = set_paths(vqp, attr, mask, path, alternate);
    if (error)
        return error;
    if (qp->service == SERVICE_UD && qp->state <= IBV_QPS_INIT)
        qp->mtu = device_mtu(vqp->device);
    if (mask & IBV_QP_STATE)
        note_transition(vqp, attr->qp_state);
    if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET) {
        cq_purge(vqp->send_cq, qp->number);
        cq_purge(vqp->receive_cq, qp->number);
    }
    engine_qp_modify(&vqp->engine, attr, mask, path, alternate);
    observe_modified(vqp, mask);
    return 0;
}

/* As in the kernel, each end of XRC ignores the other's attributes, so that programs can treat both like RC. */
static int ignored_attributes(enum ibv_qp_type type)
{
    if (type == IBV_QPT_XRC_SEND)
        return IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    return type == IBV_QPT_XRC_RECV ? IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY : 0;
}

int device_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    CONTROL_SCOPE();
    GUARD_SCOPE();
    if (object_check(qp, OBJECT_QP, VERB))
        return errno;
    struct verbs_qp *vqp = verbs_qp_resolve(qp);
    struct path path = {0}, alternate = {0};

    mask &= ~ignored_attributes(qp->qp_type);
    struct read_depths depths = vqp->read_depths;
    struct ibv_qp_attr adjusted;
    if (profile_is_on()) {
        adjusted = *attr;
        attr = &adjusted;
        if (qp_profile_adjust(attr, mask, &depths))
            return errno;
    }
    int error = resolve_paths(vqp, attr, mask, &path, &alternate);
    if (error)
        return error;
    if (mask & IBV_QP_STATE && !vqp->inherited)
        adapter_before_transition(&vqp->engine, attr->qp_state);
    worker_lock(adapter_worker());
    lock_take(&vqp->engine.lock);
    error = modify(vqp, attr, mask, &path, &alternate);
    if (!error)
        vqp->read_depths = depths;
    if (!error && mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    lock_give(&vqp->engine.lock);
    worker_unlock(adapter_worker());
    return error;
}

int device_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
    if (object_check(qp, OBJECT_QP, "ibv_query_qp"))
        return errno;
    struct verbs_qp *vqp = verbs_qp_resolve(qp);

    lock_take(&vqp->engine.lock);
    qp_query(&vqp->engine.qp, attr);
    if (profile_is_on()) {
        attr->max_rd_atomic = vqp->read_depths.initiator;
        attr->max_dest_rd_atomic = vqp->read_depths.responder;
    }
    if (qp->qp_type == IBV_QPT_UD)
        attr->path_mtu = mtu_code(vqp->engine.qp.mtu);
    if (mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    lock_give(&vqp->engine.lock);
    *init = (struct ibv_qp_init_attr){
        qp->qp_context, qp->send_cq, qp->recv_cq, qp->srq, attr->cap, qp->qp_type, vqp->engine.qp.signal_all};
    return 0;
}
