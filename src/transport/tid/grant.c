/* What a sink grants, and when: new segments, lost packets, and probes. */
#include "transport/tid/internal.h"

#define LOSS_MEMORY MILLISECONDS(20)

void grant_step_generation(struct qp *qp, struct sink *sink)
{
    sink->generation = next_generation(sink->generation);
    sink->sequence = 0;
    if (sink->generation == 0)
        qp->ops->count(qp, COUNTER_TID_GENERATION_WRAPS, 1);
}

/* Each segment knows its own range, so a new generation need not wait for the old one's segments. */
static void number_segment(struct qp *qp, struct sink *sink, struct segment *segment)
{
    uint32_t packets = qp_packets(qp, segment->length);

    if (sink->sequence + packets > SEQUENCE_RESYNC)
        grant_step_generation(qp, sink);
    segment->flow_psn = sink->generation << SEQUENCE_BITS | sink->sequence;
    sink->sequence += packets;
}

static uint64_t probe_interval(const struct qp *qp, const struct sink *sink)
{
    const struct rtt *rtt = &peer_of(qp)->inbound.rtt;
    return MIN(rtt_probe_delay(rtt) << MIN(sink->probes, 16), rtt_silence_limit(rtt) / 2);
}

static void set_timer(struct qp *qp, struct sink *sink, uint64_t time)
{
    const struct sink *sinks = tid_of(qp)->sinks;

    sink->probe_at = time;
    qp->extension.deadline = MIN(sinks[TID_WRITE].probe_at, sinks[TID_READ].probe_at);
}

void grant_time(struct qp *qp, struct sink *sink, uint64_t now)
{
    if (sink->probe_at == NEVER)
        sink->heard_at = now;
    set_timer(qp, sink, sink_awaits_data(sink) && !sink->stalled ? now + probe_interval(qp, sink) : NEVER);
}

/* From now on the requester's probes and timeout decide, as they do for plain RC. */
static void stall(struct qp *qp, struct sink *sink)
{
    sink->stalled = sink->owes_probe = true;
    budget_release(qp, sink);
    set_timer(qp, sink, NEVER);
}

static bool send_grant(struct qp *qp, struct sink *sink, struct tid_grant grant, uint32_t transfer)
{
    grant.psn = sink_transfer(sink, transfer)->psn;
    grant.serial = sink->serial + 1;
    grant.flow_qp = (uint32_t)qpn_slot(qp->number) << 16 | qp->number % TID_FLOWS << SEQUENCE_BITS;
    grant.finished_psn = sink->finished_psn;
    grant.behind = transfer != sink->oldest;
    grant.stuck = sink_is_stuck(sink);
    if (!tid_send_grant(qp, sink->direction, &grant, sink_transfer(sink, transfer)))
        return false;
    sink->serial++;
    return true;
}

bool grant_probe(struct qp *qp, struct sink *sink, uint32_t transfer)
{
    return send_grant(qp, sink, (struct tid_grant){0}, transfer);
}

static bool request_segment(struct qp *qp, struct sink *sink, struct segment *segment, bool repeated)
{
    struct tid_grant grant = {.wanted = segment->missing,
                              .offset = segment->offset,
                              .length = segment->length,
                              .flow_psn = segment->flow_psn,
                              .token = segment->token,
                              .repeated = repeated};
    if (!send_grant(qp, sink, grant, segment->transfer))
        return false;
    segment->serial = sink->serial;
    segment->lost = false;
    segment->in_budget &= !repeated;
    budget_charge(qp, segment, sink->stalled ? 0 : segment->missing);
    return true;
}

/* What comes while an earlier transfer has a hole must be kept aside, so only that much is granted ahead. */
static bool may_grant_more(const struct qp *qp, struct sink *sink)
{
    if (sink->granting == sink->next || sink->stalled)
        return false;
    if (sink->granting == sink->oldest)
        return true;
    const struct transfer *transfer = sink_transfer(sink, sink->granting);
    uint32_t ahead = transfer->first_packet - sink_transfer(sink, sink->oldest + 1)->first_packet;
    uint32_t segment_end = MIN(transfer->granted / qp->mtu + SEGMENT_PACKETS, qp_packets(qp, transfer->length));
    return ahead + segment_end <= EARLY_PACKETS;
}

/* False if the link is full. */
static bool request_lost(struct qp *qp, struct sink *sink, uint64_t now)
{
    bool requested = false;

    for (struct segment *segment = sink->segments; segment < sink->segments + MAX_SEGMENTS; segment++) {
        if (!segment->missing || !segment->lost || segment->transfer != sink->oldest)
            continue;
        if (!request_segment(qp, sink, segment, true))
            return false;
        segment->granted_at = 0;
        requested = true;
    }
    if (requested) {
        sink->lost_at = now;
        sink->owes_reduction = true;
        if (!sink_is_stuck(sink))
            sink->rounds_without_data++;
        grant_time(qp, sink, now);
        /* With nothing else to follow it, only a probe can show that this too was lost. */
        sink->owes_probe |= !may_grant_more(qp, sink) && !sink_is_stuck(sink);
    }
    if (sink->owes_probe && !sink_is_idle(sink) && !grant_probe(qp, sink, sink->oldest))
        return false;
    sink->owes_probe = false;
    return true;
}

static struct segment *free_segment(struct sink *sink)
{
    for (struct segment *segment = sink->segments; segment < sink->segments + MAX_SEGMENTS; segment++)
        if (!segment->missing)
            return segment;
    return NULL;
}

static enum transmit_result grant_segment(struct qp *qp, struct sink *sink, bool may_spend, uint64_t now)
{
    struct segment *segment = may_grant_more(qp, sink) ? free_segment(sink) : NULL;
    if (!segment)
        return TRANSMIT_IDLE;

    struct transfer *transfer = sink_transfer(sink, sink->granting);
    uint32_t left = transfer->length - transfer->granted;
    bool in_budget;
    budget_count_sink(qp, sink, true);
    uint32_t packets = may_spend ? budget_allows(qp, MIN(qp_packets(qp, left), SEGMENT_PACKETS), &in_budget, now) : 0;
    if (!packets)
        return TRANSMIT_WINDOW_FULL;
    uint32_t length = MIN(packets * qp->mtu, left);

    uint16_t tag = (uint16_t)(random_next(&tid_of(qp)->random) % 256 * MAX_SEGMENTS);
    *segment = (struct segment){.missing = all_packets(packets),
                                .granted_at = now,
                                .transfer = sink->granting,
                                .offset = transfer->granted,
                                .length = length,
                                .in_budget = in_budget,
                                .token = tag | (uint16_t)(segment - sink->segments)};
    number_segment(qp, sink, segment);
    if (!request_segment(qp, sink, segment, false)) {
        sink->sequence -= packets;
        segment->missing = 0;
        return TRANSMIT_LINK_FULL;
    }
    transfer->granted += length;
    if (transfer->granted == transfer->length)
        sink->granting++;
    if (sink->probe_at == NEVER)
        grant_time(qp, sink, now);
    sink->owes_probe = sink->lost_at && !may_grant_more(qp, sink) && now < sink->lost_at + LOSS_MEMORY;
    return TRANSMIT_TURN_OVER;
}

static bool is_in_doubt(const struct qp *qp, const struct sink *sink, uint64_t now)
{
    return rtt_doubts(&peer_of(qp)->inbound.rtt, sink->answered_at, now) && !sink->stalled && !sink_is_idle(sink) &&
           !sink_awaits_data(sink);
}

enum transmit_result tid_send_grants(struct qp *qp, bool may_spend, uint64_t now)
{
    struct tid *tid = tid_of(qp);
    enum transmit_result result = TRANSMIT_IDLE;

    for (enum direction direction = 0; tid && direction < DIRECTIONS; direction++) {
        struct sink *sink = &tid->sinks[direction];
        if (is_in_doubt(qp, sink, now))
            stall(qp, sink);
        enum transmit_result step =
            request_lost(qp, sink, now) ? grant_segment(qp, sink, may_spend, now) : TRANSMIT_LINK_FULL;
        /* The obstacle that passes sooner decides when the host calls again. */
        if (result == TRANSMIT_IDLE || (step != TRANSMIT_IDLE && step < result))
            result = step;
    }
    qp->extension.owes_grants = result != TRANSMIT_IDLE;
    tid_assert_invariants(qp);
    return result;
}

/* The source has timed out. Renumbering the segments keeps whatever it has sent so far from being placed. */
void grant_resync(struct qp *qp, struct sink *sink, uint32_t kdeth_psn)
{
    if (!sink_is_idle(sink) && kdeth_psn >> SEQUENCE_BITS == sink->generation) {
        qp->ops->count(qp, COUNTER_TID_RESYNCS, 1);
        grant_step_generation(qp, sink);
        for (struct segment *segment = sink->segments; segment < sink->segments + MAX_SEGMENTS; segment++) {
            if (!segment->missing)
                continue;
            number_segment(qp, sink, segment);
            budget_charge(qp, segment, 0);
            segment->lost = true;
        }
        qp->extension.owes_grants = true;
    }
    if (sink_has_been_used(sink))
        sink_acknowledge(qp, sink, kdeth_psn);
}

/* The READ's request will go again. A probe could get ahead of what comes before it, and look like a gap. */
static bool awaits_resend(const struct qp *qp, struct sink *sink)
{
    return sink->direction == TID_READ && !sink_is_idle(sink) &&
           sink_transfer(sink, sink->oldest)->wqe->first_psn >= qp->requester.next;
}

static void expire(struct qp *qp, struct sink *sink, uint64_t now)
{
    struct rtt *rtt = &peer_of(qp)->inbound.rtt;
    uint64_t since = rtt_silent_since(rtt, sink->heard_at);

    if (now < since + probe_interval(qp, sink)) {
        set_timer(qp, sink, since + probe_interval(qp, sink));
        return;
    }
    if (sink->probes < UINT8_MAX)
        sink->probes++;
    if (!awaits_resend(qp, sink)) {
        sink->owes_probe = qp->extension.owes_grants = true;
        qp->ops->count(qp, COUNTER_TID_PROBES, 1);
    }
    if (now < since + rtt_silence_limit(rtt)) {
        grant_time(qp, sink, now);
        return;
    }
    rtt_doubt(rtt, since, now);
    stall(qp, sink);
}

void tid_expire(struct qp *qp, uint64_t now)
{
    for (enum direction direction = 0; direction < DIRECTIONS; direction++)
        if (now >= tid_of(qp)->sinks[direction].probe_at)
            expire(qp, &tid_of(qp)->sinks[direction], now);
    tid_assert_invariants(qp);
}
