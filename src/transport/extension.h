/*
 * The hooks through which plain RC calls a protocol extension, such as tid/. An extension may carry WQEs in its own
 * packets (WQE_EXTENDED), and send requests of its own (requester_begin_internal). Any hook may fail the QP.
 */
#pragma once

#include "transport/queue.h"
#include "wire/packet.h"

struct qp;

/* Why a QP stopped transmitting. Unless it is idle, the host must call again when the obstacle may have gone. */
enum transmit_result { TRANSMIT_IDLE, TRANSMIT_TURN_OVER, TRANSMIT_LINK_FULL, TRANSMIT_WINDOW_FULL };

struct extension_ops {
    /* Whether a packet with a manufacturer-specific opcode is a valid one of the extension's. If not, it is dropped. */
    bool (*recognises)(const struct qp *qp, const struct packet *packet);
    /* Sees each packet but a CNP, and returns true if it has consumed it. `marked` is the packet's ECN mark. */
    bool (*receive)(struct qp *qp, const struct packet *packet, bool marked, uint64_t now);

    /* Requester: whether the next WQE may begin. It may set WQE_EXTENDED, or refuse and begin an internal WQE. */
    bool (*admit)(struct qp *qp, struct send_wqe *wqe, uint64_t now);
    /* Requester: sends or resends the request of an extended WQE. False if the link is full. */
    bool (*send_request)(struct qp *qp, const struct send_wqe *wqe);
    /* Requester: the latest time at which the oldest WQE, an extended one, had no reason to expect more of the peer. */
    uint64_t (*silent_since)(struct qp *qp, uint64_t now);

    /* Completer: an internal atomic has its result. */
    void (*take_result)(struct qp *qp, uint64_t original);
    /* Completer: a fatal NAK has come for `psn`. This is the last chance to complete the extended WQEs before it. */
    void (*before_fatal_nak)(struct qp *qp, uint32_t psn, uint64_t now);

    /* Responder: sees each request at the expected PSN, and returns true if it has accepted, deferred or refused it. */
    bool (*take_request)(struct qp *qp, const struct packet *request);

    /* These three are called for `owes_data`, `owes_grants` and `deadline`. */
    enum transmit_result (*send_data)(struct qp *qp);
    enum transmit_result (*send_grants)(struct qp *qp, bool may_spend, uint64_t now);
    void (*expire)(struct qp *qp, uint64_t now);

    /* The QP has failed or is being reset. The extension gives back what it holds, and stays attached. */
    void (*reset)(struct qp *qp);
};

/* A QP's part. The extension writes it. */
struct extension {
    const struct extension_ops *ops; /* NULL for a plain QP */
    void *state;
    uint64_t deadline;
    bool owes_data, owes_grants;
};
