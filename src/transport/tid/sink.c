/* The end that receives TID data: its transfers, and placing packets in any order. */
#include <stdlib.h>

#include "transport/tid/internal.h"

/* Loss may be random, and here it costs only what was lost, so it leaves this much of the window. */
enum { WINDOW_AFTER_LOSS = 512 << 10 };

bool sink_awaits_data(const struct sink *sink)
{
    for (unsigned i = 0; i < MAX_SEGMENTS; i++)
        if (sink->segments[i].missing)
            return true;
    return false;
}

void sink_add(struct qp *qp, struct sink *sink, const struct transfer *transfer)
{
    assert(sink->next - sink->oldest < MAX_TRANSFERS);
    if (sink_is_idle(sink)) {
        sink->finished_psn = (transfer->psn - 1) & PSN_MASK;
        grant_step_generation(qp, sink);
    }
    struct transfer *added = sink_transfer(sink, sink->next++);
    *added = *transfer;
    added->missing = qp_packets(qp, transfer->length);
    added->first_packet = sink->packets;
    sink->packets += added->missing;
    qp->extension.owes_grants = true;
}

void sink_release(struct qp *qp, struct sink *sink)
{
    budget_release(qp, sink);
    free(sink->early);
    sink->early = NULL;
}

void sink_acknowledge(struct qp *qp, const struct sink *sink, uint32_t kdeth_psn)
{
    struct packet ack;
    /* An idle sink's finished PSN may be 2^24 PSNs old, and would then seem to finish an outstanding request. */
    uint32_t accepted = (qp->responder.expected_psn - 1) & PSN_MASK;

    tid_start_packet(qp, &ack, OPCODE_TID_ACK, kdeth_psn);
    ack.kdeth.verbs_psn = sink_is_idle(sink) ? accepted : sink->finished_psn;
    ack.kdeth.resync_psn = sink_is_stuck(sink) ? ack.kdeth.verbs_psn : accepted;
    qp_emit_bare(qp, &ack);
}

/* The key is checked for every run, because it may have been revoked since the grant. False if the QP has failed. */
static bool place(struct qp *qp, const struct transfer *transfer, uint32_t offset, const void *data, uint32_t length)
{
    if (transfer->wqe) {
        if (!wqe_place(qp, transfer->wqe, offset, data, length))
            return true;
        fail_send(qp, IBV_WC_LOC_PROT_ERR, NULL);
        return false;
    }
    struct key_request request = {
        transfer->rkey, IBV_ACCESS_REMOTE_WRITE, qp->pd, qp->number, transfer->address + offset, length, false};
    struct span span;
    unsigned placing = offset + length == transfer->length ? PLACE_END_LAST : 0;
    if (span_of_key(&span, qp->keys, &request, &qp->why) == CAUSE_NONE &&
        message_write(qp, &span, data, placing) == CAUSE_NONE)
        return true;
    qp->why.access.remote = true;
    responder_refuse(qp, transfer->psn, NULL);
    return false;
}

/* The message's last bytes wait until all the rest is in place, because programs poll them. */
static uint32_t held_bytes(const struct qp *qp, const struct transfer *transfer)
{
    return MIN(HELD_BYTES, (transfer->length - 1) % qp->mtu + 1);
}

static bool place_packets(struct qp *qp, struct transfer *transfer, uint32_t offset, const uint8_t *data,
                          uint32_t count)
{
    uint32_t length = MIN(count * qp->mtu, transfer->length - offset);

    if (offset + length == transfer->length) {
        length -= held_bytes(qp, transfer);
        memcpy(transfer->last_bytes, data + length, held_bytes(qp, transfer));
    }
    assert(transfer->missing >= count);
    transfer->missing -= count;
    return place(qp, transfer, offset, data, length);
}

static uint8_t *early_bytes(const struct qp *qp, struct early *early, uint32_t count)
{
    return early->bytes + (size_t)(count % EARLY_PACKETS) * qp->mtu;
}

/* Without the memory, early data is dropped and granted again. */
static bool can_keep_early(const struct qp *qp, struct sink *sink)
{
    if (sink->early)
        return true;
    sink->early = malloc(sizeof *sink->early + (size_t)EARLY_PACKETS * qp->mtu);
    if (sink->early)
        *sink->early = (struct early){0};
    return sink->early;
}

static void keep_early(const struct qp *qp, struct early *early, const struct transfer *transfer, uint32_t offset,
                       const uint8_t *data)
{
    uint32_t count = transfer->first_packet + offset / qp->mtu;

    early->present[count % EARLY_PACKETS] = true;
    memcpy(early_bytes(qp, early, count), data, MIN(qp->mtu, transfer->length - offset));
}

/* For a transfer that has just become the oldest. False if the QP has failed. */
static bool place_early(struct qp *qp, struct early *early, struct transfer *transfer)
{
    for (uint32_t i = 0; i < MIN(qp_packets(qp, transfer->length), EARLY_PACKETS); i++) {
        uint32_t count = transfer->first_packet + i;
        if (!early->present[count % EARLY_PACKETS])
            continue;
        early->present[count % EARLY_PACKETS] = false;
        if (!place_packets(qp, transfer, i * qp->mtu, early_bytes(qp, early, count), 1))
            return false;
    }
    return true;
}

static void record_ack(struct qp *qp, const struct transfer *transfer, uint32_t kdeth_psn)
{
    struct packet ack;

    tid_start_packet(qp, &ack, OPCODE_TID_ACK, kdeth_psn);
    ack.kdeth.verbs_psn = ack.kdeth.resync_psn = transfer->psn;
    qp->ops->record_ack(qp, transfer->psn, &ack);
}

/* False if the QP has failed. */
static bool finish_transfer(struct qp *qp, struct sink *sink, uint32_t kdeth_psn, uint64_t now)
{
    const struct transfer *transfer = sink_transfer(sink, sink->oldest);
    uint32_t held = held_bytes(qp, transfer);

    if (!place(qp, transfer, transfer->length - held, transfer->last_bytes, held))
        return false;
    if (sink->direction == TID_WRITE && qp->ops->record_ack)
        record_ack(qp, transfer, kdeth_psn);
    sink->finished_psn = transfer->psn;
    sink->oldest++;
    if (sink_is_idle(sink))
        sink_release(qp, sink);
    qp->ops->count(qp, COUNTER_TID_TRANSFERS, 1);
    if (sink->direction == TID_WRITE)
        sink_acknowledge(qp, sink, kdeth_psn);
    else
        tid_note_progress(qp, IBV_WR_RDMA_READ, sink->finished_psn, true, now);
    return tid_of(qp);
}

/* False if the QP has failed. */
static bool finish_whole_transfers(struct qp *qp, struct sink *sink, uint32_t kdeth_psn, uint64_t now)
{
    while (!sink_is_idle(sink) && sink_transfer(sink, sink->oldest)->missing == 0) {
        if (!finish_transfer(qp, sink, kdeth_psn, now))
            return false;
        if (sink->early && !sink_is_idle(sink) && !place_early(qp, sink->early, sink_transfer(sink, sink->oldest)))
            return false;
    }
    return true;
}

static void note_activity(struct qp *qp, struct sink *sink, uint64_t now)
{
    sink->probes = 0;
    sink->heard_at = sink->answered_at = now;
    if (!sink->stalled)
        return;
    /* This may be the only packet that gets through, so the timer starts again now. */
    sink->stalled = false;
    qp->extension.owes_grants = true;
    grant_time(qp, sink, now);
}

/* Grants up to `serial` have been served, so what they still lack is lost. */
static void note_served(struct qp *qp, struct sink *sink, uint32_t serial, uint64_t now)
{
    if ((int32_t)(serial - sink->served) <= 0 || (int32_t)(serial - sink->serial) > 0)
        return;
    sink->served = serial;
    for (struct segment *segment = sink->segments; segment < sink->segments + MAX_SEGMENTS; segment++) {
        if (!segment->missing || segment->lost || (int32_t)(segment->serial - serial) > 0)
            continue;
        segment->lost = true;
        budget_charge(qp, segment, 0);
        uint32_t packets = qp_packets(qp, segment->length), lost = (uint32_t)__builtin_popcountll(segment->missing);
        bool nothing_came = lost == packets;
        /* So much at once is a queue that has overflowed. */
        if (!nothing_came && lost > MAX(packets / 4, 2U))
            congestion_lost(&peer_of(qp)->inbound, 0, now);
        if (nothing_came && segment->transfer == sink->oldest)
            qp->ops->count(qp, COUNTER_TID_LOST_GRANTS, 1);
    }
    if (!sink_awaits_data(sink))
        sink->rounds_without_data = 0;
    if (!sink_is_stuck(sink))
        note_activity(qp, sink, now);
    qp->extension.owes_grants = true;
    grant_time(qp, sink, now);
}

/* The segment that a packet's token, offset and KDETH PSN all agree on, or NULL. An old generation fails here. */
static struct segment *find_segment(struct qp *qp, struct sink *sink, const struct packet *data)
{
    struct segment *segment = &sink->segments[data->kdeth.token % MAX_SEGMENTS];
    uint32_t index = data->psn - segment->flow_psn;

    if (!segment->missing || segment->token != data->kdeth.token || index >= MAX_SEGMENT_PACKETS ||
        index * qp->mtu >= segment->length)
        return NULL;
    return segment;
}

static bool has_right_length(const struct qp *qp, const struct segment *segment, const struct packet *data)
{
    uint32_t offset = (data->psn - segment->flow_psn) * qp->mtu;

    return data->kdeth.offset == offset &&
           data->length == MIN(packet_count(data) * qp->mtu, segment->length - offset) &&
           (packet_count(data) == 1 || data->mtu == qp->mtu);
}

static void refuse_length(struct qp *qp, const struct transfer *transfer, const struct packet *data)
{
    diagnose(&qp->why, CAUSE_PACKET_LENGTH, data->length, qp->mtu);
    if (transfer->wqe)
        fail_send(qp, IBV_WC_LOC_LEN_ERR, data);
    else
        responder_refuse(qp, transfer->psn, data);
}

/* False if the QP has failed. */
static bool take_segment_data(struct qp *qp, struct sink *sink, struct segment *segment, const struct packet *data,
                              uint64_t now)
{
    struct transfer *transfer = sink_transfer(sink, segment->transfer);
    struct congestion *inbound = &peer_of(qp)->inbound;
    uint32_t first = data->psn - segment->flow_psn;

    /* A later transfer's error is met again when its turn comes. */
    bool is_early = segment->transfer != sink->oldest, fits = has_right_length(qp, segment, data);
    if (is_early && !(fits && can_keep_early(qp, sink)))
        return true;
    if (!fits) {
        refuse_length(qp, transfer, data);
        return false;
    }
    if (segment->granted_at && !data->kdeth.suppress_header) {
        congestion_measured(inbound, segment->granted_at, 0, qp_charge_unit(qp), now);
        segment->granted_at = 0;
    }
    inbound->rtt.answered_at = now;
    sink->rounds_without_data = 0;
    note_activity(qp, sink, now);
    for (uint32_t i = 0, count; i < packet_count(data); i += count) {
        count = 1;
        if (!(segment->missing >> (first + i) & 1))
            continue;
        uint32_t offset = segment->offset + (first + i) * qp->mtu;
        const uint8_t *bytes = data->payload + (size_t)i * qp->mtu;
        while (!is_early && i + count < packet_count(data) && segment->missing >> (first + i + count) & 1)
            count++;
        if (is_early)
            keep_early(qp, sink->early, transfer, offset, bytes);
        else if (!place_packets(qp, transfer, offset, bytes, count))
            return false;
        segment->missing &= ~(all_packets(count) << (first + i));
    }
    if (segment->missing)
        return true;
    congestion_acknowledged(inbound, segment->charge, segment->length, now);
    budget_charge(qp, segment, 0);
    qp->extension.owes_grants = true;
    grant_time(qp, sink, now);
    return finish_whole_transfers(qp, sink, data->psn, now);
}

/*
 * The end of a grant refills the requester's retries. Any data acknowledges the plain requests before the READ, so that
 * a failure to place it is the READ's own. False if the data is to be dropped.
 */
static bool note_read_response(struct qp *qp, struct sink *sink, const struct packet *data, uint64_t now)
{
    bool is_progress = !data->kdeth.suppress_header && (data->length || !sink_is_stuck(sink));

    if (!is_progress && wqe_is_extended(oldest_wqe(qp)))
        return true;
    tid_note_progress(qp, IBV_WR_RDMA_READ, data->kdeth.verbs_psn, false, now);
    return tid_of(qp) && oldest_wqe(qp) == sink_transfer(sink, sink->oldest)->wqe;
}

void sink_take_data(struct qp *qp, struct sink *sink, const struct packet *data, uint64_t now)
{
    uint32_t serial = data->kdeth.flow_psn;
    bool ends_grant = !data->kdeth.suppress_header;

    if (sink->owes_reduction)
        congestion_lost(&peer_of(qp)->inbound, WINDOW_AFTER_LOSS, now);
    sink->owes_reduction = false;
    if (sink->direction == TID_READ && !sink_is_idle(sink) && !note_read_response(qp, sink, data, now))
        return;
    struct segment *segment = data->length ? find_segment(qp, sink, data) : NULL;
    if (segment && !take_segment_data(qp, sink, segment, data, now))
        return;
    note_served(qp, sink, ends_grant ? serial : serial - 1, now);
}
