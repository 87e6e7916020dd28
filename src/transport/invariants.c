/* What holds of a QP between calls, whatever its peer sends. */
#include "transport/internal.h"

#ifndef NDEBUG

static void check_queues(const struct qp *qp)
{
    const struct send_queue *sq = &qp->sq;

    assert(sq->cursor - sq->oldest <= sq->fresh - sq->oldest);
    assert(sq->fresh - sq->oldest <= sq->posted - sq->oldest);
    assert(sq->posted - sq->oldest <= sq->ring.max_wr);
    assert(!sq->internal || (qp->extension.ops && sq->oldest != sq->posted));
    assert(receive_queue_count(&qp->rq) <= qp->rq.ring.max_wr);
}

static bool wqe_holds(const struct send_wqe *wqe, uint64_t psn)
{
    return wqe->first_psn <= psn && psn < wqe->end_psn;
}

/* Each PSN of the requester lies in the WQE that the matching index of the send queue names. */
static void check_psns(const struct qp *qp)
{
    const struct requester *requester = &qp->requester;
    const struct send_queue *sq = &qp->sq;

    assert(requester->unacknowledged <= requester->next);
    assert(requester->next <= requester->highest);
    assert(requester->highest <= requester->assigned);

    if (has_outstanding_wqe(qp))
        assert(wqe_holds(oldest_wqe(qp), requester->unacknowledged));
    else
        assert(requester->unacknowledged == requester->assigned);

    if (internal_wqe_is_next(qp))
        assert(sq->cursor == sq->oldest);
    else if (sq->cursor != sq->fresh)
        assert(wqe_holds(send_queue_at(sq, sq->cursor), requester->next));
    else
        assert(requester->next == requester->assigned);
}

static void check_rd_atomics(const struct requester *requester)
{
    uint64_t previous = requester->unacknowledged;

    assert(rd_atomics_outstanding(requester) <= MAX_RD_ATOMIC);
    for (uint32_t i = requester->rd_atomic_oldest; i != requester->rd_atomic_next; i++) {
        uint64_t end = requester->rd_atomic_ends[i % MAX_RD_ATOMIC];
        assert(previous < end && end <= requester->highest);
        previous = end;
    }
}

static void check_charge(const struct qp *qp)
{
    const struct requester *requester = &qp->requester;
    int64_t in_flight = qp->state == IBV_QPS_ERR ? 0 : (int64_t)(requester->next - requester->unacknowledged);

    assert(0 <= requester->charged && requester->charged <= in_flight * (qp_charge_unit(qp) + ACK_CHARGE));
    /* Other threads change the sum, but only by their own QPs' charges. */
    assert(!qp->congestion || requester->charged <= qp->congestion->in_flight);
}

static void check_responder(const struct responder *responder)
{
    uint32_t unsent = 0;

    assert(responder->expected_psn <= PSN_MASK);
    for (unsigned i = 0; i < MAX_RD_ATOMIC; i++) {
        const struct responder_resource *resource = &responder->resources[i];
        assert(resource->first_packet <= resource->next_packet && resource->next_packet <= resource->end_packet);
        assert(resource->end_packet <= resource->packets && resource->end <= resource->length);
        if (resource->next_packet < resource->end_packet)
            unsent++;
    }
    assert(unsent == responder->resources_unsent);
}

void qp_assert_invariants(const struct qp *qp)
{
    check_queues(qp);
    if (!qp_is_reliable(qp))
        return;
    /* A flush moves the queue's indexes and leaves the PSNs. */
    if (qp->state != IBV_QPS_ERR) {
        check_psns(qp);
        check_rd_atomics(&qp->requester);
    }
    check_charge(qp);
    check_responder(&qp->responder);
}

#endif
