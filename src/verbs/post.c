/* ibv_post_send and ibv_post_recv. */
#include "diag/check/check.h"
#include "diag/text.h"
#include "verbs/adapter.h"
#include "verbs/ah.h"
#include "verbs/faults.h"
#include "verbs/observe.h"
#include "verbs/profile.h"
#include "verbs/qp.h"

#define VERB "ibv_post_send"

enum { KNOWN_FLAGS = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED, KEY_TAG_MASK = 0xff };

/* A card's library does not look at the state. The work waits until the QP is ready. */
static bool posts_in_any_state(void)
{
    return profile_get(PROFILE_POSTS_IN_ANY_STATE);
}

int wqe_check_state(struct verbs_qp *vqp)
{
    if (vqp->inherited)
        return refuse(EINVAL, VERB, "QP %#x belongs to the parent process", vqp->engine.qp.number);
    if (!qp_accepts_sends(&vqp->engine.qp) && !(vqp->engine.qp.type != IBV_QPT_XRC_RECV && posts_in_any_state()))
        return refuse(EINVAL, VERB, "QP %#x is in %s; take it to RTS before sending", vqp->engine.qp.number,
                      state_name(vqp->engine.qp.state));
    return 0;
}

/* Some programs post until they are refused, so this is said once for each QP. */
static int refuse_full(struct verbs_qp *vqp)
{
    const struct qp *qp = &vqp->engine.qp;

    if (atomic_exchange(&vqp->warned_full, true))
        return errno = ENOMEM;
    return refuse(ENOMEM, VERB,
                  "the send queue of QP %#x is full (max_send_wr is %u). A slot is freed only when a completion at or "
                  "after it is polled: %s",
                  qp->number, qp->sq.ring.max_wr,
                  qp->signal_all ? "poll sooner" : "set IBV_SEND_SIGNALED often enough, and poll");
}

int wqe_start(struct verbs_qp *vqp, uint32_t ahead, unsigned opcode, struct send_wqe **wqe)
{
    const struct qp *qp = &vqp->engine.qp;

    if (!qp_supports(qp, opcode))
        return refuse(EINVAL, VERB, "QP %#x is %s, which does not have opcode %u (%s)", qp->number,
                      service_name(qp->service), opcode,
                      opcode < WR_OPCODE_COUNT && wr_table[opcode].name ? wr_table[opcode].name : "unsupported");
    *wqe = send_queue_vacancy(&qp->sq, ahead);
    if (!*wqe)
        return refuse_full(vqp);
    if (vqp->observed && observe_request(vqp, ahead, opcode))
        return errno;
    static const struct send_wqe blank; /* copying it is several times faster than the `rep stos` of a literal */
    **wqe = *(const volatile struct send_wqe *)&blank;
    (*wqe)->opcode = (uint8_t)opcode;
    return 0;
}

int wqe_set_list(struct verbs_qp *vqp, struct send_wqe *wqe, const struct ibv_sge *list, size_t count)
{
    uint64_t length = 0;

    if (count > vqp->engine.qp.sq.ring.max_sge)
        return refuse(EINVAL, VERB, "num_sge is %d, but max_send_sge is %u", (int)count,
                      vqp->engine.qp.sq.ring.max_sge);
    for (size_t i = 0; i < count; i++) {
        wqe->sges[i] = list[i];
        length += list[i].length;
    }
    wqe->sge_count = (uint8_t)count;
    wqe->length = (uint32_t)MIN(length, UINT32_MAX);
    return 0;
}

int wqe_add_inline(struct verbs_qp *vqp, struct send_wqe *wqe, const void *data, size_t length)
{
    if (length > vqp->engine.qp.sq.max_inline - wqe->length)
        return refuse(EINVAL, VERB,
                      "the inline data has %zu bytes, but max_inline_data is %u; ask ibv_create_qp for more, or leave "
                      "out IBV_SEND_INLINE",
                      wqe->length + length, vqp->engine.qp.sq.max_inline);
    if (vqp->diag.checks)
        check_inline_source(vqp->diag.checks, wqe, data, length);
    if (length)
        memcpy((uint8_t *)wqe->sges + wqe->length, data, length);
    wqe->flags |= IBV_SEND_INLINE;
    wqe->length += (uint32_t)length;
    return 0;
}

int wqe_set_destination(struct verbs_qp *vqp, struct send_wqe *wqe, struct ibv_ah *ah, uint32_t qp_number,
                        uint32_t qkey)
{
    if (!ah || CONTAINER_OF(ah, struct ah, ibv)->object.context->device != vqp->device)
        return refuse(EINVAL, VERB, "a UD request needs an address handle of the QP's device");
    wqe->datagram.path = *ah_path(ah);
    wqe->datagram.qp_number = qp_number & QPN_MASK;
    wqe->datagram.qkey = qkey;
    return 0;
}

int wqe_set_bind(struct send_wqe *wqe, const struct ibv_mw *mw, enum ibv_mw_type type, uint32_t rkey,
                 const struct ibv_mw_bind_info *info)
{
    if (!mw || mw->type != type)
        return refuse(EINVAL, VERB, "type 1 windows are bound by ibv_bind_mw, and type 2 by a work request");
    if ((info->length && !info->mr) ||
        info->mw_access_flags & ~(unsigned)(ACCESS_REMOTE_ANY | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_LOCAL_WRITE))
        return refuse(EINVAL, VERB, "the bind has no region, or mw_access_flags that a window cannot have");
    wqe->bind = (struct window_bind){.address = info->addr,
                                     .length = info->length,
                                     .rkey = (mw->rkey & ~(uint32_t)KEY_TAG_MASK) | (rkey & KEY_TAG_MASK),
                                     .region_key = info->mr ? info->mr->lkey : 0,
                                     .rights = info->mw_access_flags};
    return 0;
}

static int set_data(struct verbs_qp *vqp, struct send_wqe *wqe, const struct ibv_send_wr *wr)
{
    if (!(wr->send_flags & IBV_SEND_INLINE) || wr_table[wqe->opcode].traits & WR_SCATTERS || wr->num_sge < 0)
        return wqe_set_list(vqp, wqe, wr->sg_list, (size_t)wr->num_sge);
    int error = 0;
    for (int i = 0; i < wr->num_sge && !error; i++)
        error = wqe_add_inline(vqp, wqe, (const void *)(uintptr_t)wr->sg_list[i].addr, wr->sg_list[i].length);
    return error;
}

static int fill(struct verbs_qp *vqp, uint32_t ahead, const struct ibv_send_wr *wr, enum ibv_mw_type mw_type)
{
    struct send_wqe *wqe = NULL;

    if (wr->opcode == (enum ibv_wr_opcode)WR_FLUSH)
        return refuse(EINVAL, VERB, "FLUSH is posted with ibv_wr_flush");
    int error = wqe_start(vqp, ahead, wr->opcode, &wqe);
    if (error)
        return error;
    wqe->wr_id = wr->wr_id;
    wqe->flags = wr->send_flags & KNOWN_FLAGS;
    wqe->immediate = wr->imm_data;
    if (wr->opcode == IBV_WR_BIND_MW)
        return wqe_set_bind(wqe, wr->bind_mw.mw, mw_type, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
    if (wr->opcode == IBV_WR_LOCAL_INV)
        return 0;

    if (vqp->engine.qp.service == SERVICE_XRC)
        wqe->srq_number = wr->qp_type.xrc.remote_srqn;
    if (vqp->engine.qp.service == SERVICE_UD) {
        error = wqe_set_destination(vqp, wqe, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
    } else if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        bool swaps = wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
        wqe->remote.address = wr->wr.atomic.remote_addr;
        wqe->remote.rkey = wr->wr.atomic.rkey;
        wqe->remote.swap_add = swaps ? wr->wr.atomic.swap : wr->wr.atomic.compare_add;
        wqe->remote.compare = swaps ? wr->wr.atomic.compare_add : 0;
    } else {
        wqe->remote.address = wr->wr.rdma.remote_addr;
        wqe->remote.rkey = wr->wr.rdma.rkey;
    }
    return error ? error : set_data(vqp, wqe, wr);
}

void verbs_qp_post_and_unlock(struct verbs_qp *vqp, uint32_t count)
{
    if (count == 0) {
        lock_give(&vqp->engine.lock);
        return;
    }
    if (faults_strike(vqp->engine.worker, FAULT_SEND_STATUS))
        faults_force_statuses(vqp, count);
    if (vqp->observed)
        observe_post_and_unlock(vqp, count);
    else
        engine_qp_post_and_unlock(&vqp->engine, count, &this_caller);
}

static int post_list(struct verbs_qp *vqp, struct ibv_send_wr **wr, enum ibv_mw_type mw_type)
{
    DEFER_SIGNALS_SCOPE();
    uint32_t count = 0;

    if (vqp->building.extended)
        pthread_mutex_lock(&vqp->building.lock);
    lock_take(&vqp->engine.lock);
    int error = wqe_check_state(vqp);
    if (!error && faults_strike(vqp->engine.worker, FAULT_FAIL))
        error = fault_in_post_send(vqp, mw_type == IBV_MW_TYPE_1 ? VERB_BIND_MW : VERB_POST_SEND, *wr);
    while (*wr && !error && !(error = fill(vqp, count, *wr, mw_type))) {
        *wr = (*wr)->next;
        count++;
    }
    verbs_qp_post_and_unlock(vqp, count);
    if (vqp->building.extended)
        pthread_mutex_unlock(&vqp->building.lock);
    return error;
}

static NOINLINE int post_any_sends(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    int error = post_list(verbs_qp_resolve(qp), &wr, IBV_MW_TYPE_2);
    if (error && bad_wr)
        *bad_wr = wr;
    return error;
}

/* Whether nothing watches, fails or shares the posts on an RC QP. */
static ALWAYS_INLINE bool is_plain(struct ibv_qp *qp)
{
    const struct verbs_qp *vqp = verbs_qp_of(qp);

    return qp->qp_type == IBV_QPT_RC && !vqp->observed && !vqp->inherited &&
           !stage_has(&adapter_worker()->links.stage, FAULT_BIT(FAULT_FAIL) | FAULT_BIT(FAULT_SEND_STATUS));
}

/* As fill, for a SEND or WRITE with one element. False if fill would refuse it. */
static ALWAYS_INLINE bool fill_plain(struct qp *qp, const struct ibv_send_wr *wr)
{
    struct send_wqe *wqe = send_queue_vacancy(&qp->sq, 0);
    bool is_inline = wr->send_flags & IBV_SEND_INLINE;
    uint32_t length = wr->sg_list->length;

    if (qp->state != IBV_QPS_RTS || !wqe || (is_inline ? length > qp->sq.max_inline : !qp->sq.ring.max_sge))
        return false;
    wqe->wr_id = wr->wr_id;
    wqe->first_psn = wqe->end_psn = 0;
    wqe->length = length;
    wqe->immediate = wr->imm_data;
    wqe->srq_number = 0;
    wqe->opcode = (uint8_t)wr->opcode;
    wqe->flags = wr->send_flags & (KNOWN_FLAGS | IBV_SEND_INLINE);
    wqe->status = IBV_WC_SUCCESS;
    wqe->sge_count = !is_inline;
    wqe->remote.address = wr->wr.rdma.remote_addr;
    wqe->remote.rkey = wr->wr.rdma.rkey;
    if (!is_inline)
        wqe->sges[0] = *wr->sg_list;
    else if (length)
        memcpy(wqe->sges, (const void *)(uintptr_t)wr->sg_list->addr, length);
    return true;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    struct verbs_qp *vqp = verbs_qp_of(qp);

    if (is_plain(qp) && !vqp->building.extended && wr && !wr->next && wr->num_sge == 1 &&
        wr->opcode <= IBV_WR_SEND_WITH_IMM) {
        lock_take(&vqp->engine.lock);
        if (likely(fill_plain(&vqp->engine.qp, wr))) {
            engine_qp_post_and_unlock(&vqp->engine, 1, &this_caller);
            return 0;
        }
        lock_give(&vqp->engine.lock);
    }
    return post_any_sends(qp, wr, bad_wr);
}

int post_bind(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    struct ibv_send_wr wr = {.wr_id = bind->wr_id,
                             .opcode = IBV_WR_BIND_MW,
                             .send_flags = bind->send_flags,
                             .bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info}};
    int error = post_list(verbs_qp_resolve(qp), &(struct ibv_send_wr *){&wr}, IBV_MW_TYPE_1);
    if (!error)
        mw->rkey = wr.bind_mw.rkey;
    return error;
}

static int refuse_receive(const struct qp *qp, int error, const struct ibv_recv_wr *wr)
{
    const char *verb = "ibv_post_recv";

    /* libfabric fills its receive queues until it is refused. */
    if (error == ENOMEM)
        return refuse_harmless(error, verb, "the receive queue of QP %#x is full (max_recv_wr is %u)", qp->number,
                               qp->rq.ring.max_wr);
    if (qp->shares_receives || qp->service == SERVICE_XRC)
        return refuse(error, verb, "QP %#x has no receive queue of its own; use ibv_post_srq_recv", qp->number);
    if ((uint32_t)wr->num_sge > qp->rq.ring.max_sge)
        return refuse(error, verb, "num_sge is %d, but max_recv_sge is %u", wr->num_sge, qp->rq.ring.max_sge);
    return refuse(error, verb, "QP %#x %s", qp->number,
                  qp->state == IBV_QPS_RESET ? "is in RESET; take it to INIT first" : "belongs to the parent process");
}

/* Posts the receives from `*wr` on, which the transport has just refused with EINVAL. */
static int post_receives_in_reset(struct qp *qp, struct ibv_recv_wr **wr)
{
    int error = 0;

    if (qp->state != IBV_QPS_RESET || qp->shares_receives || qp->service == SERVICE_XRC || !posts_in_any_state())
        return EINVAL;
    while (*wr && !(error = receive_queue_post(&qp->rq, *wr)))
        *wr = (*wr)->next;
    return error;
}

static NOINLINE int post_receives_and_unlock(struct verbs_qp *vqp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    const struct ibv_recv_wr *first = wr;
    int error = vqp->inherited && wr ? EINVAL : 0;

    int injected = faults_strike(vqp->engine.worker, FAULT_FAIL) && wr ? fault_in_post_recv(vqp) : 0;
    error = injected ?: error;
    while (wr && !error && !(error = qp_post_receive(&vqp->engine.qp, wr)))
        wr = wr->next;
    if (error == EINVAL && !injected && !vqp->inherited)
        error = post_receives_in_reset(&vqp->engine.qp, &wr);
    if (vqp->diag.checks)
        check_receives(vqp->diag.checks, first, wr);
    if (error && !injected)
        refuse_receive(&vqp->engine.qp, error, wr);
    lock_give(&vqp->engine.lock);
    if (error && bad_wr)
        *bad_wr = wr;
    return error;
}

static NOINLINE int lock_and_post_receives(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct verbs_qp *vqp = verbs_qp_resolve(qp);

    lock_take_nested(&vqp->engine.lock);
    return post_receives_and_unlock(vqp, wr, bad_wr);
}

/* Its rare cases are tail calls, so that it has few registers to save. */
int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct verbs_qp *vqp = verbs_qp_of(qp);

    defer_signals(); /* until the lock is given */
    if (unlikely(!is_plain(qp) || !wr || wr->next || wr->num_sge != 1 || !lock_try_nested(&vqp->engine.lock)))
        return lock_and_post_receives(qp, wr, bad_wr);
    if (unlikely(!qp_post_plain_receive(&vqp->engine.qp, wr)))
        return post_receives_and_unlock(vqp, wr, bad_wr);
    lock_give(&vqp->engine.lock);
    return 0;
}
