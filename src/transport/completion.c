/* Completions, errors and flushes. */
#include "transport/internal.h"

bool complete_send(struct qp *qp, enum ibv_wc_status status)
{
    struct send_queue *sq = &qp->sq;
    const struct send_wqe *wqe = send_queue_at(sq, sq->oldest);

    assert(sq->oldest != sq->posted);
    if (sq->internal) {
        sq->internal = NULL;
        return true;
    }
    if (sq->cursor == sq->oldest)
        sq->cursor++;
    if (sq->fresh == sq->oldest)
        sq->fresh++;
    sq->oldest++;
    return (status == IBV_WC_SUCCESS && !wqe_is_signaled(qp, wqe)) || report_send(qp, wqe, status);
}

bool complete_receive(struct qp *qp, struct completion *completion)
{
    struct responder *responder = &qp->responder;

    responder->has_receive = false;
    completion->wc.wr_id = responder->receive.wr_id;
    completion->wc.qp_num = qp->number;
    completion->srq_number = responder->srq_number;
    completion->is_receive = true;
    return deliver_completion(qp, completion);
}

static void complete_receive_in_error(struct qp *qp, enum ibv_wc_status status)
{
    complete_receive(qp, &(struct completion){.wc = {.status = status, .opcode = IBV_WC_RECV}});
}

void flush_sends(struct qp *qp)
{
    while (qp->sq.oldest != qp->sq.posted)
        complete_send(qp, IBV_WC_WR_FLUSH_ERR);
}

void flush_receives(struct qp *qp)
{
    while (qp->responder.has_receive || receive_queue_take(&qp->rq, &qp->responder.receive))
        complete_receive_in_error(qp, IBV_WC_WR_FLUSH_ERR);
}

static void flush_all(struct qp *qp)
{
    retry_stop(qp);
    flush_sends(qp);
    flush_receives(qp);
    if (qp->shares_receives)
        qp->ops->raise(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
}

void enter_error(struct qp *qp)
{
    if (qp->state == IBV_QPS_ERR)
        return;
    qp->state = IBV_QPS_ERR;
    responder_discard_responses(qp);
    flush_all(qp);
}

void qp_fail(struct qp *qp, enum cause cause)
{
    if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_RESET)
        return;
    diagnose(&qp->why, cause, 0, 0);
    qp->ops->failed(qp, NULL, NULL);
    qp->ops->raise(qp, IBV_EVENT_QP_FATAL);
    enter_error(qp);
}

void fail_send(struct qp *qp, enum ibv_wc_status status, const struct packet *response)
{
    /* The WQE behind an internal one would have failed in the same way, and reports the error in its place. */
    qp->sq.internal = NULL;
    qp->why.status = status;
    qp->ops->failed(qp, oldest_wqe(qp), response);
    qp->state = qp_is_reliable(qp) ? IBV_QPS_ERR : IBV_QPS_SQE;
    complete_send(qp, status);
    if (qp_is_reliable(qp)) {
        responder_discard_responses(qp);
        flush_all(qp);
    } else {
        flush_sends(qp);
    }
}

/* Responses to earlier requests are kept: they must reach the peer ahead of the NAK. */
void fail_receive(struct qp *qp, enum ibv_wc_status status, enum ibv_event_type event, const struct packet *request)
{
    if (qp->state == IBV_QPS_ERR)
        return; /* one of those responses has failed in its turn */
    qp->why.status = status;
    qp->ops->failed(qp, NULL, request);
    qp->state = IBV_QPS_ERR;
    if (qp->responder.has_receive)
        complete_receive_in_error(qp, status);
    else
        qp->ops->raise(qp, event);
    flush_all(qp);
}
