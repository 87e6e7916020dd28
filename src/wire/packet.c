#include "wire/packet.h"

#include "base/bytes.h"

enum { KDETH_COARSE_OFFSET = 1 << 15, KDETH_OFFSET_UNIT = 64 };

void packet_narrow(struct packet *run, uint32_t first, uint32_t count)
{
    bool keeps_end = first + count == packet_count(run);
    if (first == 0 && keeps_end)
        return;

    uint32_t skipped = first * run->mtu;
    run->opcode = opcode_of_part(run->opcode, first == 0, keeps_end);
    run->length = keeps_end ? run->length - skipped : count * run->mtu;
    run->solicited &= keeps_end;
    run->ack_request &= keeps_end;
    if (run->payload)
        run->payload += skipped;
    if (opcode_has(run->opcode, HAS_KDETH)) {
        run->psn = (run->psn + first) & KDETH_PSN_MASK;
        run->kdeth.offset += skipped;
        run->kdeth.suppress_header |= !keeps_end;
    } else {
        run->psn = (run->psn + first) & PSN_MASK;
    }
}

static void build_reth(uint8_t *at, const struct packet *packet)
{
    put_be64(at, packet->address);
    put_be32(at + 8, packet->rkey);
    put_be32(at + 12, packet->dma_length);
}

static void parse_reth(struct packet *packet, const uint8_t *at)
{
    packet->address = get_be64(at);
    packet->rkey = get_be32(at + 8);
    packet->dma_length = get_be32(at + 12);
}

static void build_aeth(uint8_t *at, const struct packet *packet)
{
    put_be32(at, (uint32_t)packet->syndrome << 24 | (packet->msn & PSN_MASK));
}

static void parse_aeth(struct packet *packet, const uint8_t *at)
{
    uint32_t word = get_be32(at);
    packet->syndrome = word >> 24;
    packet->msn = word & PSN_MASK;
}

static void build_kdeth(uint8_t *at, const struct packet *packet)
{
    const struct kdeth *kdeth = &packet->kdeth;
    bool is_ack = packet->opcode == OPCODE_TID_ACK;

    put_le32(at, (uint32_t)kdeth->version << 30 | (uint32_t)kdeth->suppress_header << 29 |
                     (uint32_t)kdeth->interrupt << 28 | (kdeth->token & 0xfffU) << 16 | KDETH_COARSE_OFFSET |
                     (kdeth->offset / KDETH_OFFSET_UNIT & 0x7fff));
    put_le32(at + 4, kdeth->job_key);
    memset(at + 8, 0, 16);
    if (opcode_has(packet->opcode, HAS_RETH))
        build_reth(at + 8, packet);
    if (opcode_has(packet->opcode, HAS_AETH))
        build_aeth(at + 8, packet);
    if (is_ack)
        put_be32(at + 20, kdeth->resync_psn);
    put_be32(at + 24, is_ack ? kdeth->verbs_psn : kdeth->flow_psn);
    put_be32(at + 28, packet->opcode == OPCODE_TID_READ_RESPONSE ? kdeth->verbs_psn : kdeth->flow_qp);
    put_be32(at + 32, kdeth->verbs_qp);
}

static void parse_kdeth(struct packet *packet, const uint8_t *at)
{
    uint32_t word = get_le32(at);
    struct kdeth *kdeth = &packet->kdeth;
    bool is_ack = packet->opcode == OPCODE_TID_ACK;

    *kdeth = (struct kdeth){
        .version = word >> 30,
        .suppress_header = word >> 29 & 1,
        .interrupt = word >> 28 & 1,
        .token = word >> 16 & 0xfff,
        .offset = (word & 0x7fff) * (word & KDETH_COARSE_OFFSET ? KDETH_OFFSET_UNIT : 4),
        .job_key = (uint16_t)get_le32(at + 4),
        .resync_psn = is_ack ? get_be32(at + 20) : 0,
        .verbs_qp = get_be32(at + 32) & QPN_MASK,
    };
    if (opcode_has(packet->opcode, HAS_RETH))
        parse_reth(packet, at + 8);
    if (opcode_has(packet->opcode, HAS_AETH))
        parse_aeth(packet, at + 8);
    *(is_ack ? &kdeth->verbs_psn : &kdeth->flow_psn) = get_be32(at + 24);
    *(packet->opcode == OPCODE_TID_READ_RESPONSE ? &kdeth->verbs_psn : &kdeth->flow_qp) = get_be32(at + 28);
}

static void build_extensions(uint8_t *at, const struct packet *packet, unsigned traits)
{
    if (traits & HAS_DETH) {
        put_be32(at, packet->qkey);
        put_be32(at + 4, packet->source_qp & QPN_MASK);
        at += 8;
    }
    if (traits & (HAS_XRCETH | HAS_FETH)) {
        put_be32(at, traits & HAS_FETH ? packet->flush : packet->srq_number & QPN_MASK);
        at += 4;
    }
    if (traits & HAS_RETH) {
        build_reth(at, packet);
        at += 16;
    }
    if (traits & HAS_ATOMIC_ETH) {
        put_be64(at, packet->address);
        put_be32(at + 8, packet->rkey);
        put_be64(at + 12, packet->swap_add);
        put_be64(at + 20, packet->compare);
    }
    if (traits & HAS_AETH)
        build_aeth(at, packet);
    if (traits & HAS_ATOMIC_ACK_ETH)
        put_be64(at + 4, packet->original);
    if (traits & (HAS_IMMEDIATE | HAS_IETH))
        put_be32(at, traits & HAS_IETH ? packet->invalidate_rkey : be32toh(packet->immediate));
    if (traits & HAS_CNP_RESERVED)
        memset(at, 0, 16);
}

static void parse_extensions(struct packet *packet, const uint8_t *at, unsigned traits)
{
    if (traits & HAS_DETH) {
        packet->qkey = get_be32(at);
        packet->source_qp = get_be32(at + 4) & QPN_MASK;
        at += 8;
    }
    if (traits & HAS_XRCETH) {
        packet->srq_number = get_be32(at) & QPN_MASK;
        at += 4;
    }
    if (traits & HAS_FETH) {
        packet->flush = get_be32(at);
        at += 4;
    }
    if (traits & HAS_RETH) {
        parse_reth(packet, at);
        at += 16;
    }
    if (traits & HAS_ATOMIC_ETH) {
        packet->address = get_be64(at);
        packet->rkey = get_be32(at + 8);
        packet->swap_add = get_be64(at + 12);
        packet->compare = get_be64(at + 20);
    }
    if (traits & HAS_AETH)
        parse_aeth(packet, at);
    if (traits & HAS_ATOMIC_ACK_ETH)
        packet->original = get_be64(at + 4);
    if (traits & HAS_IMMEDIATE)
        packet->immediate = htobe32(get_be32(at));
    if (traits & HAS_IETH)
        packet->invalidate_rkey = get_be32(at);
}

size_t packet_build(uint8_t *out, const struct packet *packet)
{
    const struct opcode_info *info = &opcode_table[packet->opcode];
    bool is_tid = info->traits & HAS_KDETH;

    put_be32(out, (uint32_t)packet->opcode << 24 | (uint32_t)packet->solicited << 23 |
                      (uint32_t)packet->migrated << 22 | packet->pkey);
    put_be32(out + 4, (uint32_t)packet->fecn << 31 | (uint32_t)packet->becn << 30 | (uint32_t)packet->opfn << 24 |
                          (packet->dest_qp & QPN_MASK));
    put_be32(out + 8, (uint32_t)packet->ack_request << 31 | (packet->psn & (is_tid ? KDETH_PSN_MASK : PSN_MASK)));
    if (is_tid)
        build_kdeth(out + BTH_SIZE, packet);
    else
        build_extensions(out + BTH_SIZE, packet, info->traits);
    return info->name ? info->header_size : BTH_SIZE;
}

enum parse_result packet_parse(struct packet *packet, const uint8_t *bytes, size_t size)
{
    if (size < BTH_SIZE)
        return PARSE_SHORT;
    uint32_t words[3] = {get_be32(bytes), get_be32(bytes + 4), get_be32(bytes + 8)};
    /* Stops the compiler from loading the opcode again after it has been checked. */
    __asm__("" : "+r"(words[0]));
    const struct opcode_info *info = &opcode_table[words[0] >> 24];
    bool is_tid = info->traits & HAS_KDETH;

    packet->opcode = words[0] >> 24;
    packet->solicited = words[0] >> 23 & 1;
    packet->migrated = words[0] >> 22 & 1;
    packet->pkey = (uint16_t)words[0];
    packet->fecn = words[1] >> 31;
    packet->becn = words[1] >> 30 & 1;
    packet->opfn = words[1] >> 24 & 1;
    packet->dest_qp = words[1] & QPN_MASK;
    packet->ack_request = words[2] >> 31;
    packet->psn = words[2] & (is_tid ? KDETH_PSN_MASK : PSN_MASK);
    packet->mtu = 0;
    packet->srq_number = 0;
    packet->length = 0;
    packet->payload = NULL;

    /* Omni-Path's CNP is the one packet with a header version of 1. */
    if ((words[0] >> 16 & 0xf) > (packet->opcode == OPCODE_CNP_IB))
        return PARSE_MALFORMED;
    if (!info->name)
        return PARSE_UNKNOWN_OPCODE;
    if (size < info->header_size)
        return PARSE_SHORT;
    if (is_tid)
        parse_kdeth(packet, bytes + BTH_SIZE);
    else
        parse_extensions(packet, bytes + BTH_SIZE, info->traits);
    packet->payload = bytes + info->header_size;
    packet->length = (uint32_t)(size - info->header_size);
    return PARSE_OK;
}
