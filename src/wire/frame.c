#include "wire/frame.h"

#include "base/bytes.h"

enum { LRH_NEXT_BTH = 2, LRH_NEXT_GRH = 3, L2_TYPE_16B = 2, L4_BTH = 0x09, L4_GRH = 0x0a, TAIL_FLIT = 0x40 };

struct frame_layout frame_measure(const struct path *path, const struct packet *packet)
{
    struct frame_layout layout = {0};

    if (path->format != LINK_ROCE)
        layout.bth = SHIM_SIZE + (path->format == LINK_IB ? LRH_SIZE : HEADER_16B_SIZE) + (path->global ? GRH_SIZE : 0);
    layout.payload = layout.bth + opcode_table[packet->opcode].header_size;
    layout.pad = layout.payload + packet->length;
    if (path->format == LINK_OPA) {
        layout.icrc = layout.pad + (-(layout.pad - SHIM_SIZE + ICRC_SIZE + 1) & 7);
        layout.size = layout.icrc + ICRC_SIZE + 1;
    } else {
        layout.icrc = layout.pad + (-packet->length & 3);
        layout.size = layout.icrc + ICRC_SIZE;
    }
    return layout;
}

static void build_lrh(uint8_t *lrh, uint32_t size, const struct path *path)
{
    lrh[0] = 0;
    lrh[1] = (uint8_t)(path->service_level << 4 | (path->global ? LRH_NEXT_GRH : LRH_NEXT_BTH));
    put_be16(lrh + 2, path->destination_lid);
    put_be16(lrh + 4, (uint16_t)(size / 4));
    put_be16(lrh + 6, path->source_lid);
}

static void build_16b(uint8_t *header, uint32_t size, const struct path *path, const struct packet *packet)
{
    put_le32(header, path->source_lid | size / 8 << 20 | (uint32_t)packet->becn << 31);
    put_le32(header + 4, path->destination_lid | (path->service_level & 0xfU) << 20 | (uint32_t)packet->fecn << 28 |
                             L2_TYPE_16B << 29 | 1U << 31);
    put_le32(header + 8, (path->global ? L4_GRH : L4_BTH) | (uint32_t)packet->pkey << 16);
    put_le32(header + 12, 0);
}

void frame_build(uint8_t *frame, const struct frame_layout *layout, const struct path *path,
                 const struct packet *packet)
{
    uint8_t *bth = frame + layout->bth;
    uint32_t pad = layout->icrc - layout->pad;

    packet_build(bth, packet);
    for (uint32_t i = 0; i < pad; i++)
        frame[layout->pad + i] = 0;
    if (path->format == LINK_OPA) {
        /* The third pad bit takes MigReq's place, and MigReq takes FECN's. */
        bth[1] = (uint8_t)(packet->solicited << 7 | (packet->opcode == OPCODE_CNP_IB));
        bth[4] = (uint8_t)(packet->migrated << 7 | packet->opfn);
        frame[layout->size - 1] = (uint8_t)(TAIL_FLIT | pad);
        build_16b(frame + SHIM_SIZE, layout->size - SHIM_SIZE, path, packet);
    } else if (path->format == LINK_IB) {
        build_lrh(frame + SHIM_SIZE, layout->size - SHIM_SIZE, path);
    }
    bth[1] |= (uint8_t)(pad << 4);
    if (path->format == LINK_ROCE)
        return;

    put_be32(frame, (uint32_t)(path->format == LINK_IB ? OPCODE_SHIM_9B : OPCODE_SHIM_16B) << 24 | DEFAULT_PKEY);
    put_be32(frame + 4, packet->dest_qp & QPN_MASK);
    put_be32(frame + 8, 0);
    if (path->global)
        grh_build(bth - GRH_SIZE, path, (uint16_t)(layout->size - layout->bth), NEXT_HEADER_BTH);
}

/* Decodes from the BTH on. The layout's `bth`, `icrc` and `size` are set; `pad_mask` covers the BTH's pad count. */
static enum parse_result parse_transport(struct packet *packet, struct frame_layout *layout, const uint8_t *frame,
                                         unsigned pad_mask)
{
    if (layout->icrc < layout->bth + BTH_SIZE)
        return PARSE_SHORT;
    layout->pad = layout->icrc - (frame[layout->bth + 1] >> 4 & pad_mask);
    enum parse_result result = packet_parse(packet, frame + layout->bth, layout->pad - layout->bth);
    layout->payload = result == PARSE_OK ? layout->pad - packet->length : layout->bth + BTH_SIZE;
    return result;
}

/* Reads the GRH that ends at the layout's BTH, if the link header announced one. */
static bool parse_grh(struct path *path, const struct frame_layout *layout, const uint8_t *frame)
{
    if (!path->global)
        return true;
    if (layout->bth > layout->size)
        return false;
    const uint8_t *grh = frame + layout->bth - GRH_SIZE;
    path->flow_label = get_be32(grh) & 0xfffff;
    path->traffic_class = (uint8_t)(get_be32(grh) >> 20);
    path->hop_limit = grh[7];
    memcpy(&path->source, grh + 8, sizeof path->source);
    memcpy(&path->destination, grh + 24, sizeof path->destination);
    return grh[0] >> 4 == 6 && grh[6] == NEXT_HEADER_BTH;
}

/* `start` is the LRH's offset in the frame. */
static enum parse_result parse_9b(struct packet *packet, struct frame_layout *layout, struct path *path,
                                  const uint8_t *frame, uint32_t start)
{
    if (layout->size < start + LRH_SIZE + ICRC_SIZE)
        return PARSE_SHORT;
    const uint8_t *lrh = frame + start;
    path->format = LINK_IB;
    path->service_level = lrh[1] >> 4;
    path->global = (lrh[1] & 3) == LRH_NEXT_GRH;
    path->destination_lid = get_be16(lrh + 2);
    path->source_lid = get_be16(lrh + 6);
    layout->bth = start + LRH_SIZE + (path->global ? GRH_SIZE : 0);
    layout->icrc = layout->size - ICRC_SIZE;
    if ((lrh[1] & 3) < LRH_NEXT_BTH || (get_be16(lrh + 4) & 0x7ffU) * 4 != layout->size - start ||
        !parse_grh(path, layout, frame))
        return PARSE_MALFORMED;
    return parse_transport(packet, layout, frame, 3);
}

static enum parse_result parse_16b(struct packet *packet, struct frame_layout *layout, struct path *path,
                                   const uint8_t *frame)
{
    if (layout->size < SHIM_SIZE + HEADER_16B_SIZE + ICRC_SIZE + 1)
        return PARSE_SHORT;
    const uint8_t *header = frame + SHIM_SIZE;
    uint32_t words[3] = {get_le32(header), get_le32(header + 4), get_le32(header + 8)};
    uint8_t l4 = (uint8_t)words[2];
    path->format = LINK_OPA;
    path->service_level = words[1] >> 20 & 0xf;
    path->global = l4 == L4_GRH;
    path->source_lid = (uint16_t)words[0];
    path->destination_lid = (uint16_t)words[1];
    layout->bth = SHIM_SIZE + HEADER_16B_SIZE + (path->global ? GRH_SIZE : 0);
    layout->icrc = layout->size - ICRC_SIZE - 1;
    if ((l4 != L4_BTH && l4 != L4_GRH) || (words[1] >> 29 & 3) != L2_TYPE_16B ||
        (words[0] >> 20 & 0x7ff) * 8 != layout->size - SHIM_SIZE || !parse_grh(path, layout, frame))
        return PARSE_MALFORMED;

    enum parse_result result = parse_transport(packet, layout, frame, 7);
    if (result == PARSE_OK || result == PARSE_UNKNOWN_OPCODE) {
        packet->migrated = packet->fecn;
        packet->fecn = words[1] >> 28 & 1;
        packet->becn = words[0] >> 31;
        packet->pkey = words[2] >> 16;
    }
    return result;
}

enum parse_result frame_parse(struct packet *packet, struct frame_layout *layout, struct path *path,
                              const uint8_t *frame, size_t size)
{
    if (size < BTH_SIZE + ICRC_SIZE)
        return PARSE_SHORT;
    *layout = (struct frame_layout){.icrc = (uint32_t)size - ICRC_SIZE, .size = (uint32_t)size};
    if (frame[0] != OPCODE_SHIM_9B && frame[0] != OPCODE_SHIM_16B) {
        path->format = LINK_ROCE;
        path->global = true;
        path->source_lid = path->destination_lid = path->service_level = 0;
        return parse_transport(packet, layout, frame, 3);
    }

    /* The IP header, not a GRH inside it, says who sent the frame. */
    struct gid source = path->source, destination = path->destination;
    enum parse_result result = frame[0] == OPCODE_SHIM_9B ? parse_9b(packet, layout, path, frame, SHIM_SIZE)
                                                          : parse_16b(packet, layout, path, frame);
    path->source = source;
    path->destination = destination;
    return result;
}

enum parse_result frame_parse_9b(struct packet *packet, struct frame_layout *layout, struct path *path,
                                 const uint8_t *lrh, size_t size)
{
    *layout = (struct frame_layout){.size = (uint32_t)size};
    return parse_9b(packet, layout, path, lrh, 0);
}

uint32_t frame_largest_mtu(enum link_format format, uint32_t interface_mtu)
{
    /* Room for IPv6, UDP and the longest headers that come with a full payload. */
    uint32_t overhead = GRH_SIZE + UDP_HEADER_SIZE + MAX_HEADER_SIZE + ICRC_SIZE;
    if (format != LINK_ROCE)
        overhead += SHIM_SIZE + HEADER_16B_SIZE + GRH_SIZE + 8;
    for (uint32_t mtu = MAX_MTU; mtu >= 256; mtu /= 2)
        if (mtu + overhead <= interface_mtu)
            return mtu;
    return 0;
}
