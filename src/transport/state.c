/* The QP state machine and its attributes. */
#include "transport/internal.h"

enum kind { UD, UC, RC, XRC_INITIATOR, XRC_TARGET, KINDS };

enum {
    INITIAL = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    PATH = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
    RESPONDER = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    REQUESTER = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
    ACCESS = IBV_QP_ACCESS_FLAGS,
    AT_RTR = IBV_QP_ALT_PATH | ACCESS | IBV_QP_PKEY_INDEX,
    LIVE = IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | ACCESS | IBV_QP_PATH_MIG_STATE,
    LIVE_UD = IBV_QP_CUR_STATE | IBV_QP_QKEY,
    LIVE_RNR = LIVE | IBV_QP_MIN_RNR_TIMER,
    DRAINED = AT_RTR | IBV_QP_AV | IBV_QP_PATH_MIG_STATE,
    NOTIFY = IBV_QP_EN_SQD_ASYNC_NOTIFY,
    SQ_PSN = IBV_QP_SQ_PSN,
};

static const struct transition {
    enum ibv_qp_state from, to;
    int required[KINDS], optional[KINDS];
} transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT,
     .required = {INITIAL | IBV_QP_QKEY, INITIAL | ACCESS, INITIAL | ACCESS, INITIAL | ACCESS, INITIAL | ACCESS}},
    {IBV_QPS_INIT, IBV_QPS_INIT,
     .optional = {INITIAL | IBV_QP_QKEY, INITIAL | ACCESS, INITIAL | ACCESS, INITIAL | ACCESS, INITIAL | ACCESS}},
    {IBV_QPS_INIT, IBV_QPS_RTR, .required = {0, PATH, PATH | RESPONDER, PATH, PATH | RESPONDER},
     .optional = {IBV_QP_PKEY_INDEX | IBV_QP_QKEY, AT_RTR, AT_RTR, AT_RTR, AT_RTR}},
    {IBV_QPS_RTR, IBV_QPS_RTS,
     .required = {SQ_PSN, SQ_PSN, SQ_PSN | REQUESTER, SQ_PSN | REQUESTER, SQ_PSN | IBV_QP_TIMEOUT},
     .optional = {LIVE_UD, LIVE, LIVE_RNR, LIVE, LIVE_RNR}},
    {IBV_QPS_RTS, IBV_QPS_RTS, .optional = {LIVE_UD, LIVE, LIVE_RNR, LIVE, LIVE_RNR}},
    {IBV_QPS_SQD, IBV_QPS_RTS, .optional = {LIVE_UD, LIVE, LIVE_RNR, LIVE, LIVE_RNR}},
    {IBV_QPS_RTS, IBV_QPS_SQD, .optional = {NOTIFY, NOTIFY, NOTIFY, NOTIFY, NOTIFY}},
    {IBV_QPS_SQD, IBV_QPS_SQD,
     .optional = {IBV_QP_PKEY_INDEX | IBV_QP_QKEY, DRAINED, DRAINED | IBV_QP_PORT | REQUESTER | RESPONDER,
                  DRAINED | IBV_QP_PORT | REQUESTER, DRAINED | IBV_QP_PORT | IBV_QP_TIMEOUT | RESPONDER}},
    {IBV_QPS_SQE, IBV_QPS_RTS, .optional = {LIVE_UD, IBV_QP_CUR_STATE | ACCESS}},
};

static enum kind kind_of(const struct qp *qp)
{
    switch (qp->type) {
    case IBV_QPT_UD:
        return UD;
    case IBV_QPT_UC:
        return UC;
    case IBV_QPT_XRC_SEND:
        return XRC_INITIATOR;
    case IBV_QPT_XRC_RECV:
        return XRC_TARGET;
    default:
        return RC;
    }
}

static const struct transition *find_transition(enum ibv_qp_state from, enum ibv_qp_state to)
{
    static const struct transition bare;

    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        return &bare;
    for (size_t i = 0; i < ARRAY_SIZE(transitions); i++)
        if (transitions[i].from == from && transitions[i].to == to)
            return &transitions[i];
    return NULL;
}

/* The attributes whose values are out of range, whether or not they are being set. */
static int bad_values(const struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    bool has_alternate = mask & IBV_QP_ALT_PATH || qp->attr.alt_port_num;
    int bad = 0;

    /* Each test reads its field only if it is being set: the others may be uninitialised. */
#define REQUIRE(attribute, condition) bad |= mask & (attribute) && !(condition) ? (attribute) : 0
    REQUIRE(IBV_QP_CUR_STATE, attr->cur_qp_state == qp->state);
    REQUIRE(IBV_QP_PKEY_INDEX, attr->pkey_index == 0);
    REQUIRE(IBV_QP_PORT, attr->port_num == 1);
    REQUIRE(IBV_QP_PATH_MTU, attr->path_mtu >= IBV_MTU_256 && attr->path_mtu <= IBV_MTU_4096);
    REQUIRE(IBV_QP_TIMEOUT, attr->timeout <= 31);
    REQUIRE(IBV_QP_RETRY_CNT, attr->retry_cnt <= 7);
    REQUIRE(IBV_QP_RNR_RETRY, attr->rnr_retry <= 7);
    REQUIRE(IBV_QP_MIN_RNR_TIMER, attr->min_rnr_timer <= 31);
    REQUIRE(IBV_QP_MAX_QP_RD_ATOMIC, attr->max_rd_atomic <= MAX_RD_ATOMIC);
    REQUIRE(IBV_QP_MAX_DEST_RD_ATOMIC, attr->max_dest_rd_atomic <= MAX_RD_ATOMIC);
    REQUIRE(IBV_QP_DEST_QPN, attr->dest_qp_num <= QPN_MASK);
    REQUIRE(IBV_QP_ALT_PATH, attr->alt_port_num == 1 && attr->alt_pkey_index == 0 && attr->alt_timeout <= 31);
    REQUIRE(IBV_QP_PATH_MIG_STATE,
            attr->path_mig_state == IBV_MIG_MIGRATED || (attr->path_mig_state <= IBV_MIG_ARMED && has_alternate));
#undef REQUIRE
    return bad;
}

static bool refuse(struct modify_refusal *refusal, int reason, int attributes)
{
    *refusal = (struct modify_refusal){reason, attributes};
    return false;
}

bool qp_may_modify(const struct qp *qp, const struct ibv_qp_attr *attr, int mask, struct modify_refusal *refusal)
{
    enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : qp->state;
    const struct transition *transition = find_transition(qp->state, to);
    if (!transition || (qp->state == IBV_QPS_SQD && to == IBV_QPS_SQD && qp->attr.sq_draining))
        return refuse(refusal, REFUSED_TRANSITION, 0);

    int required = transition->required[kind_of(qp)];
    int extra = mask & ~(required | transition->optional[kind_of(qp)] | IBV_QP_STATE);
    if (required & ~mask)
        return refuse(refusal, REFUSED_MISSING, required & ~mask);
    if (extra)
        return refuse(refusal, REFUSED_EXTRA, extra);
    int bad = bad_values(qp, attr, mask);
    return !bad || refuse(refusal, REFUSED_VALUE, bad);
}

void qp_reset(struct qp *qp)
{
    static const uint8_t services[KINDS] = {SERVICE_UD, SERVICE_UC, SERVICE_RC, SERVICE_XRC, SERVICE_XRC};

    retry_stop(qp);
    qp->state = IBV_QPS_RESET;
    qp->service = services[kind_of(qp)];
    qp->attr = (struct ibv_qp_attr){0};
    qp->why = (struct diagnosis){0};
    qp->sq.oldest = qp->sq.cursor = qp->sq.fresh = qp->sq.posted;
    qp->sq.released = qp->sq.posted;
    qp->sq.internal = NULL;
    qp->rq.oldest = qp->rq.posted;
    memset(&qp->responder, 0, sizeof qp->responder);
    retry_reset(qp, 0);
}

void qp_migrate(struct qp *qp)
{
    qp->path = qp->alternate_path;
    qp->attr.ah_attr = qp->attr.alt_ah_attr;
    qp->attr.timeout = qp->attr.alt_timeout;
    qp->attr.path_mig_state = IBV_MIG_MIGRATED;
    qp->ops->migrated(qp);
    qp->ops->raise(qp, IBV_EVENT_PATH_MIG);
}

void qp_check_drained(struct qp *qp)
{
    if (!qp->attr.sq_draining || qp->state != IBV_QPS_SQD || has_outstanding_wqe(qp))
        return;
    qp->attr.sq_draining = 0;
    if (qp->attr.en_sqd_async_notify)
        qp->ops->raise(qp, IBV_EVENT_SQ_DRAINED);
}

static void store_attributes(struct ibv_qp_attr *to, const struct ibv_qp_attr *from, int mask)
{
#define STORE(attribute, field) to->field = mask & (attribute) ? from->field : to->field
    STORE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    STORE(IBV_QP_PORT, port_num);
    STORE(IBV_QP_QKEY, qkey);
    STORE(IBV_QP_AV, ah_attr);
    STORE(IBV_QP_PATH_MTU, path_mtu);
    STORE(IBV_QP_TIMEOUT, timeout);
    STORE(IBV_QP_RETRY_CNT, retry_cnt);
    STORE(IBV_QP_RNR_RETRY, rnr_retry);
    STORE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    STORE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    STORE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
    STORE(IBV_QP_DEST_QPN, dest_qp_num);
    STORE(IBV_QP_ALT_PATH, alt_ah_attr);
    STORE(IBV_QP_ALT_PATH, alt_port_num);
    STORE(IBV_QP_ALT_PATH, alt_timeout);
#undef STORE
}

static void change_state(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    if (attr->qp_state == IBV_QPS_RESET) {
        qp_reset(qp);
    } else if (attr->qp_state == IBV_QPS_ERR) {
        enter_error(qp);
    } else {
        qp->attr.sq_draining = qp->state == IBV_QPS_RTS && attr->qp_state == IBV_QPS_SQD;
        qp->attr.en_sqd_async_notify = mask & NOTIFY && attr->en_sqd_async_notify;
        /* A message that failed half-way has left PSNs unused. */
        if (qp->state == IBV_QPS_SQE)
            retry_reset(qp, (uint32_t)qp->requester.assigned);
        qp->state = attr->qp_state;
        qp_check_drained(qp);
    }
}

void qp_modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask, const struct path *path,
               const struct path *alternate_path)
{
    store_attributes(&qp->attr, attr, mask);
    if (mask & IBV_QP_AV)
        qp->path = *path;
    /* The route may have replaced the program's hop limit, and a query shows that. */
    if (mask & IBV_QP_AV && path->format == LINK_ROCE)
        qp->attr.ah_attr.grh.hop_limit = path->hop_limit;
    if (mask & IBV_QP_ALT_PATH)
        qp->alternate_path = *alternate_path;
    if (mask & IBV_QP_PATH_MTU)
        qp->mtu = 128U << attr->path_mtu;
    if (mask & IBV_QP_RQ_PSN) {
        qp->responder.expected_psn = attr->rq_psn & PSN_MASK;
        qp->responder.acknowledged_psn = (attr->rq_psn - 1) & PSN_MASK;
    }
    if (mask & IBV_QP_SQ_PSN)
        retry_reset(qp, attr->sq_psn);
    if (mask & IBV_QP_PATH_MIG_STATE) {
        /* Nothing has to be set up on the alternate path, so rearming is done at once. */
        if (attr->path_mig_state != IBV_MIG_MIGRATED)
            qp->attr.path_mig_state = IBV_MIG_ARMED;
        else if (qp->attr.path_mig_state == IBV_MIG_ARMED)
            qp_migrate(qp);
    }
    if (mask & IBV_QP_STATE)
        change_state(qp, attr, mask);
    qp_assert_invariants(qp);
}

void qp_query(const struct qp *qp, struct ibv_qp_attr *attr)
{
    *attr = qp->attr;
    attr->qp_state = attr->cur_qp_state = qp->state;
    attr->sq_draining &= qp->state == IBV_QPS_SQD;
    attr->sq_psn = qp->requester.assigned & PSN_MASK;
    attr->rq_psn = qp->responder.expected_psn;
    attr->cap = (struct ibv_qp_cap){.max_send_wr = qp->sq.ring.max_wr,
                                    .max_recv_wr = qp->rq.ring.max_wr,
                                    .max_send_sge = qp->sq.ring.max_sge,
                                    .max_recv_sge = qp->rq.ring.max_sge,
                                    .max_inline_data = qp->sq.max_inline};
}

const char *state_name(enum ibv_qp_state state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    return (unsigned)state < ARRAY_SIZE(names) ? names[state] : "an unknown state";
}
