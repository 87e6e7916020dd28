/*
 * TID RDMA and its negotiation, as the host sees them. docs/protocol.md specifies the packets.
 *
 * A large READ or WRITE becomes one request with one PSN. Its data then travels outside the PSN sequence: the end that
 * receives it, the sink, grants it segment by segment and grants again just the packets that are missing.
 */
#pragma once

#include "transport/congestion.h"

struct qp;

enum { TID_FLOWS = 32, TID_MIN_LENGTH = 256 << 10, TID_MAX_WRITES = 8 };

/* What all the QPs of a process share. */
struct tid_context {
    /* The bytes that nearby peers have been granted and that have not come. They will all arrive at one socket. */
    _Atomic int64_t granted;
    uint32_t budget;
    _Atomic uint32_t sources; /* peers that are sending to us */

    _Atomic uint32_t generation; /* where the next sink starts */
    uint32_t min_length, max_flows;
    uint64_t seed;
};

/* What the QPs to one peer share. */
struct tid_peer {
    struct congestion inbound; /* the window for what we grant it */
    _Atomic uint32_t flows;    /* QPs with TID requests outstanding */
    _Atomic uint32_t sinks;    /* that are taking its data */
    uint32_t grant_interval;   /* the longest that our WRITEs have lately waited for its next grant */
};

void tid_context_init(struct tid_context *context, uint32_t budget, uint64_t seed);
void tid_peer_init(struct tid_peer *peer, const struct path_traits *traits);

/* Lets an RC QP that has no extension offer OPFN and TID RDMA. With a NULL context, or without memory, it stays plain.
 */
void tid_attach(struct qp *qp, struct tid_context *context, struct tid_peer *peer);
/* After a change of path. The QP need not have been attached. */
void tid_set_peer(struct qp *qp, struct tid_peer *peer);
/* For a QP that has been reset or has failed, and before it is freed. It need not have been attached. */
void tid_detach(struct qp *qp);
