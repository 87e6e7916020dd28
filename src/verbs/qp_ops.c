/* What the transport and the engine ask of a QP's owner. Each of these runs under the QP's lock. */
#include "diag/explain.h"
#include "verbs/mr.h"
#include "verbs/qp.h"

static struct srq *shared_queue(struct qp *qp, uint32_t srq_number)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);
    return vqp->xrcd ? srq_find(vqp->xrcd, srq_number) : vqp->srq;
}

static NOINLINE bool complete_for_xrc(struct qp *qp, const struct completion *completion)
{
    const struct srq *srq = shared_queue(qp, completion->srq_number);
    return !srq || cq_push(srq->cq, completion, engine_qp_of(qp));
}

static bool complete(struct qp *qp, const struct completion *completion)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);
    struct cq *cq = completion->is_receive ? vqp->receive_cq : vqp->send_cq;

    return likely(cq) ? cq_push(cq, completion, &vqp->engine) : complete_for_xrc(qp, completion);
}

static void raise_event(struct qp *qp, enum ibv_event_type event)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);
    event_raise(&vqp->object.context->async, &vqp->async_events, event);
}

static bool take_shared_receive(struct qp *qp, uint32_t srq_number, struct receive_wqe *out)
{
    struct srq *srq = shared_queue(qp, srq_number);
    return srq && srq_take(srq, out);
}

static uint32_t shared_domain(struct qp *qp, uint32_t srq_number)
{
    const struct srq *srq = shared_queue(qp, srq_number);
    return srq ? srq->pd : 0;
}

const struct transport_ops verbs_qp_ops = {
    ENGINE_TRANSPORT_OPS,           .complete = complete,
    .raise = raise_event,           .take_shared_receive = take_shared_receive,
    .shared_domain = shared_domain, .persist = mr_persist,
};

enum receive_supply verbs_qp_receive_supply(struct engine_qp *eqp)
{
    struct verbs_qp *vqp = verbs_qp_around(&eqp->qp);

    if (vqp->srq ? !srq_is_empty(vqp->srq) : receive_queue_count(&eqp->qp.rq))
        return RECEIVE_POSTED;
    return vqp->receive_cq->count ? RECEIVE_EXPECTED : RECEIVE_MISSING;
}

void verbs_qp_report(struct worker *worker, const struct engine_event *event)
{
    explain_event(worker, event->eqp ? &verbs_qp_around(&event->eqp->qp)->diag : NULL, event);
}
