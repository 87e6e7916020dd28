/* What the requester makes of ACKs, NAKs, READ responses and atomic results. */
#include "transport/internal.h"
#include "transport/rxe.h"

enum { MAX_PLACED_AHEAD = 64 };

bool completer_advance(struct qp *qp, uint64_t end)
{
    struct requester *requester = &qp->requester;
    const struct send_wqe *wqe = oldest_wqe(qp);

    requester->placed_ahead = end - requester->unacknowledged < MAX_PLACED_AHEAD
                                  ? requester->placed_ahead >> (end - requester->unacknowledged)
                                  : 0;
    requester->unacknowledged = end;
    requester->next = MAX(requester->next, end);
    if (wqe_needs_response(wqe) && requester->rd_atomic_ends[requester->rd_atomic_oldest % MAX_RD_ATOMIC] <= end)
        requester->rd_atomic_oldest++;
    if (end < wqe->end_psn)
        return true;
    requester->receives_acknowledged += wqe_has(wqe, WR_TAKES_RECEIVE);
    /* An implied ACK brings no credits, and one message must always be free to ask for them. */
    requester->receive_limit += requester->receives_acknowledged == requester->receive_limit + 1;
    return complete_send(qp, IBV_WC_SUCCESS);
}

bool completer_acknowledge(struct qp *qp, uint64_t end)
{
    while (qp->requester.unacknowledged < end)
        if (wqe_needs_response(oldest_wqe(qp)) || !completer_advance(qp, MIN(end, oldest_wqe(qp)->end_psn)))
            return false;
    return true;
}

static void take_credits(struct requester *requester, uint8_t syndrome)
{
    unsigned code = syndrome & SYNDROME_CODE_MASK;
    uint32_t limit = requester->receives_acknowledged + credits_decode(code);

    if (!requester->counts_credits || (int32_t)(limit - requester->receive_limit) > 0)
        requester->receive_limit = limit;
    requester->counts_credits = code != CREDITS_NOT_COUNTED;
}

static void refuse_response(struct qp *qp, const struct packet *response, enum cause cause, uint64_t actual,
                            uint64_t expected)
{
    diagnose(&qp->why, cause, actual, expected);
    fail_send(qp, cause == CAUSE_RESPONSE_KIND ? IBV_WC_BAD_RESP_ERR : IBV_WC_LOC_LEN_ERR, response);
}

/* Takes the response to the oldest request, at exactly the PSN that it waits for. */
static void take_rd_atomic_response(struct qp *qp, const struct packet *response)
{
    const struct requester *requester = &qp->requester;
    const struct send_wqe *wqe = oldest_wqe(qp);
    bool is_atomic = opcode_has(response->opcode, HAS_ATOMIC_ACK_ETH);
    uint32_t offset = (uint32_t)(requester->unacknowledged - wqe->first_psn) * qp->mtu;
    uint64_t end = requester->unacknowledged + packet_count(response);

    if (!wqe_needs_response(wqe) || end > requester->rd_atomic_ends[requester->rd_atomic_oldest % MAX_RD_ATOMIC] ||
        wqe_is_extended(wqe) || is_atomic != opcode_has(wr_table[wqe->opcode].opcode, HAS_ATOMIC_ETH)) {
        refuse_response(qp, response, CAUSE_RESPONSE_KIND, response->opcode, 0);
        return;
    }
    if (wqe == qp->sq.internal && is_atomic) {
        opfn_negotiate(qp, response->original);
        completer_advance(qp, end);
        return;
    }
    /* FIRST and MIDDLE are not told apart, because responders differ in how they resume a READ. */
    uint32_t expected =
        wqe->opcode == IBV_WR_RDMA_READ ? MIN(wqe->length - offset, packet_count(response) * qp->mtu) : 0;
    if (response->length != expected) {
        refuse_response(qp, response, CAUSE_RESPONSE_LENGTH, response->length, expected);
        return;
    }
    if (is_atomic ? wqe_place(qp, wqe, 0, &response->original, sizeof response->original)
                  : wqe_place(qp, wqe, offset, response->payload, response->length)) {
        fail_send(qp, IBV_WC_LOC_PROT_ERR, response);
        return;
    }
    completer_advance(qp, end);
    while (requester->placed_ahead & 1)
        completer_advance(qp, requester->unacknowledged + 1);
}

static void take_fatal_nak(struct qp *qp, const struct packet *nak)
{
    diagnose(&qp->why, CAUSE_REMOTE_NAK, nak->syndrome, 0);
    fail_send(qp,
              nak->syndrome == NAK_INVALID_REQUEST ? IBV_WC_REM_INV_REQ_ERR
              : nak->syndrome == NAK_REMOTE_ACCESS ? IBV_WC_REM_ACCESS_ERR
                                                   : IBV_WC_REM_OP_ERR,
              nak);
}

static bool is_fatal(uint8_t syndrome)
{
    return syndrome >= NAK_INVALID_REQUEST && syndrome <= NAK_REMOTE_OPERATION;
}

/* A response about a PSN that is not outstanding. */
static void take_stale(struct qp *qp, const struct packet *response, uint64_t psn, uint8_t syndrome)
{
    struct requester *requester = &qp->requester;

    if (psn + 1 == requester->unacknowledged && opcode_table[response->opcode].operation == OPERATION_ACKNOWLEDGE &&
        (syndrome & SYNDROME_KIND_MASK) == SYNDROME_ACK) {
        take_credits(requester, syndrome); /* a ghost ACK */
    } else if (is_fatal(syndrome) && rxe_nak_names_oldest_wqe(qp, psn)) {
        take_fatal_nak(qp, response);
    } else if (syndrome == NAK_PSN_SEQUENCE || psn >= requester->highest) {
        requester->saw_unmatched = true;
        requester->unmatched_psn = (response->psn + (syndrome != NAK_PSN_SEQUENCE)) & PSN_MASK;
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
static bool place_beyond_gap(struct qp *qp, const struct packet *response, uint64_t psn, uint64_t now)
{
    struct requester *requester = &qp->requester;
    const struct send_wqe *wqe = oldest_wqe(qp);
    uint32_t count = packet_count(response);
    uint64_t ahead = psn - requester->unacknowledged;

    if (opcode_table[response->opcode].operation != OPERATION_READ_RESPONSE || !wqe_is_plain_read(wqe) ||
        requester->next != requester->highest || requester->rewound ||
        psn + count >= MIN(wqe->end_psn, requester->highest + 1) || ahead + count > MAX_PLACED_AHEAD ||
        response->length != count * qp->mtu ||
        wqe_place(qp, wqe, (uint32_t)(psn - wqe->first_psn) * qp->mtu, response->payload, response->length))
        return false;
    requester->placed_ahead |= ((1ULL << count) - 1) << ahead;
    if (requester->unacknowledged >= requester->repair_end || psn < requester->last_beyond_gap)
        retry_repair(qp, now);
    requester->last_beyond_gap = psn;
    return true;
}

static void note_progress(struct qp *qp, uint64_t before, uint64_t now)
{
    struct requester *requester = &qp->requester;
    uint64_t probe_end = requester->probe_end;
    /* No ACK was asked for in the middle of a message, unless by the probe. */
    bool mid_request = probe_end && has_outstanding_wqe(qp) && oldest_wqe(qp)->first_psn < probe_end &&
                       !wqe_needs_response(oldest_wqe(qp));

    congestion_acknowledged(qp->congestion, (requester->unacknowledged - before) * qp_charge_unit(qp),
                            qp_charge_unit(qp));
    retry_progress(qp, now);
    if (requester->unacknowledged >= probe_end)
        requester->probe_end = 0;
    /*
     * An answer that reaches just as far as the probe means that what followed it was lost as well. A slow peer that
     * answers each request looks the same, so on a clean path that has to happen twice in a row.
     */
    bool suspected = requester->suspects_tail;
    requester->suspects_tail = requester->unacknowledged == probe_end && probe_end < requester->highest;
    if (requester->suspects_tail && (suspected || mid_request || congestion_lost_lately(qp->congestion, now)))
        retry_rewind(qp, now);
    else if (requester->placed_ahead && requester->unacknowledged >= requester->repair_end &&
             requester->next == requester->highest)
        retry_repair(qp, now);
    qp_check_drained(qp);
}

void completer_receive(struct qp *qp, struct packet *response, uint64_t now)
{
    struct requester *requester = &qp->requester;
    uint64_t before = requester->unacknowledged;
    int32_t distance = psn_distance(response->psn, (uint32_t)before);
    uint8_t syndrome = opcode_has(response->opcode, HAS_AETH) ? response->syndrome : CREDITS_NOT_COUNTED;
    bool positive = (syndrome & SYNDROME_KIND_MASK) == SYNDROME_ACK;
    bool is_rnr = (syndrome & SYNDROME_KIND_MASK) == SYNDROME_RNR;
    bool is_rd_atomic = opcode_table[response->opcode].operation != OPERATION_ACKNOWLEDGE;

    if (!positive && !is_rnr && syndrome != NAK_PSN_SEQUENCE && !is_fatal(syndrome))
        return;
    if (distance < 0 && (uint32_t)-distance < packet_count(response) && is_rd_atomic) {
        packet_narrow(response, (uint32_t)-distance, packet_count(response) + (uint32_t)distance);
        distance = 0;
    }
    uint64_t psn = before + (uint64_t)(int64_t)distance;
    if (distance < 0 || psn >= requester->highest) {
        take_stale(qp, response, psn, syndrome);
        return;
    }

    /* A request is refused only after the converted WRITEs before it, whose TID ACK may have been lost. */
    if (is_fatal(syndrome))
        tid_note_progress(qp, IBV_WR_RDMA_WRITE, response->psn - 1, true, now);
    bool in_order = qp->state != IBV_QPS_ERR && completer_acknowledge(qp, psn + (positive && !is_rd_atomic));
    if (in_order && positive && is_rd_atomic)
        take_rd_atomic_response(qp, response);
    if (qp->state == IBV_QPS_ERR)
        return;
    if (requester->unacknowledged > before)
        note_progress(qp, before, now);

    if (!in_order) {
        qp->ops->count(qp, COUNTER_IMPLIED_NAKS, !requester->rewound && !requester->placed_ahead);
        if (!positive || !place_beyond_gap(qp, response, psn, now))
            take_gap(qp, psn, now);
    } else if (positive) {
        if (opcode_has(response->opcode, HAS_AETH))
            take_credits(requester, syndrome);
    } else if (is_rnr) {
        retry_after_rnr(qp, response, now);
    } else if (syndrome == NAK_PSN_SEQUENCE) {
        qp->ops->count(qp, COUNTER_SEQUENCE_NAKS_RECEIVED, 1);
        if (!requester->rewound)
            take_gap(qp, psn, now);
    } else {
        take_fatal_nak(qp, response);
    }
}
