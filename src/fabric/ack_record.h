/*
 * The ACKs that a process owes over UDP, in a file that the broker also has. If the process dies, the broker sends
 * them, so that a message which the program has seen does not fail at its sender.
 */
#pragma once

#include <stdatomic.h>

#include "wire/packet.h"
#include "wire/path.h"

/* The file is an array of these. A change needs a new request in broker_message.h. */
struct ack_record {
    /* 0, or what ack_record_word gives. It is stored after the rest, which the broker reads only once we are dead. */
    _Alignas(128) _Atomic uint64_t owed;
    struct path path;
    uint32_t msn;
    uint8_t headers[MAX_HEADER_SIZE]; /* the whole ACK, if it is not a plain one */
    struct ack_record *next_free;
};

enum { MAX_ACK_RECORDS = 1 << 16, ACK_WORD_QP_SHIFT = 24, ACK_WORD_OPCODE_SHIFT = 48 };

static inline uint64_t ack_record_word(uint8_t opcode, uint32_t dest_qp, uint32_t psn)
{
    return (uint64_t)opcode << ACK_WORD_OPCODE_SHIFT | (uint64_t)dest_qp << ACK_WORD_QP_SHIFT | psn;
}

static inline uint32_t ack_word_qp(uint64_t word)
{
    return word >> ACK_WORD_QP_SHIFT & QPN_MASK;
}

/* Makes the file if there is none, and returns it or -1. Needs the control lock. A forked child starts without one. */
int ack_records_file(void);

/* These need the worker's lock. The first gives NULL if there is no file or no memory. */
struct ack_record *ack_record_new(void);
void ack_record_free(struct ack_record *record);

/* A response that acknowledges `psn` has left for `dest_qp`. Any thread may call it, even for a record that is free. */
void ack_record_sent(struct ack_record *record, uint32_t dest_qp, uint32_t psn);
