/* Transport headers, from the BTH to the payload, in decoded form. */
#pragma once

#include <stddef.h>

#include "wire/opcode.h"

enum {
    BTH_SIZE = 12,
    ACK_SIZE = BTH_SIZE + 4,
    MAX_HEADER_SIZE = 48,
    MAX_MTU = 4096,
    PSN_MASK = 0xffffff,
    KDETH_PSN_MASK = 0x7fffffff,
    QPN_MASK = 0xffffff,
    QPN_GSI = 1,
    QPN_MULTICAST = 0xffffff,
    DEFAULT_PKEY = 0xffff,
};

#define MAX_MESSAGE_SIZE 0x80000000U

/* The FETH: a selectivity bit, and placement bits that equal the verbs API's. */
enum { FLUSH_GLOBAL = 1, FLUSH_PERSISTENT = 2, FLUSH_WHOLE_REGION = 1 << 4 };

/* TID RDMA's nine words. Words 2 to 5 also hold the packet's RETH or AETH. */
struct kdeth {
    uint8_t version;
    bool suppress_header; /* clear on the last packet of a segment */
    bool interrupt;
    uint16_t token;  /* TID control and TID index, 12 bits */
    uint32_t offset; /* bytes into the token's range; a multiple of 64 */
    uint16_t job_key;
    uint32_t resync_psn; /* word 5 of a TID ACK */
    uint32_t flow_psn;   /* word 6: a grant's first KDETH PSN, or the serial that data echoes */
    uint32_t verbs_psn;  /* word 7 of a READ RESP, word 6 of a TID ACK */
    uint32_t flow_qp;    /* word 7 of a grant or TID ACK */
    uint32_t verbs_qp;   /* word 8: the real destination */
};

/* What a requester expects of its ACK. Only shared memory carries this, to spare a sleeping requester a wake-up. */
enum ack_interest {
    ACK_UNWATCHED = 0, /* nothing waits for it */
    ACK_COMPLETES = 1, /* it brings a completion */
    ACK_AWAITED = 2,   /* more may be waiting to be sent */
};

/*
 * One packet, or a run: consecutive MTU-sized packets of one message under one header. A run's opcode describes
 * the whole stretch (FIRST if it starts the message without ending it, and so on), `psn` is that of its first
 * packet, and `solicited` and `ack_request` belong to its last. Only the fields that the opcode has are meaningful.
 */
struct packet {
    uint8_t opcode;
    bool solicited, migrated, ack_request, fecn, becn;
    bool opfn;     /* the sender can negotiate features */
    bool rxe_icrc; /* a FLUSH to be sent with icrc_seal_like_rxe */
    uint8_t syndrome;
    bool signaled, resent; /* of a request: it has a completion; it was sent before. Neither is on the wire */
    uint16_t pkey;
    uint16_t mtu; /* the size of a run's packets, a power of two; 0 for a lone packet */
    uint32_t dest_qp, psn, msn;
    uint64_t address; /* RETH and AtomicETH */
    uint32_t rkey, dma_length;
    uint32_t immediate; /* in network order, as in the verbs API */
    uint32_t invalidate_rkey, flush, srq_number, qkey, source_qp;
    uint64_t swap_add, compare, original;
    struct kdeth kdeth;
    uint32_t length; /* of the payload, without the pad */
    const uint8_t *payload;
};

/* How far PSN `a` is ahead of `b`: negative for the 2^23 values behind it. */
static inline int32_t psn_distance(uint32_t a, uint32_t b)
{
    return (int32_t)((a - b) << 8) >> 8;
}

/* The slot of the process that owns a QP. */
static inline uint8_t qpn_slot(uint32_t qpn)
{
    return (uint8_t)(qpn >> 16);
}

/* The part of its worker that a QP belongs to (engine/shard.h). The first has over half the numbers. */
enum { SHARDS = 8, QPS_PER_SHARD = 1 << 12 };

static inline unsigned qpn_shard(uint32_t qpn)
{
    return qpn & SHARDS * QPS_PER_SHARD ? qpn / QPS_PER_SHARD % SHARDS : 0;
}

/* The QP that a packet is for; a TID packet's BTH names only a context. */
static inline uint32_t packet_qpn(const struct packet *packet)
{
    return opcode_has(packet->opcode, HAS_KDETH) ? packet->kdeth.verbs_qp : packet->dest_qp;
}

/* How many packets a run stands for. */
static inline uint32_t packet_count(const struct packet *run)
{
    return run->mtu && run->length > run->mtu ? ((run->length - 1) >> __builtin_ctz(run->mtu)) + 1 : 1;
}

/* Narrows a run to `count` of its packets, from packet `first`. A NULL payload stays NULL. */
void packet_narrow(struct packet *run, uint32_t first, uint32_t count);

/* Writes the headers, with a pad count of 0, and returns their size. */
size_t packet_build(uint8_t *out, const struct packet *packet);

enum parse_result { PARSE_OK, PARSE_SHORT, PARSE_UNKNOWN_OPCODE, PARSE_MALFORMED };

/*
 * Decodes `size` bytes of headers and payload, with the pad and trailer already taken off. It reads each byte once,
 * so another process may be changing them. With PARSE_UNKNOWN_OPCODE the BTH's fields are still filled in.
 */
enum parse_result packet_parse(struct packet *packet, const uint8_t *bytes, size_t size);
