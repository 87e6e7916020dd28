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
    /* The bytes that have been granted and have not come. Sized to the socket that they will all arrive at. */
    struct congestion budget;
    _Atomic uint32_t free_flows;     /* a bit each */
    _Atomic bool flow_wanted;        /* a request has been turned away since a flow was last taken */
    _Atomic uint32_t writers;        /* QPs with TID WRITEs under way; more than TID_FLOWS would only be turned away */
    uint32_t generations[TID_FLOWS]; /* each belongs to its flow's holder */
    uint32_t min_length;
    uint64_t seed;
};

void tid_context_init(struct tid_context *context, uint32_t budget, uint64_t seed);

/* Lets an RC QP that has no extension offer OPFN and TID RDMA. With a NULL context, or without memory, it stays plain.
 */
void tid_attach(struct qp *qp, struct tid_context *context);
/* For a QP that has been reset or has failed, and before it is freed. It need not have been attached. */
void tid_detach(struct qp *qp);
