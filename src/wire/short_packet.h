/*
 * The packets that header prediction knows: an RC SEND or WRITE of one packet, and a positive ACK. They have the
 * default P_Key and MigReq, and no congestion or OPFN bit. The bytes are those of packet_build and packet_parse.
 */
#pragma once

#include "base/bytes.h"
#include "base/util.h"
#include "wire/aeth.h"
#include "wire/packet.h"

/* A request, an ACK, or both to one QP. The ACK counts as the earlier. */
struct short_packet {
    uint32_t dest_qp;
    bool has_request, has_ack;

    uint8_t opcode;
    bool solicited;
    uint8_t interest; /* enum ack_interest */
    uint32_t psn, length;
    uint32_t immediate; /* in network order */
    uint32_t rkey;
    uint64_t address;
    const uint8_t *payload;

    uint32_t ack_psn, aeth;
};

enum { SHORT_FIXED_BITS = 1 << 22 | DEFAULT_PKEY, SHORT_SOLICITED = 1 << 23, RETH_SIZE = 16, IMMEDIATE_SIZE = 4 };
#define SHORT_ACK_REQUEST 0x80000000U

/* For the four opcodes of a request. */
static inline bool short_is_write(uint8_t opcode)
{
    return opcode >= OPCODE_WRITE_ONLY;
}

static inline bool short_has_immediate(uint8_t opcode)
{
    return opcode & 1;
}

static inline bool short_takes_receive(uint8_t opcode)
{
    return opcode != OPCODE_WRITE_ONLY;
}

static inline uint32_t short_header_size(uint8_t opcode)
{
    return BTH_SIZE + (short_is_write(opcode) ? RETH_SIZE : 0) + (short_has_immediate(opcode) ? IMMEDIATE_SIZE : 0);
}

static inline uint8_t short_syndrome(const struct short_packet *packet)
{
    return (uint8_t)(packet->aeth >> 24);
}

/* Returns where the payload goes. */
static inline uint8_t *short_build_request(uint8_t *out, const struct short_packet *packet)
{
    put_be32(out, (uint32_t)packet->opcode << 24 | (packet->solicited ? SHORT_SOLICITED : 0) | SHORT_FIXED_BITS);
    put_be32(out + 4, packet->dest_qp);
    put_be32(out + 8, SHORT_ACK_REQUEST | packet->psn);
    out += BTH_SIZE;
    if (short_is_write(packet->opcode)) {
        put_be64(out, packet->address);
        put_be32(out + 8, packet->rkey);
        put_be32(out + 12, packet->length);
        out += RETH_SIZE;
    }
    if (short_has_immediate(packet->opcode)) {
        memcpy(out, &packet->immediate, IMMEDIATE_SIZE);
        out += IMMEDIATE_SIZE;
    }
    return out;
}

static inline void short_build_ack(uint8_t out[ACK_SIZE], const struct short_packet *packet)
{
    put_be32(out, OPCODE_ACKNOWLEDGE << 24 | SHORT_FIXED_BITS);
    put_be32(out + 4, packet->dest_qp);
    put_be32(out + 8, packet->ack_psn);
    put_be32(out + 12, packet->aeth);
}

/* Another process may be changing the bytes, so the compiler must not load a word again after it has been checked. */
static inline uint32_t short_read_once(const uint8_t *at)
{
    uint32_t word = get_be32(at);
    __asm__("" : "+r"(word));
    return word;
}

/* These two are false for any other packet. The first needs at least a BTH, and is told the opcode to expect. */
static ALWAYS_INLINE bool short_parse_request(struct short_packet *packet, uint8_t opcode, const uint8_t *bytes,
                                              uint32_t size)
{
    uint32_t first = short_read_once(bytes), header_size = short_header_size(opcode);

    if ((opcode & ~1) != OPCODE_SEND_ONLY && (opcode & ~1) != OPCODE_WRITE_ONLY)
        return false;
    if ((first & ~SHORT_SOLICITED) != ((uint32_t)opcode << 24 | SHORT_FIXED_BITS))
        return false;
    packet->opcode = opcode;
    packet->solicited = first & SHORT_SOLICITED;
    packet->dest_qp = short_read_once(bytes + 4);
    packet->psn = short_read_once(bytes + 8) ^ SHORT_ACK_REQUEST;
    if (size < header_size)
        return false;
    packet->length = size - header_size;
    packet->payload = bytes + header_size;
    packet->immediate = short_has_immediate(opcode) ? htobe32(short_read_once(packet->payload - IMMEDIATE_SIZE)) : 0;
    if (!short_is_write(opcode))
        return true;
    packet->address = (uint64_t)short_read_once(bytes + BTH_SIZE) << 32 | short_read_once(bytes + BTH_SIZE + 4);
    packet->rkey = short_read_once(bytes + BTH_SIZE + 8);
    return get_be32(bytes + BTH_SIZE + 12) == packet->length;
}

static inline bool short_parse_ack(struct short_packet *packet, const uint8_t bytes[ACK_SIZE])
{
    packet->dest_qp = short_read_once(bytes + 4);
    packet->ack_psn = short_read_once(bytes + 8);
    packet->aeth = short_read_once(bytes + 12);
    return get_be32(bytes) == (OPCODE_ACKNOWLEDGE << 24 | SHORT_FIXED_BITS) &&
           (short_syndrome(packet) & SYNDROME_KIND_MASK) == SYNDROME_ACK;
}
