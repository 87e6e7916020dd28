#include "cli/trace/decode.h"

#include "base/bytes.h"
#include "base/util.h"
#include "wire/crc32.h"

enum { MIN_FRAME_SIZE = BTH_SIZE + ICRC_SIZE, MAX_9B_SIZE = 0x7ff * 4, LRH_NEXT_BTH = 2, LRH_NEXT_GRH = 3 };

/* Omni-Path's largest MTU, and room for headers. */
enum { MAX_BATCH_STRIDE = 8192 + MAX_FRAME_HEAD };

/* icrc.h takes the IPv4 flags to be don't-fragment. For others, the two CRCs must differ by exactly those bits. */
static bool icrc_is_good(const struct sighting *sighting, const uint8_t *frame, const struct frame_layout *layout)
{
    const struct envelope *envelope = sighting->envelope;
    struct udp_fields udp = envelope->udp;

    udp.ip_id += (uint16_t)sighting->part;
    if (sighting->path.format != LINK_ROCE || envelope->ip_flags == IP_DONT_FRAGMENT)
        return icrc_matches(&sighting->path, &udp, frame, layout);

    enum { FLAGS_OFFSET = 6 };
    uint32_t crc = crc32_update(icrc_begin(&sighting->path, &udp, frame, layout), frame + layout->payload,
                                layout->icrc - layout->payload);
    return crc32_rewind(crc ^ get_le32(frame + layout->icrc),
                        IPV4_HEADER_SIZE - FLAGS_OFFSET + UDP_HEADER_SIZE + layout->icrc) ==
           __builtin_bswap16(envelope->ip_flags ^ IP_DONT_FRAGMENT);
}

static void decode_frame(struct sighting *sighting, struct span frame)
{
    /* The parser reads only headers, so zeros can stand in for those that were cut off. */
    uint8_t head[MAX_FRAME_HEAD];
    struct frame_layout layout = {0};

    sighting->path = sighting->envelope->path;
    sighting->packet = (struct packet){0};
    sighting->size = frame.size;
    sighting->cut = frame.captured < frame.size;
    if (sighting->cut) {
        memset(head, 0, sizeof head);
        frame.bytes = memcpy(head, frame.bytes, MIN(frame.captured, sizeof head));
    }
    enum parse_result result = (sighting->carrier == CARRIER_UDP ? frame_parse : frame_parse_9b)(
        &sighting->packet, &layout, &sighting->path, frame.bytes, frame.size);

    bool has_bth = frame.captured >= layout.bth + BTH_SIZE;
    bool parsed = result == PARSE_OK || result == PARSE_UNKNOWN_OPCODE;
    sighting->malformed = !parsed && (has_bth || !sighting->cut);
    sighting->decoded = parsed && has_bth ? DECODED_BTH : DECODED_NOTHING;
    if (result == PARSE_OK && frame.captured >= layout.payload)
        sighting->decoded = DECODED_HEADERS;
    if (sighting->cut)
        sighting->packet.payload = NULL;

    sighting->icrc = ICRC_UNCHECKED;
    if (parsed && !sighting->cut && !sighting->envelope->has_ip_options)
        sighting->icrc = icrc_is_good(sighting, frame.bytes, &layout) ? ICRC_GOOD : ICRC_BAD;
    sighting->icrc_value = sighting->icrc == ICRC_GOOD ? get_le32(frame.bytes + layout.icrc) : 0;
}

static struct span batch_part(struct span batch, uint32_t stride, uint32_t part)
{
    span_skip(&batch, part * stride);
    span_limit(&batch, stride);
    return batch;
}

/* Whether a frame could start at `offset`: a known opcode, header version 0 and the first frame's partition. */
static bool could_start_frame(struct span batch, uint32_t offset)
{
    const uint8_t *at = batch.bytes + offset;

    return get_be16(at + 2) == get_be16(batch.bytes + 2) && (at[1] & 0xf) == 0 &&
           (opcode_table[at[0]].name || at[0] == OPCODE_SHIM_9B || at[0] == OPCODE_SHIM_16B);
}

/* A good ICRC proves a stride. Any frame may be damaged, so the first few each get a chance. */
static bool proves_stride(const struct sighting *whole, struct span batch, uint32_t stride)
{
    struct sighting probe = *whole;

    for (probe.part = 0; probe.part < 4 && probe.part * stride < batch.captured; probe.part++) {
        decode_frame(&probe, batch_part(batch, stride, probe.part));
        if (probe.icrc == ICRC_GOOD)
            return true;
    }
    return false;
}

/* A packet that is not the last of its message carries exactly one MTU, so its opcode narrows the choice. */
static bool suggests_stride(const struct sighting *whole, uint32_t stride)
{
    uint32_t length = stride - (whole->size - whole->packet.length);

    return whole->decoded == DECODED_HEADERS && !opcode_has(whole->packet.opcode, ENDS_MESSAGE) && length >= 256 &&
           length < stride && powerof2(length);
}

/*
 * A capture taken before GSO or after GRO shows a batch of equal frames, the last maybe shorter, as one datagram.
 * Returns their size, or 0.
 */
static uint32_t find_stride(const struct sighting *whole, struct span batch)
{
    unsigned tries = 16; /* keeps a datagram that is full of false starts cheap */

    for (uint32_t stride = MIN_FRAME_SIZE; stride <= MAX_BATCH_STRIDE && stride <= batch.captured && tries;
         stride += 4) {
        if (stride + MIN_FRAME_SIZE > batch.size)
            break;
        bool next_is_cut = stride + 4 > batch.captured;
        bool starts = next_is_cut || could_start_frame(batch, stride);
        bool suggested = suggests_stride(whole, stride);
        if (!starts && !suggested)
            continue;
        tries--;
        if (proves_stride(whole, batch, stride) || (starts && suggested && !next_is_cut))
            return stride;
    }
    return 0;
}

/* Whether a packet that was cut short claims a length that only a batch could have. */
static bool is_cut_batch(const struct sighting *whole)
{
    const struct packet *packet = &whole->packet;

    if (!whole->cut || whole->decoded != DECODED_HEADERS)
        return false;
    if (packet->length > MAX_MTU || (packet->length && !opcode_has(packet->opcode, HAS_PAYLOAD)))
        return true;
    return !opcode_has(packet->opcode, ENDS_MESSAGE | HAS_KDETH) && !powerof2(packet->length);
}

static uint32_t decode_datagram(struct sighting *sighting, sighting_fn *visit, void *context)
{
    struct span batch = sighting->envelope->content;

    decode_frame(sighting, batch);
    uint32_t stride = sighting->icrc == ICRC_GOOD ? 0 : find_stride(sighting, batch);
    if (!stride) {
        if (is_cut_batch(sighting))
            sighting->cut_off = batch.size / MIN_FRAME_SIZE;
        visit(context, sighting);
        return 1;
    }
    sighting->parts = DIV_ROUND_UP(batch.size, stride);
    for (; sighting->part * stride < batch.captured; sighting->part++) {
        decode_frame(sighting, batch_part(batch, stride, sighting->part));
        if ((sighting->part + 1) * stride + MAX_FRAME_HEAD > batch.captured && batch.captured < batch.size)
            sighting->cut_off = sighting->parts - sighting->part - 1;
        visit(context, sighting);
    }
    return sighting->part;
}

/* RoCEv1 is an InfiniBand packet with a GRH, less its LRH, and has the same ICRC. */
static struct span restore_lrh(uint8_t out[MAX_9B_SIZE], struct span content)
{
    span_limit(&content, MAX_9B_SIZE - LRH_SIZE);
    if (content.captured >= GRH_SIZE)
        span_limit(&content, GRH_SIZE + get_be16(content.bytes + 4));
    memset(out, 0, LRH_SIZE);
    out[1] = LRH_NEXT_GRH;
    put_be16(out + 4, (uint16_t)((LRH_SIZE + content.size) / 4));
    memcpy(out + LRH_SIZE, content.bytes, content.captured);
    return (struct span){out, LRH_SIZE + content.captured, LRH_SIZE + content.size};
}

bool carries_rdma(const struct envelope *envelope, enum carrier carrier, const struct ports *ports)
{
    for (size_t i = 0; carrier == CARRIER_UDP && i < ports->count; i++)
        if (ports->list[i] == envelope->udp.destination_port)
            return true;
    return carrier == CARRIER_ROCE_V1 || carrier == CARRIER_INFINIBAND;
}

uint32_t decode(const struct envelope *envelope, enum carrier carrier, sighting_fn *visit, void *context)
{
    struct sighting sighting = {.envelope = envelope, .carrier = carrier, .parts = 1};
    struct span content = envelope->content;
    uint8_t restored[MAX_9B_SIZE];

    if (carrier == CARRIER_UDP)
        return decode_datagram(&sighting, visit, context);
    if (carrier == CARRIER_ROCE_V1) {
        decode_frame(&sighting, restore_lrh(restored, content));
        sighting.path.format = LINK_ROCE;
        sighting.size -= LRH_SIZE;
    } else {
        if (content.captured < LRH_SIZE || (content.bytes[1] & 3) < LRH_NEXT_BTH)
            return 0;                                                     /* a raw packet, with no transport headers */
        span_limit(&content, (get_be16(content.bytes + 4) & 0x7ffU) * 4); /* drops the VCRC */
        decode_frame(&sighting, content);
    }
    visit(context, &sighting);
    return 1;
}

const char *sighting_link(const struct sighting *sighting)
{
    static const char *const over_udp[] = {
        [LINK_ROCE] = "RoCEv2", [LINK_IB] = "9B over UDP", [LINK_OPA] = "16B over UDP"};

    if (sighting->carrier == CARRIER_UDP)
        return over_udp[sighting->path.format];
    return sighting->carrier == CARRIER_ROCE_V1 ? "RoCEv1" : "InfiniBand";
}
