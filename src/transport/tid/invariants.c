/* What holds of a QP's transfers between calls, whatever its peer sends. */
#include "transport/tid/internal.h"

#ifndef NDEBUG

/* Returns what the sink has charged to the budget. */
static int64_t check_sink(const struct qp *qp, const struct sink *sink)
{
    int64_t charge = 0;

    assert(sink->granting - sink->oldest <= sink->next - sink->oldest);
    assert(sink->next - sink->oldest <= MAX_TRANSFERS);
    assert(sink->flow <= TID_FLOWS && sink->sequence <= SEQUENCE_RESYNC);
    if (sink->flow)
        assert(!(context_of(qp)->free_flows & 1U << (sink->flow - 1)));
    else
        assert(sink_is_idle(sink) && !sink->early);

    for (const struct segment *segment = sink->segments; segment < sink->segments + MAX_SEGMENTS; segment++) {
        charge += segment->charge;
        if (!segment->missing) {
            assert(segment->charge == 0);
            continue;
        }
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
    assert(!tid->is_writer || context_of(qp)->writers > 0);
    assert(!tid->sinks[TID_WRITE].flow || tid->sinks[TID_WRITE].flow != tid->sinks[TID_READ].flow);
    for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
        charge += check_sink(qp, &tid->sinks[direction]);
        assert(tid->sources[direction].next - tid->sources[direction].oldest <= MAX_JOBS);
    }
    /* Other threads change the sum, but only by their own QPs' charges. */
    assert(charge <= context_of(qp)->budget.in_flight);
}

#endif
