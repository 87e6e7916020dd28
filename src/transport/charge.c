/* What a requester holds of its peer's congestion window. */
#include "transport/internal.h"

static void set_charge(struct qp *qp, int64_t charge)
{
    if (qp->congestion)
        congestion_charge(qp->congestion, charge - qp->requester.charged);
    qp->requester.charged = charge;
}

/* The messages in flight, whose ACKs will take room in our socket. Shared memory, whose window is fixed, has none. */
static uint32_t acks_to_charge(const struct qp *qp)
{
    if (!qp->congestion || !qp->congestion->adapts)
        return 0;
    uint32_t messages = qp->sq.cursor - qp->sq.oldest;
    return qp->sq.internal && !internal_wqe_is_next(qp) ? messages + 1 : messages;
}

/* Extended WQEs, which are always the newest, stay outstanding for a whole transfer. The extension paces those. */
static uint64_t end_of_charge(const struct qp *qp)
{
    const struct requester *requester = &qp->requester;
    bool has_extended = rd_atomics_outstanding(requester) && qp->sq.oldest != qp->sq.fresh &&
                        wqe_is_extended(send_queue_at(&qp->sq, qp->sq.fresh - 1));

    return has_extended ? MIN(requester->next, oldest_rd_atomic_end(requester) - 1) : requester->next;
}

void charge_update(struct qp *qp)
{
    struct requester *requester = &qp->requester;
    uint64_t end = end_of_charge(qp);
    requester->charged_from = MIN(MAX(requester->charged_from, requester->unacknowledged), requester->next);

    uint64_t packets = end - MIN(end, requester->charged_from);
    set_charge(qp, (int64_t)(packets * qp_charge_unit(qp) + MIN(acks_to_charge(qp), packets) * ACK_CHARGE));
}

void qp_set_congestion(struct qp *qp, struct congestion *congestion)
{
    int64_t charge = qp->requester.charged;
    set_charge(qp, 0);
    qp->congestion = congestion;
    set_charge(qp, charge);
}

void charge_release(struct qp *qp)
{
    qp->requester.charged_from = qp->requester.next;
    set_charge(qp, 0);
}
