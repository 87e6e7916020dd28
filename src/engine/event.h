/* What the engine tells diagnostics of. It holds the QP's lock or the worker's, so the handler must wait for nothing.
 */
#pragma once

#include "engine/qp.h"

enum engine_event_type {
    ENGINE_QP_FAILED,      /* for the reason in the QP's `why`; `request` and `packet` may be NULL */
    ENGINE_PACKET_DROPPED, /* with `why`, `path` and `packet`; `eqp` is NULL if it was for no QP of ours */
    ENGINE_RNR_NAK,        /* the oldest request has met one */
    ENGINE_PROBE,          /* the oldest request is being sent again for want of an answer */
    ENGINE_FIRST_DATAGRAM, /* a UC or UD QP is about to send its first `packet` along `path` */
    ENGINE_TIMER,          /* the QP's timer has run */
    ENGINE_QP_REMOVED,     /* its transport is about to be reset */
};

struct engine_event {
    enum engine_event_type type;
    struct engine_qp *eqp;
    const struct diagnosis *why;
    const struct send_wqe *request;
    const struct path *path;
    const struct packet *packet;
};
