/* What holds of a QP's transfers between calls, whatever its peer sends. */
#include "transport/tid/internal.h"

#ifndef NDEBUG

/* Returns what the sink has charged to its peer's window. */
static int64_t check_sink(const struct qp *qp, const struct sink *sink)
{
    int64_t charge = 0;

    assert(sink->granting - sink->oldest <= sink->next - sink->oldest);
    assert(sink->next - sink->oldest <= MAX_TRANSFERS);
    assert(sink->sequence <= SEQUENCE_RESYNC);
    assert(!sink_is_idle(sink) || (!sink->early && !sink->is_counted));
    assert(!sink_awaits_data(sink) || sink->stalled || sink->probe_at != NEVER);
    assert(!sink->is_counted || peer_of(qp)->sinks > 0);

    for (const struct segment *segment = sink->segments; segment < sink->segments + MAX_SEGMENTS; segment++) {
        charge += segment->charge;
        assert((segment->missing && !sink->stalled) || segment->charge == 0);
        if (!segment->missing)
            continue;
        const struct transfer *transfer = &sink->transfers[segment->transfer % MAX_TRANSFERS];
        uint32_t packets = qp_packets(qp, segment->length);
        assert(segment->transfer - sink->oldest < sink->next - sink->oldest);
        assert(segment->offset + segment->length <= transfer->granted && transfer->granted <= transfer->length);
        assert(!(segment->missing & ~all_packets(packets)) && segment->charge <= packets * qp_charge_unit(qp));
    }
    return charge;
}

void tid_assert_invariants(const struct qp *qp)
{
    const struct tid *tid = tid_of(qp);
    int64_t charge = 0;

    if (!tid)
        return;
    assert(opfn_of(qp)->state == OPFN_AGREED && qp->state != IBV_QPS_ERR);
    assert(!tid->has_flow || peer_of(qp)->flows > 0);
    for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
        charge += check_sink(qp, &tid->sinks[direction]);
        assert(tid->sources[direction].next - tid->sources[direction].oldest <= MAX_JOBS);
    }
    /* Other threads change the sum, but only by their own QPs' charges. */
    assert(charge <= peer_of(qp)->inbound.in_flight);
}

#endif
