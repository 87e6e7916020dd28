/* Why a check failed, with the facts that an explanation needs. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Where a comment names two values, they are the diagnosis's `actual` and `expected`. */
enum cause {
    CAUSE_NONE,

    /* Keys and memory; `access` says what was tried. */
    CAUSE_KEY_UNKNOWN,
    CAUSE_KEY_REVOKED,
    CAUSE_KEY_DOMAIN,
    CAUSE_KEY_RIGHTS, /* rights granted, rights needed */
    CAUSE_KEY_RANGE,  /* the key's first address, its length */
    CAUSE_KEY_OTHER_QP,
    CAUSE_KEY_KIND, /* a window as an L_Key; invalidating what is no type 2 window; rebinding a bound one */
    CAUSE_MEMORY_FAULT,

    /* Requests that the responder refuses. */
    CAUSE_OPCODE_UNKNOWN,
    CAUSE_OPCODE_ORDER,
    CAUSE_QP_RIGHTS,      /* rights granted, rights needed */
    CAUSE_READ_RESOURCES, /* requests outstanding, max_dest_rd_atomic */
    CAUSE_NO_RECEIVE,
    CAUSE_PACKET_LENGTH,     /* payload size, path MTU */
    CAUSE_MESSAGE_LENGTH,    /* bytes, bytes announced or allowed */
    CAUSE_RECEIVE_TOO_SMALL, /* bytes so far, the receive's size */
    CAUSE_MISALIGNED,        /* address, alignment */
    CAUSE_XRC_SRQ,           /* SRQ number */

    /* Packets that are dropped in silence. */
    CAUSE_QP_STATE, /* state */
    CAUSE_SERVICE,  /* the packet's, the QP's */
    CAUSE_ADDRESS,
    CAUSE_LINK_FORMAT,  /* the packet's, the QP's */
    CAUSE_PKEY,         /* the packet's, the QP's */
    CAUSE_QKEY,         /* the packet's, the QP's */
    CAUSE_PSN_MISMATCH, /* the packet's, the expected one; only before the first request has been accepted */

    /* What the requester finds. */
    CAUSE_REMOTE_NAK,      /* syndrome */
    CAUSE_NO_ANSWER,       /* nanoseconds waited, retry_cnt */
    CAUSE_PEER_PSN,        /* as CAUSE_NO_ANSWER, but the peer answered about another PSN: its PSN, ours */
    CAUSE_RNR_RETRIES,     /* the peer's RNR timer code, rnr_retry */
    CAUSE_RESPONSE_KIND,   /* opcode */
    CAUSE_RESPONSE_LENGTH, /* payload size, size expected */

    CAUSE_NOT_YET, /* it only holds a TID request off, and is never reported */

    CAUSE_CQ_OVERRUN,
    CAUSE_FORCED,
};

struct diagnosis {
    enum cause cause;
    uint64_t actual, expected;
    uint8_t status; /* of the completion that reports it, if there is one */
    struct {
        uint64_t address, length;
        uint32_t key;
        bool remote; /* an R_Key, not an L_Key */
    } access;
};

static inline enum cause diagnose(struct diagnosis *why, enum cause cause, uint64_t actual, uint64_t expected)
{
    why->actual = actual;
    why->expected = expected;
    return why->cause = cause;
}
