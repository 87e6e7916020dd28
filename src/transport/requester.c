/* Turns work requests into packets, for every service. */
#include "transport/forced.h"
#include "transport/internal.h"
#include "transport/rxe.h"

/* A run ends with an ack request. Four runs to a window keep the pipe full while their ACKs return. */
enum { RUNS_PER_WINDOW = 4 };

#define QKEY_USE_OWN 0x80000000U

/* What became of an attempt to send. */
enum step { STEP_SENT, STEP_WAIT, STEP_LINK_FULL, STEP_WINDOW_FULL };

enum cause wqe_span(struct qp *qp, const struct send_wqe *wqe, uint32_t offset, uint32_t length, struct span *span)
{
    if (wqe->flags & IBV_SEND_INLINE) {
        span_of_own(span, (const uint8_t *)wqe->sges + offset, length);
        return CAUSE_NONE;
    }
    struct sge_request request = {wqe->sges, offset, length, qp->pd,
                                  wqe_has(wqe, WR_SCATTERS) ? IBV_ACCESS_LOCAL_WRITE : 0};
    return span_of_sges(span, qp->keys, &request, &qp->why);
}

enum cause wqe_place(struct qp *qp, const struct send_wqe *wqe, uint32_t offset, const void *data, uint32_t length)
{
    struct span span;
    if (length == 0)
        return CAUSE_NONE;
    if (wqe_span(qp, wqe, offset, length, &span))
        return qp->why.cause;
    return message_write(qp, &span, data, PLACE_ANY_ORDER | (offset + length == wqe->length ? PLACE_END_LAST : 0));
}

/* Completions keep their order, so an error waits for the work before it. */
static enum step reject(struct qp *qp, struct send_wqe *wqe, enum ibv_wc_status status)
{
    wqe->status = status;
    if (wqe == oldest_wqe(qp))
        fail_send(qp, status, NULL);
    return STEP_WAIT;
}

static bool may_begin(const struct qp *qp, const struct send_wqe *wqe)
{
    const struct requester *requester = &qp->requester;

    if (qp->state != IBV_QPS_RTS)
        return false;
    if (wqe_has(wqe, WR_LOCAL))
        return !has_outstanding_wqe(qp);
    if (wqe->flags & IBV_SEND_FENCE && rd_atomics_outstanding(requester))
        return false;
    if (rxe_holds_back(qp, wqe))
        return false;
    /* One message may go beyond the credits, so that its ACK or RNR NAK brings a new count. */
    return !wqe_has(wqe, WR_TAKES_RECEIVE) || !requester->counts_credits ||
           (int32_t)(requester->receives_begun - requester->receive_limit) <= 0;
}

static enum step run_local(struct qp *qp, struct send_wqe *wqe)
{
    struct key_request request = {.key = wqe->immediate, .pd = qp->pd, .qp_number = qp->number};
    enum cause cause = wqe->opcode == IBV_WR_BIND_MW ? key_bind(qp->keys, &wqe->bind, qp->pd, qp->number, &qp->why)
                                                     : key_invalidate(qp->keys, &request, false, &qp->why);
    if (cause)
        return reject(qp, wqe, IBV_WC_MW_BIND_ERR);
    return complete_send(qp, IBV_WC_SUCCESS) ? STEP_SENT : STEP_WAIT;
}

enum ibv_wc_status wqe_inspect(struct qp *qp, const struct send_wqe *wqe)
{
    bool is_atomic = wqe->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wqe->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ||
                     wqe->opcode == WR_ATOMIC_WRITE;
    uint32_t limit = qp->service == SERVICE_UD ? qp->mtu : qp->max_message_size ?: MAX_MESSAGE_SIZE;

    if (is_atomic)
        limit = 8;
    if (wqe->length > limit || (is_atomic && wqe->length < limit)) {
        diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, wqe->length, limit);
        return IBV_WC_LOC_LEN_ERR;
    }
    /* A bad key late in a list must fail the WQE before its first packets have left. */
    if (wqe->sge_count < 2 || wqe_has(wqe, WR_SCATTERS))
        return IBV_WC_SUCCESS;
    struct span span;
    if (wqe_span(qp, wqe, 0, wqe->length, &span))
        return IBV_WC_LOC_PROT_ERR;
    span_release(&span);
    return IBV_WC_SUCCESS;
}

static void assign_psns(struct qp *qp, struct send_wqe *wqe)
{
    struct requester *requester = &qp->requester;
    bool takes_one = wqe->opcode == WR_FLUSH || wqe_is_extended(wqe);

    wqe->first_psn = requester->assigned;
    requester->assigned += takes_one ? 1 : qp_packets(qp, wqe->length);
    wqe->end_psn = requester->assigned;
    rxe_note_wqe(qp, wqe);
}

static enum step begin(struct qp *qp, struct send_wqe *wqe)
{
    if (wqe_has(wqe, WR_LOCAL))
        return run_local(qp, wqe);
    enum ibv_wc_status status = wqe_inspect(qp, wqe);
    if (status != IBV_WC_SUCCESS)
        return reject(qp, wqe, status);
    assign_psns(qp, wqe);
    if (wqe_has(wqe, WR_TAKES_RECEIVE))
        qp->requester.receives_begun++;
    qp->sq.fresh++;
    return STEP_SENT;
}

void requester_begin_internal(struct qp *qp, const struct send_wqe *request)
{
    assert(!has_outstanding_wqe(qp) && request->length == 0);
    qp->sq.internal = send_queue_internal_slot(&qp->sq);
    *qp->sq.internal = *request;
    assign_psns(qp, qp->sq.internal);
}

/* Describes the whole message as one run. */
static void describe(const struct qp *qp, const struct send_wqe *wqe, struct packet *run)
{
    qp_start_packet(qp, run, qp->service | wr_table[wqe->opcode].opcode, wqe->first_psn);
    run->length = opcode_has(run->opcode, HAS_PAYLOAD) ? wqe->length : 0;
    run->solicited = wqe->flags & IBV_SEND_SOLICITED && wqe_has(wqe, WR_TAKES_RECEIVE);
    run->signaled = wqe_is_signaled(qp, wqe);
    run->immediate = run->invalidate_rkey = wqe->immediate;
    run->srq_number = wqe->srq_number;
    if (qp->service == SERVICE_UD) {
        run->dest_qp = wqe->datagram.qp_number;
        run->qkey = wqe->datagram.qkey & QKEY_USE_OWN ? qp->attr.qkey : wqe->datagram.qkey;
        run->source_qp = qp->number;
        return;
    }
    run->address = wqe->remote.address;
    run->rkey = wqe->remote.rkey;
    run->dma_length = wqe->length;
    run->swap_add = wqe->remote.swap_add;
    run->compare = wqe->remote.compare;
    run->flush = wqe->remote.flush;
    rxe_adjust_request(qp, wqe, run);
}

/* Sends the request's packets from `psn` up to `end`, and returns how many PSNs that covered, or EMIT_FAULT. */
static int emit(struct qp *qp, const struct send_wqe *wqe, uint64_t psn, uint64_t end)
{
    uint32_t first = (uint32_t)(psn - wqe->first_psn), count = (uint32_t)(end - psn), offset = first * qp->mtu;
    struct packet run;

    if (wqe_is_extended(wqe))
        return qp->extension.ops->send_request(qp, wqe);
    describe(qp, wqe, &run);
    run.resent = psn < qp->requester.highest;
    if (wqe->opcode == IBV_WR_RDMA_READ) {
        run.psn = psn & PSN_MASK;
        run.address += offset;
        run.dma_length = MIN(wqe->length - offset, count * qp->mtu);
        run.ack_request = true;
        return qp_emit_bare(qp, &run) ? (int)count : 0;
    }

    struct span payload;
    packet_narrow(&run, first, count);
    run.ack_request = qp_is_reliable(qp);
    if (wqe_span(qp, wqe, offset, run.length, &payload))
        return EMIT_FAULT;
    return qp_emit(qp, qp->service == SERVICE_UD ? &wqe->datagram.path : &qp->path, &run, &payload);
}

/* A repeated request must end where the first did, or the responder will not match it to its resource. */
static uint64_t rd_atomic_end_after(const struct requester *requester, uint64_t psn)
{
    uint32_t index = requester->rd_atomic_oldest;
    while (index != requester->rd_atomic_next && requester->rd_atomic_ends[index % MAX_RD_ATOMIC] <= psn)
        index++;
    assert(index != requester->rd_atomic_next);
    return requester->rd_atomic_ends[index % MAX_RD_ATOMIC];
}

/* How many of `wanted` packets the window lets out now: a whole run, or 0, since short runs are inefficient. */
static uint32_t window_allows(const struct qp *qp, uint64_t wanted, uint32_t run_size)
{
    unsigned unit_shift = (unsigned)__builtin_ctz(qp_charge_unit(qp));
    uint32_t count = (uint32_t)MIN(wanted, MAX(run_size >> unit_shift, 1));

    return congestion_room(qp->congestion) >> unit_shift >= count ? count : 0;
}

/* Few READ requests may be outstanding. Half of them must cover the window, since a message's last part is short. */
static uint32_t read_request_size(const struct qp *qp)
{
    unsigned limit = rd_atomic_limit(qp), parts = MIN(limit, RUNS_PER_WINDOW);

    return MAX(congestion_share(qp->congestion, parts), congestion_window(qp->congestion) / MAX(parts, limit / 2));
}

/* The window may split a READ into several requests, each of which counts against max_rd_atomic. */
static enum step plan_rd_atomic(const struct qp *qp, const struct send_wqe *wqe, uint64_t *end)
{
    const struct requester *requester = &qp->requester;
    uint32_t size = read_request_size(qp);
    uint64_t psn = requester->next;

    if (psn < requester->highest) {
        *end = rd_atomic_end_after(requester, psn);
        return window_allows(qp, *end - psn, size) ? STEP_SENT : STEP_WINDOW_FULL;
    }
    if (rd_atomics_outstanding(requester) >= rd_atomic_limit(qp))
        return STEP_WAIT;
    *end = psn + window_allows(qp, wqe->end_psn - psn, size);
    return *end > psn ? STEP_SENT : STEP_WINDOW_FULL;
}

/* Picks where the next run of a reliable request ends. STEP_SENT means that it may be sent. */
static enum step plan_run(struct qp *qp, const struct send_wqe *wqe, uint64_t *end, uint64_t now)
{
    const struct requester *requester = &qp->requester;
    uint64_t psn = requester->next, in_flight = psn - requester->unacknowledged;

    /* The rest of a run carries the AckReq bit, without which the window would never open again. */
    if (psn < requester->run_end) {
        *end = requester->run_end;
        return STEP_SENT;
    }
    if (requester->silent || (requester->one_packet && in_flight))
        return STEP_WAIT;
    /* Packets whose charge was given back in a silence are in flight all the same. */
    if (in_flight * qp_charge_unit(qp) >= MAX(qp->congestion->capacity, congestion_window(qp->congestion)))
        return STEP_WAIT;
    /* The extension paces its own data, and has applied its limits before the WQE began. */
    if (wqe_is_extended(wqe)) {
        *end = wqe->end_psn;
        return STEP_SENT;
    }
    if (!in_flight && rtt_doubts(&qp->congestion->rtt, requester->answered_at, now)) {
        retry_await_sign_of_life(qp, now);
        return STEP_WAIT;
    }
    /* Nothing says when the pace allows more, as with a full link. */
    if (congestion_is_ahead_of_pace(qp->congestion, now))
        return STEP_LINK_FULL;
    if (wqe_needs_response(wqe))
        return plan_rd_atomic(qp, wqe, end);

    uint64_t wanted = requester->one_packet ? 1 : wqe->end_psn - psn;
    *end = psn + window_allows(qp, wanted,
                               wanted > 1 ? MIN(congestion_share(qp->congestion, RUNS_PER_WINDOW), TURN_BYTES) : 0);
    return *end > psn ? STEP_SENT : STEP_WINDOW_FULL;
}

/* The packets from `psn` up to the requester's `next` have left, of a run that was to stop at `end`. */
static void note_reliable_run(struct qp *qp, const struct send_wqe *wqe, uint64_t psn, uint64_t end, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (psn >= requester->highest) {
        if (wqe_needs_response(wqe))
            requester->rd_atomic_ends[requester->rd_atomic_next++ % MAX_RD_ATOMIC] = end;
    } else if (!wqe_needs_response(wqe)) {
        qp->ops->count(qp, COUNTER_RESENT_PACKETS, (uint32_t)(MIN(requester->next, requester->highest) - psn));
    } else if (!wqe_is_extended(wqe)) {
        qp->ops->count(qp, COUNTER_RESENT_PACKETS, 1);
    }
    requester->run_end = end;
    congestion_pace(qp->congestion, (uint32_t)MIN((requester->next - psn) * qp->mtu, wqe->length), now);
    /* With few READs allowed, each is so much of the window that its own length would pass for a queue. */
    bool times_first = wqe_needs_response(wqe) && rd_atomic_limit(qp) < MAX_RD_ATOMIC;
    retry_sent(qp, psn, times_first ? psn : requester->next - 1, now);
    /* The end of a whole transfer measures no round trip. */
    if (wqe_is_extended(wqe) && requester->timed_psn == psn)
        requester->timed_at = 0;
}

static enum step send_run(struct qp *qp, struct send_wqe *wqe, uint64_t now)
{
    struct requester *requester = &qp->requester;
    uint64_t psn = requester->next, end = MIN(wqe->end_psn, psn + qp_packets(qp, TURN_BYTES));

    enum step plan = qp_is_reliable(qp) ? plan_run(qp, wqe, &end, now) : STEP_SENT;
    if (plan != STEP_SENT)
        return plan;
    int taken = emit(qp, wqe, psn, end);
    if (taken == EMIT_FAULT)
        return reject(qp, wqe, IBV_WC_LOC_PROT_ERR);
    if (taken == 0)
        return STEP_LINK_FULL;

    requester->next += (uint32_t)taken;
    bool sent_all = requester->next == wqe->end_psn;
    if (sent_all && wqe != qp->sq.internal)
        qp->sq.cursor++;
    if (qp_is_reliable(qp))
        note_reliable_run(qp, wqe, psn, end, now);
    else if (sent_all && complete_send(qp, IBV_WC_SUCCESS))
        qp_check_drained(qp);
    return requester->next == end ? STEP_SENT : STEP_LINK_FULL;
}

static bool is_sending(const struct qp *qp)
{
    return (qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_SQD) && qp->requester.rnr_at == NEVER;
}

static enum step take_step(struct qp *qp, uint64_t now)
{
    struct send_queue *sq = &qp->sq;
    bool is_internal = internal_wqe_is_next(qp);
    struct send_wqe *wqe = is_internal ? sq->internal : send_queue_at(sq, sq->cursor);

    /* Once a failed WQE is the oldest it is tried again, because its diagnosis has not been kept. */
    if (wqe->status != IBV_WC_SUCCESS && wqe != oldest_wqe(qp))
        return STEP_WAIT;
    if (is_internal || sq->cursor != sq->fresh)
        return send_run(qp, wqe, now);
    if (!may_begin(qp, wqe))
        return STEP_WAIT;
    if (wqe->flags & WQE_FORCED) {
        diagnose(&qp->why, CAUSE_FORCED, 0, 0);
        return reject(qp, wqe, wqe->status);
    }
    if (qp->extension.ops && !qp->extension.ops->admit(qp, wqe, now))
        return internal_wqe_is_next(qp) ? STEP_SENT : STEP_WAIT;
    return begin(qp, wqe);
}

enum transmit_result qp_request(struct qp *qp, uint64_t now)
{
    uint64_t start = qp->requester.next;

    while (qp_has_requests(qp) && is_sending(qp)) {
        if ((qp->requester.next - start) * qp_charge_unit(qp) >= TURN_BYTES)
            return TRANSMIT_TURN_OVER;
        enum step step = take_step(qp, now);
        qp_assert_invariants(qp);
        if (step == STEP_WAIT)
            break;
        if (step != STEP_SENT)
            return step == STEP_LINK_FULL ? TRANSMIT_LINK_FULL : TRANSMIT_WINDOW_FULL;
    }
    return TRANSMIT_IDLE;
}

static uint64_t end_of_repeat(const struct qp *qp)
{
    uint64_t psn = qp->requester.unacknowledged;
    return wqe_needs_response(oldest_wqe(qp)) ? rd_atomic_end_after(&qp->requester, psn) : psn + 1;
}

uint64_t requester_repeat_oldest(struct qp *qp)
{
    struct send_wqe *wqe = oldest_wqe(qp);
    uint64_t end = end_of_repeat(qp);

    int taken = emit(qp, wqe, qp->requester.unacknowledged, end);
    if (taken == EMIT_FAULT)
        reject(qp, wqe, IBV_WC_LOC_PROT_ERR);
    if (taken <= 0)
        return 0;
    if (qp->requester.timed_psn < end)
        qp->requester.timed_flaws |= SAMPLE_MAY_BE_LONG;
    if (!wqe_is_extended(wqe))
        qp->ops->count(qp, COUNTER_RESENT_PACKETS, 1);
    return end;
}

void requester_repeat_newest(struct qp *qp)
{
    uint64_t psn = qp->requester.next - 1;
    uint32_t index = qp->sq.oldest;

    assert(has_packets_in_flight(&qp->requester) && !qp->sq.internal);
    while (send_queue_at(&qp->sq, index)->end_psn <= psn)
        index++;
    /* A fault in the payload is met again if the packet is really needed. */
    if (!wqe_is_extended(send_queue_at(&qp->sq, index)) && emit(qp, send_queue_at(&qp->sq, index), psn, psn + 1) > 0)
        qp->ops->count(qp, COUNTER_RESENT_PACKETS, 1);
    qp->requester.timed_flaws |= SAMPLE_MAY_BE_LONG;
}

uint32_t requester_probe_data(const struct qp *qp)
{
    const struct send_wqe *wqe = oldest_wqe(qp);

    if (!has_packets_in_flight(&qp->requester) || wqe_is_extended(wqe))
        return 0;
    return (uint32_t)MIN((end_of_repeat(qp) - qp->requester.unacknowledged) * qp->mtu, wqe->length);
}

/* A responder acknowledges a duplicate without looking at it, so an empty WRITE with the last PSN changes nothing. */
static bool send_liveness_probe(struct qp *qp)
{
    struct send_wqe write = {.opcode = IBV_WR_RDMA_WRITE,
                             .first_psn = qp->requester.unacknowledged - 1,
                             .srq_number = oldest_wqe(qp)->srq_number};
    struct packet packet;

    describe(qp, &write, &packet);
    packet.ack_request = true;
    return qp_emit_bare(qp, &packet);
}

/* Resending the oldest unacknowledged packet draws a response whether it was lost, or its ACK or NAK was. */
static bool send_probe(struct qp *qp)
{
    const struct send_wqe *wqe = oldest_wqe(qp);

    if (!has_packets_in_flight(&qp->requester))
        return send_liveness_probe(qp);
    uint64_t end = requester_repeat_oldest(qp);
    if (end)
        qp->requester.timed_flaws |= SAMPLE_MAY_BE_LONG;
    if (end && !wqe_is_extended(wqe)) {
        qp->requester.probe_end = end;
        qp->requester.probed_read_tail =
            wqe->first_psn < qp->requester.unacknowledged && end > qp->requester.unacknowledged + 2;
    }
    return end;
}

enum transmit_result qp_probe(struct qp *qp)
{
    struct requester *requester = &qp->requester;

    if (!requester->probe_due)
        return TRANSMIT_IDLE;
    assert(is_sending(qp) && has_outstanding_wqe(qp));
    /* An extension counts its own. */
    bool is_plain = !has_packets_in_flight(requester) || !wqe_is_extended(oldest_wqe(qp));
    if (!send_probe(qp))
        return qp->state == IBV_QPS_ERR ? TRANSMIT_IDLE : TRANSMIT_LINK_FULL;
    requester->probe_due = false;
    requester->attempted = true;
    if (is_plain)
        qp->ops->count(qp, COUNTER_PROBES, 1);
    return TRANSMIT_IDLE;
}
