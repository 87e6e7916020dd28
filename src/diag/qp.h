/* What diagnostics keep for one QP. The QP's owner puts it beside the engine's part, and the QP's lock covers it. */
#pragma once

#include "engine/worker.h"

/* A reset clears it. */
struct explain_state {
    bool failure_explained;
    bool disconnected;         /* by the connection manager, or by a reset after use */
    char *failure;             /* the reason, kept for a peer that asks */
    uint64_t explained_causes; /* a bit for each cause that has been explained without a failure */

    /* A cause that has been explained, and that accounts for a lack of answers until the QP accepts another packet. */
    char *silence_cause;
    uint64_t silence_accepted;

    bool first_message_checked;
    struct first_message *first_message;

    /* The packet that RNR NAKs are holding up. */
    uint64_t rnr_psn, rnr_since;

    struct pending_drop *pending_drop;
    struct peer_query *peer_query; /* the worker's lock covers what it points to */
};

struct diag_qp {
    struct engine_qp *engine;
    struct checks *checks; /* NULL without --check */
    struct explain_state explain;
};

static inline uint64_t accepted_packets(const struct diag_qp *dqp)
{
    return dqp->engine->counters[COUNTER_RECEIVED_PACKETS] - dqp->engine->counters[COUNTER_DROPPED_PACKETS];
}

/* Whether the peer of a connected QP is a process of this fabric. */
static inline bool peer_is_local(const struct diag_qp *dqp)
{
    const struct path *path = &dqp->engine->qp.path;
    return link_is_local(&dqp->engine->route) || gid_equal(&path->source, &path->destination);
}
