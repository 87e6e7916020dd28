/* The completer: takes ACKs, NAKs, READ responses and atomic results, and completes WQEs or has them resent. */
#include "transport/internal.h"
#include "transport/rxe.h"

enum { MAX_PLACED_AHEAD = 64 };

bool completer_advance(struct qp *qp, uint64_t end)
{
    struct requester *requester = &qp->requester;
    const struct send_wqe *wqe = oldest_wqe(qp);
    uint64_t packets = end - requester->unacknowledged;

    assert(has_outstanding_wqe(qp) && requester->unacknowledged < end && end <= MIN(wqe->end_psn, requester->highest));
    requester->placed_ahead = packets < MAX_PLACED_AHEAD ? requester->placed_ahead >> packets : 0;
    requester->unacknowledged = end;
    requester->next = MAX(requester->next, end);
    if (wqe_needs_response(wqe) && oldest_rd_atomic_end(requester) <= end)
        requester->rd_atomic_oldest++;
    if (end < wqe->end_psn)
        return true;
    if (wqe_has(wqe, WR_TAKES_RECEIVE))
        count_acknowledged_receive(requester);
    return complete_send(qp, IBV_WC_SUCCESS);
}

bool completer_acknowledge(struct qp *qp, uint64_t end)
{
    while (qp->requester.unacknowledged < end)
        if (wqe_needs_response(oldest_wqe(qp)) || !completer_advance(qp, MIN(end, oldest_wqe(qp)->end_psn)))
            return false;
    return true;
}

static void refuse_response(struct qp *qp, const struct packet *response, enum cause cause, uint64_t actual,
                            uint64_t expected)
{
    diagnose(&qp->why, cause, actual, expected);
    fail_send(qp, cause == CAUSE_RESPONSE_KIND ? IBV_WC_BAD_RESP_ERR : IBV_WC_LOC_LEN_ERR, response);
}

static bool response_suits(const struct qp *qp, const struct send_wqe *wqe, const struct packet *response)
{
    if (!wqe_needs_response(wqe) || wqe_is_extended(wqe))
        return false;
    if (qp->requester.unacknowledged + packet_count(response) > oldest_rd_atomic_end(&qp->requester))
        return false;
    return opcode_has(response->opcode, HAS_ATOMIC_ACK_ETH) == opcode_has(wr_table[wqe->opcode].opcode, HAS_ATOMIC_ETH);
}

/* Takes the response to the oldest WQE, at exactly the PSN that it waits for. */
static void take_rd_atomic_response(struct qp *qp, const struct packet *response)
{
    const struct requester *requester = &qp->requester;
    const struct send_wqe *wqe = oldest_wqe(qp);
    uint32_t offset = (uint32_t)(requester->unacknowledged - wqe->first_psn) * qp->mtu;
    uint32_t count = packet_count(response);
    bool is_atomic = opcode_has(response->opcode, HAS_ATOMIC_ACK_ETH);

    if (!response_suits(qp, wqe, response)) {
        refuse_response(qp, response, CAUSE_RESPONSE_KIND, response->opcode, 0);
        return;
    }
    if (is_atomic && wqe == qp->sq.internal) {
        qp->extension.ops->take_result(qp, response->original);
        completer_advance(qp, wqe->end_psn);
        return;
    }
    /* FIRST and MIDDLE are not told apart, because responders differ in how they resume a READ. */
    uint32_t expected = wqe->opcode == IBV_WR_RDMA_READ ? MIN(wqe->length - offset, count * qp->mtu) : 0;
    if (response->length != expected) {
        refuse_response(qp, response, CAUSE_RESPONSE_LENGTH, response->length, expected);
        return;
    }

    enum cause cause = is_atomic ? wqe_place(qp, wqe, 0, &response->original, sizeof response->original)
                                 : wqe_place(qp, wqe, offset, response->payload, response->length);
    if (cause) {
        fail_send(qp, IBV_WC_LOC_PROT_ERR, response);
        return;
    }
    completer_advance(qp, requester->unacknowledged + count);
    while (requester->placed_ahead & 1)
        completer_advance(qp, requester->unacknowledged + 1);
}

static void take_fatal_nak(struct qp *qp, const struct packet *nak)
{
    enum ibv_wc_status status = IBV_WC_REM_OP_ERR;

    if (nak->syndrome == NAK_INVALID_REQUEST)
        status = IBV_WC_REM_INV_REQ_ERR;
    else if (nak->syndrome == NAK_REMOTE_ACCESS)
        status = IBV_WC_REM_ACCESS_ERR;
    diagnose(&qp->why, CAUSE_REMOTE_NAK, nak->syndrome, 0);
    fail_send(qp, status, nak);
}

static bool is_positive(uint8_t syndrome)
{
    return (syndrome & SYNDROME_KIND_MASK) == SYNDROME_ACK;
}

static bool is_rnr(uint8_t syndrome)
{
    return (syndrome & SYNDROME_KIND_MASK) == SYNDROME_RNR;
}

static bool is_fatal(uint8_t syndrome)
{
    return syndrome >= NAK_INVALID_REQUEST && syndrome <= NAK_REMOTE_OPERATION;
}

/* A response about a PSN that is not outstanding. */
static void take_stale(struct qp *qp, const struct packet *response, uint64_t psn, uint8_t syndrome)
{
    struct requester *requester = &qp->requester;
    bool is_ack = opcode_table[response->opcode].operation == OPERATION_ACKNOWLEDGE && is_positive(syndrome);

    if (is_ack && psn + 1 == requester->unacknowledged) {
        take_credits(requester, syndrome); /* an unsolicited ACK, which only brings credits */
    } else if (is_fatal(syndrome) && rxe_nak_names_oldest_wqe(qp, psn)) {
        take_fatal_nak(qp, response);
    } else if (syndrome == NAK_PSN_SEQUENCE || psn >= requester->highest) {
        /* If the retries run out, the PSN that the peer expects explains why. */
        requester->saw_unmatched = true;
        requester->unmatched_psn = (syndrome == NAK_PSN_SEQUENCE ? response->psn : response->psn + 1) & PSN_MASK;
    }
}

/* Something before `psn` is missing. Resend once, and again only when the resent responses show the same gap. */
static void take_gap(struct qp *qp, uint64_t psn, uint64_t now)
{
    struct requester *requester = &qp->requester;
    if (requester->rnr_at == NEVER && (!requester->rewound || psn < requester->last_beyond_gap))
        retry_rewind(qp, now);
    requester->last_beyond_gap = psn;
}

/*
 * A response beyond a gap in the oldest READ is placed all the same, so that only the request with the gap need be
 * repeated. Its last packet is not, since that must land last; nor a later READ's, which must not hold older bytes.
 */
static bool may_place_beyond_gap(const struct qp *qp, const struct packet *response, uint64_t psn)
{
    const struct requester *requester = &qp->requester;
    const struct send_wqe *wqe = oldest_wqe(qp);
    uint64_t end = psn + packet_count(response);

    if (opcode_table[response->opcode].operation != OPERATION_READ_RESPONSE || !wqe_is_plain_read(wqe))
        return false;
    if (requester->rewound || requester->next != requester->highest)
        return false;
    if (end >= wqe->end_psn || end > requester->highest || end - requester->unacknowledged > MAX_PLACED_AHEAD)
        return false;
    return response->length == packet_count(response) * qp->mtu;
}

static bool place_beyond_gap(struct qp *qp, const struct packet *response, uint64_t psn, uint64_t now)
{
    struct requester *requester = &qp->requester;
    const struct send_wqe *wqe = oldest_wqe(qp);

    if (!may_place_beyond_gap(qp, response, psn))
        return false;
    if (wqe_place(qp, wqe, (uint32_t)(psn - wqe->first_psn) * qp->mtu, response->payload, response->length))
        return false;
    requester->placed_ahead |= ((1ULL << packet_count(response)) - 1) << (psn - requester->unacknowledged);
    if (requester->unacknowledged >= requester->repair_end || psn < requester->last_beyond_gap)
        retry_repair(qp, now);
    requester->last_beyond_gap = psn;
    return true;
}

/*
 * An ACK that reaches just as far as a probe suggests that the packets behind the probe were lost as well. But a slow
 * peer or path looks the same, so unless the path has been losing, the peer is made to say.
 */
static void recover_tail(struct qp *qp, uint64_t now)
{
    if (rtt_lost_lately(&qp->congestion->rtt, now))
        retry_rewind(qp, now);
    else if (has_packets_in_flight(&qp->requester))
        requester_repeat_newest(qp);
}

static void note_progress(struct qp *qp, uint64_t before, uint64_t now)
{
    struct requester *requester = &qp->requester;
    uint32_t unit = qp_charge_unit(qp);
    bool suspects_tail = requester->unacknowledged == requester->probe_end && requester->probe_end < requester->highest;

    congestion_acknowledged(qp->congestion, (requester->unacknowledged - before) * unit, unit, now);
    retry_progress(qp, now);
    if (requester->unacknowledged >= requester->probe_end)
        requester->probe_end = 0;

    bool has_next_gap = requester->placed_ahead && requester->unacknowledged >= requester->repair_end;
    if (suspects_tail)
        recover_tail(qp, now);
    else if (has_next_gap && requester->next == requester->highest)
        retry_repair(qp, now);
    qp_check_drained(qp);
}

/* The response to an earlier READ or atomic is missing, which the specification calls an implied NAK. */
static void take_implied_nak(struct qp *qp, const struct packet *response, uint64_t psn, uint8_t syndrome, uint64_t now)
{
    if (!qp->requester.rewound && !qp->requester.placed_ahead)
        qp->ops->count(qp, COUNTER_IMPLIED_NAKS, 1);
    retry_measure(qp, psn, now);
    if (!is_positive(syndrome) || !place_beyond_gap(qp, response, psn, now))
        take_gap(qp, psn, now);
}

/* A NAK for the oldest unacknowledged packet. */
static void take_nak(struct qp *qp, const struct packet *nak, uint64_t now)
{
    if (is_rnr(nak->syndrome)) {
        retry_after_rnr(qp, nak, now);
    } else if (nak->syndrome == NAK_PSN_SEQUENCE) {
        qp->ops->count(qp, COUNTER_SEQUENCE_NAKS_RECEIVED, 1);
        if (!qp->requester.rewound)
            take_gap(qp, qp->requester.unacknowledged, now);
    } else {
        take_fatal_nak(qp, nak);
    }
}

/* A response about an outstanding PSN. It acknowledges the packets before that, and an ACK that one too. */
static void take_outstanding(struct qp *qp, const struct packet *response, uint64_t psn, uint8_t syndrome, uint64_t now)
{
    uint64_t before = qp->requester.unacknowledged;
    bool is_acknowledge = opcode_table[response->opcode].operation == OPERATION_ACKNOWLEDGE;
    bool positive = is_positive(syndrome);

    if (is_fatal(syndrome) && qp->extension.ops)
        qp->extension.ops->before_fatal_nak(qp, response->psn, now);
    if (qp->state == IBV_QPS_ERR)
        return;
    bool in_order = completer_acknowledge(qp, positive && is_acknowledge ? psn + 1 : psn);
    if (in_order && positive && !is_acknowledge)
        take_rd_atomic_response(qp, response);
    if (qp->state == IBV_QPS_ERR)
        return;
    if (qp->requester.unacknowledged > before)
        note_progress(qp, before, now);

    if (!in_order)
        take_implied_nak(qp, response, psn, syndrome, now);
    else if (!positive)
        take_nak(qp, response, now);
    else if (opcode_has(response->opcode, HAS_AETH))
        take_credits(&qp->requester, syndrome);
}

void completer_receive(struct qp *qp, struct packet *response, uint64_t now)
{
    const struct requester *requester = &qp->requester;
    uint8_t syndrome = opcode_has(response->opcode, HAS_AETH) ? response->syndrome : CREDITS_NOT_COUNTED;

    if (!is_positive(syndrome) && !is_rnr(syndrome) && syndrome != NAK_PSN_SEQUENCE && !is_fatal(syndrome))
        return;
    retry_answered(qp, now);
    int32_t distance = psn_distance(response->psn, (uint32_t)requester->unacknowledged);
    /* The answer to a repeated READ comes behind these, and each probe would ask for all its data once more. */
    if (distance && opcode_table[response->opcode].operation == OPERATION_READ_RESPONSE)
        retry_postpone_probe(qp, now);
    if (distance < 0 && opcode_table[response->opcode].operation != OPERATION_ACKNOWLEDGE)
        distance = skip_duplicates(response, distance);

    uint64_t psn = requester->unacknowledged + (uint64_t)(int64_t)distance;
    if (distance < 0 || psn >= requester->highest)
        take_stale(qp, response, psn, syndrome);
    else
        take_outstanding(qp, response, psn, syndrome, now);
}
