/* What a sink grants, and when: new segments out of the process's budget, lost packets, and probes. */
#include "transport/tid/internal.h"

enum { SEGMENTS_PER_BUDGET = 4, TIMEOUTS_BEFORE_FATAL = 56 };

#define LOSS_MEMORY MILLISECONDS(20)
#define MAX_PROBE_INTERVAL MILLISECONDS(15)
/* A source that has stopped must not keep the budget from the others. */
#define CHARGE_LIFETIME MILLISECONDS(100)
#define MIN_TIMEOUT MILLISECONDS(64)

static uint32_t *generation_of(const struct qp *qp, const struct sink *sink)
{
    return &context_of(qp)->generations[sink->flow - 1];
}

void grant_step_generation(struct qp *qp, struct sink *sink)
{
    uint32_t *generation = generation_of(qp, sink);

    *generation = next_generation(*generation);
    sink->sequence = 0;
    if (*generation == 0)
        qp->ops->count(qp, COUNTER_TID_GENERATION_WRAPS, 1);
}

/* Each segment knows its own range, so a new generation need not wait for the old one's segments. */
static void number_segment(struct qp *qp, struct sink *sink, struct segment *segment)
{
    uint32_t packets = qp_packets(qp, segment->length);

    if (sink->sequence + packets > SEQUENCE_RESYNC)
        grant_step_generation(qp, sink);
    segment->flow_psn = *generation_of(qp, sink) << SEQUENCE_BITS | sink->sequence;
    sink->sequence += packets;
}

static bool is_waiting_for_data(const struct sink *sink)
{
    for (unsigned i = 0; i < MAX_SEGMENTS; i++)
        if (sink->segments[i].missing)
            return true;
    return false;
}

void grant_time(struct qp *qp, struct sink *sink, uint64_t now)
{
    const struct sink *sinks = tid_of(qp)->sinks;
    uint64_t delay = congestion_probe_delay(&context_of(qp)->budget);

    if (sink->probe_at == NEVER)
        sink->heard_at = now;
    delay = MIN(delay << MIN(sink->probes, 16), MAX(delay, MAX_PROBE_INTERVAL));
    sink->probe_at = is_waiting_for_data(sink) ? now + delay : NEVER;
    qp->extension.deadline = MIN(sinks[TID_WRITE].probe_at, sinks[TID_READ].probe_at);
}

static bool send_grant(struct qp *qp, struct sink *sink, struct tid_grant grant, uint32_t transfer)
{
    grant.psn = sink_transfer(sink, transfer)->psn;
    grant.serial = sink->serial + 1;
    grant.flow_qp = (uint32_t)qpn_slot(qp->number) << 16 | (sink->flow - 1U) << SEQUENCE_BITS;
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
    sink_charge(qp, segment, segment->missing);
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
    const struct congestion *budget = &context_of(qp)->budget;
    struct segment *segment = may_grant_more(qp, sink) ? free_segment(sink) : NULL;
    if (!segment)
        return TRANSMIT_IDLE;

    struct transfer *transfer = sink_transfer(sink, sink->granting);
    uint32_t share = MAX(congestion_share(budget, SEGMENTS_PER_BUDGET) / qp_charge_unit(qp), 1);
    uint32_t length = MIN(MIN(share, SEGMENT_PACKETS) * qp->mtu, transfer->length - transfer->granted);
    if (!may_spend || congestion_room(budget) < qp_packets(qp, length) * qp_charge_unit(qp))
        return TRANSMIT_WINDOW_FULL;

    uint16_t tag = (uint16_t)(random_next(&tid_of(qp)->random) % 256 * MAX_SEGMENTS);
    *segment = (struct segment){.missing = all_packets(qp_packets(qp, length)),
                                .granted_at = sink->served == sink->serial ? now : 0,
                                .transfer = sink->granting,
                                .offset = transfer->granted,
                                .length = length,
                                .token = tag | (uint16_t)(segment - sink->segments)};
    number_segment(qp, sink, segment);
    if (!request_segment(qp, sink, segment, false)) {
        sink->sequence -= qp_packets(qp, length);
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

enum transmit_result tid_send_grants(struct qp *qp, bool may_spend, uint64_t now)
{
    struct tid *tid = tid_of(qp);
    enum transmit_result result = TRANSMIT_IDLE;

    for (enum direction direction = 0; tid && direction < DIRECTIONS; direction++) {
        struct sink *sink = &tid->sinks[direction];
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
    if (!sink_is_idle(sink) && kdeth_psn >> SEQUENCE_BITS == *generation_of(qp, sink)) {
        qp->ops->count(qp, COUNTER_TID_RESYNCS, 1);
        grant_step_generation(qp, sink);
        for (struct segment *segment = sink->segments; segment < sink->segments + MAX_SEGMENTS; segment++) {
            if (!segment->missing)
                continue;
            number_segment(qp, sink, segment);
            sink_charge(qp, segment, 0);
            segment->lost = true;
        }
        qp->extension.owes_grants = true;
    }
    sink_acknowledge(qp, sink, kdeth_psn);
}

/* A READ's sink is the requester, whose own timeout ends a wait that is too long. */
static bool is_abandoned(struct qp *qp, struct sink *sink, uint64_t now)
{
    uint8_t code = opfn_of(qp)->peer_timeout;
    if (sink->direction != TID_WRITE || !code)
        return false;
    /* The wait starts again while either process is not running: a timer this late means ours. */
    if (now > sink->probe_at + MIN_TIMEOUT || (sink->stalled && qp->ops->explain_silence(qp) != SILENCE_UNEXPLAINED))
        sink->paused_at = now;
    return now - MAX(sink->heard_at, sink->paused_at) > MAX(4096ULL << code, MIN_TIMEOUT) * TIMEOUTS_BEFORE_FATAL;
}

void tid_expire(struct qp *qp, uint64_t now)
{
    for (enum direction direction = 0; tid_of(qp) && direction < DIRECTIONS; direction++) {
        struct sink *sink = &tid_of(qp)->sinks[direction];
        if (now < sink->probe_at)
            continue;
        if (is_abandoned(qp, sink, now)) {
            qp_fail(qp, CAUSE_ABANDONED_WRITE);
            return;
        }
        sink->stalled = now >= sink->heard_at + CHARGE_LIFETIME;
        for (unsigned i = 0; sink->stalled && i < MAX_SEGMENTS; i++)
            sink_charge(qp, &sink->segments[i], 0);
        if (sink->probes < UINT8_MAX)
            sink->probes++;
        sink->owes_probe = qp->extension.owes_grants = true;
        qp->ops->count(qp, COUNTER_TID_PROBES, 1);
        grant_time(qp, sink, now);
    }
    tid_assert_invariants(qp);
}
