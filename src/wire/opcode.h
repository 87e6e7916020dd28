/* The one table of BTH opcodes, which both the builder and the parser consult. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* An opcode is a service plus one of the codes below. */
enum service { SERVICE_RC = 0x00, SERVICE_UC = 0x20, SERVICE_UD = 0x60, SERVICE_XRC = 0xa0, SERVICE_MASK = 0xe0 };

enum opcode {
    OPCODE_SEND_FIRST = 0x00,
    OPCODE_SEND_MIDDLE,
    OPCODE_SEND_LAST,
    OPCODE_SEND_LAST_IMMEDIATE,
    OPCODE_SEND_ONLY,
    OPCODE_SEND_ONLY_IMMEDIATE,
    OPCODE_WRITE_FIRST,
    OPCODE_WRITE_MIDDLE,
    OPCODE_WRITE_LAST,
    OPCODE_WRITE_LAST_IMMEDIATE,
    OPCODE_WRITE_ONLY,
    OPCODE_WRITE_ONLY_IMMEDIATE,
    OPCODE_READ_REQUEST,
    OPCODE_READ_RESPONSE_FIRST,
    OPCODE_READ_RESPONSE_MIDDLE,
    OPCODE_READ_RESPONSE_LAST,
    OPCODE_READ_RESPONSE_ONLY,
    OPCODE_ACKNOWLEDGE,
    OPCODE_ATOMIC_ACKNOWLEDGE,
    OPCODE_COMPARE_SWAP,
    OPCODE_FETCH_ADD,
    OPCODE_SEND_LAST_INVALIDATE = 0x16,
    OPCODE_SEND_ONLY_INVALIDATE,
    OPCODE_FLUSH = 0x1c,
    OPCODE_ATOMIC_WRITE,

    /* These are whole opcodes, with no service to add. */
    OPCODE_CNP_IB = 0x80,
    OPCODE_CNP_ROCE,
    OPCODE_SHIM_9B = 0xc0, /* not transport packets: see frame.h */
    OPCODE_SHIM_16B,
    OPCODE_CREDIT_REQUEST, /* nor are these two: see credit.h */
    OPCODE_CREDIT,
    OPCODE_TID_WRITE_REQUEST = 0xe0,
    OPCODE_TID_WRITE_RESPONSE,
    OPCODE_TID_WRITE_DATA,
    OPCODE_TID_WRITE_DATA_LAST,
    OPCODE_TID_READ_REQUEST,
    OPCODE_TID_READ_RESPONSE,
    OPCODE_TID_RESYNC,
    OPCODE_TID_ACK,
};

enum operation {
    OPERATION_UNKNOWN,
    OPERATION_SEND,
    OPERATION_WRITE,
    OPERATION_READ,
    OPERATION_COMPARE_SWAP,
    OPERATION_FETCH_ADD,
    OPERATION_FLUSH,
    OPERATION_ATOMIC_WRITE,
    OPERATION_READ_RESPONSE,
    OPERATION_ACKNOWLEDGE,
    OPERATION_ATOMIC_ACKNOWLEDGE,
    OPERATION_CNP,
    OPERATION_TID,
};

/* What follows the BTH, in wire order, and the packet's place in its message. */
enum opcode_trait {
    HAS_KDETH = 1 << 0, /* TID RDMA's nine words, which hold its RETH or AETH */
    HAS_DETH = 1 << 1,
    HAS_XRCETH = 1 << 2,
    HAS_FETH = 1 << 3,
    HAS_RETH = 1 << 4,
    HAS_ATOMIC_ETH = 1 << 5,
    HAS_AETH = 1 << 6,
    HAS_ATOMIC_ACK_ETH = 1 << 7,
    HAS_IMMEDIATE = 1 << 8,
    HAS_IETH = 1 << 9,
    HAS_CNP_RESERVED = 1 << 10,
    HAS_PAYLOAD = 1 << 11,
    STARTS_MESSAGE = 1 << 12,
    ENDS_MESSAGE = 1 << 13,
    IS_RESPONSE = 1 << 14,
};

struct opcode_info {
    const char *name; /* NULL for an unknown opcode */
    uint16_t traits;
    uint8_t operation;   /* enum operation */
    uint8_t header_size; /* the BTH and the extension headers */
};

extern const struct opcode_info opcode_table[256];

static inline bool opcode_has(uint8_t opcode, unsigned traits)
{
    return opcode_table[opcode].traits & traits;
}

static inline bool opcode_is_unreliable(uint8_t opcode)
{
    return (opcode & SERVICE_MASK) == SERVICE_UC || (opcode & SERVICE_MASK) == SERVICE_UD;
}

/* The specification leaves the opcodes from 0xc0 up to manufacturers. */
static inline bool opcode_is_manufacturer_specific(uint8_t opcode)
{
    return opcode >= 0xc0;
}

/* The opcode for a part of a SEND, WRITE or READ response. `whole` is that of any stretch that contains the part. */
uint8_t opcode_of_part(uint8_t whole, bool keeps_start, bool keeps_end);
