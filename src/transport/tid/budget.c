/*
 * How much a sink may grant. Each peer has a window for its path, and all share one socket. Nearby peers that lose
 * nothing give the socket's budget back within microseconds, so they take turns at all of it. Any other could keep
 * the rest waiting, so it has an equal share of as much again, and neither waits nor is waited for.
 */
#include "transport/tid/internal.h"

#define NEARBY_ROUND_TRIP MILLISECONDS(2)

static uint32_t room_in(uint32_t limit, int64_t used)
{
    return used < limit ? (uint32_t)(limit - used) : 0;
}

uint32_t budget_allows(const struct qp *qp, uint32_t wanted, bool *in_budget, uint64_t now)
{
    const struct tid_context *context = context_of(qp);
    const struct congestion *inbound = &peer_of(qp)->inbound;
    uint32_t unit = qp_charge_unit(qp), room;
    uint32_t sources = MAX(context->sources, 1U);
    /* Peers that take turns have one segment each under way, which must be large enough for their windows to grow. */
    uint32_t parts = DIV_ROUND_UP(SEGMENTS_PER_WINDOW, sources);
    uint32_t size = MAX(congestion_share(inbound, parts), congestion_window(inbound) / (MAX_SEGMENTS / 2));

    *in_budget = inbound->rtt.shortest <= NEARBY_ROUND_TRIP && !rtt_lost_lately(&inbound->rtt, now);
    if (*in_budget) {
        size = MIN(size, context->budget / (sources > 1 ? SEGMENTS_PER_WINDOW : 2));
        room = room_in(context->budget, context->granted);
    } else {
        uint32_t share = MAX(context->budget / sources, unit);
        size = MIN(size, share / 2);
        room = room_in(share, inbound->in_flight);
    }
    uint32_t packets = MIN(wanted, MAX(size / unit, 1U));
    return MIN(room, congestion_room(inbound)) / unit >= packets ? packets : 0;
}

void budget_charge(struct qp *qp, struct segment *segment, uint64_t packets)
{
    uint32_t charge = (uint32_t)__builtin_popcountll(packets) * qp_charge_unit(qp);
    int64_t change = (int64_t)charge - segment->charge;

    congestion_charge(&peer_of(qp)->inbound, change);
    if (segment->in_budget && change)
        atomic_fetch_add_explicit(&context_of(qp)->granted, change, memory_order_relaxed);
    segment->charge = charge;
}

void budget_release(struct qp *qp, struct sink *sink)
{
    for (unsigned i = 0; i < MAX_SEGMENTS; i++)
        budget_charge(qp, &sink->segments[i], 0);
    budget_count_sink(qp, sink, false);
}

void budget_count_sink(struct qp *qp, struct sink *sink, bool is_active)
{
    if (sink->is_counted == is_active)
        return;
    sink->is_counted = is_active;
    if (is_active && peer_of(qp)->sinks++ == 0)
        context_of(qp)->sources++;
    else if (!is_active && --peer_of(qp)->sinks == 0)
        context_of(qp)->sources--;
}
