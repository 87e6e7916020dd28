#include "wire/icrc.h"

#include "base/bytes.h"
#include "wire/crc32.h"

enum { MASKED_LRH_SIZE = 8, IPV4_ID_OFFSET = 4 };

static void mask_grh(uint8_t *grh)
{
    put_be32(grh, get_be32(grh) | 0x0fffffff);
    grh[7] = 0xff;
}

/* Writes what stands for the LRH, and the IP and UDP headers with their variant fields set to ones. */
static size_t mask_roce(uint8_t *out, const struct path *path, const struct udp_fields *udp, uint32_t size)
{
    uint8_t *at = out + MASKED_LRH_SIZE;

    memset(out, 0xff, MASKED_LRH_SIZE);
    if (gid_is_ipv4(&path->destination)) {
        put_be32(at, 0x45ff0000 | (IPV4_HEADER_SIZE + UDP_HEADER_SIZE + size));
        put_be32(at + IPV4_ID_OFFSET, (uint32_t)udp->ip_id << 16 | 0x4000);
        put_be32(at + 8, 0xff00ffff | NEXT_HEADER_UDP << 16);
        memcpy(at + 12, path->source.raw + 12, 4);
        memcpy(at + 16, path->destination.raw + 12, 4);
        at += IPV4_HEADER_SIZE;
    } else {
        grh_build(at, path, (uint16_t)(UDP_HEADER_SIZE + size), NEXT_HEADER_UDP);
        mask_grh(at);
        at += GRH_SIZE;
    }
    put_be32(at, (uint32_t)udp->source_port << 16 | udp->destination_port);
    put_be32(at + 4, (UDP_HEADER_SIZE + size) << 16 | 0xffff);
    return (size_t)(at + UDP_HEADER_SIZE - out);
}

/* Copies the 9B or 16B header and any GRH, with their variant fields set to ones. The shim is not covered. */
static size_t mask_link(uint8_t *out, const struct path *path, const uint8_t *bth)
{
    size_t link_size = path->format == LINK_IB ? LRH_SIZE : HEADER_16B_SIZE;
    size_t size = link_size + (path->global ? GRH_SIZE : 0);

    memcpy(out, bth - size, size);
    if (path->global)
        mask_grh(out + link_size);
    if (path->format == LINK_OPA) {
        out[3] |= 0x80; /* BECN */
        out[7] |= 0x10; /* FECN */
    } else if (path->global) {
        memset(out, 0xff, LRH_SIZE); /* a router replaces all of it */
    } else {
        out[0] |= 0xf0; /* a switch changes only the virtual lane */
    }
    return size;
}

/* The CRC up to `end`, which is at most ICRC_SHORT_PAYLOAD past the headers. */
static uint32_t sum_masked(const struct path *path, const struct udp_fields *udp, const uint8_t *frame,
                           const struct frame_layout *layout, uint32_t end)
{
    uint8_t masked[MAX_FRAME_HEAD + ICRC_SHORT_PAYLOAD];
    size_t size = path->format == LINK_ROCE ? mask_roce(masked, path, udp, layout->size)
                                            : mask_link(masked, path, frame + layout->bth);

    memcpy(masked + size, frame + layout->bth, end - layout->bth);
    masked[size + 4] = 0xff;
    return crc32_update(0, masked, size + end - layout->bth);
}

uint32_t icrc_begin(const struct path *path, const struct udp_fields *udp, const uint8_t *frame,
                    const struct frame_layout *layout)
{
    return sum_masked(path, udp, frame, layout, layout->payload);
}

static uint32_t compute(const struct path *path, const struct udp_fields *udp, const uint8_t *frame,
                        const struct frame_layout *layout)
{
    if (layout->icrc - layout->payload <= ICRC_SHORT_PAYLOAD)
        return sum_masked(path, udp, frame, layout, layout->icrc);
    return crc32_update(icrc_begin(path, udp, frame, layout), frame + layout->payload, layout->icrc - layout->payload);
}

void icrc_seal(const struct path *path, const struct udp_fields *udp, uint8_t *frame, const struct frame_layout *layout)
{
    put_le32(frame + layout->icrc, compute(path, udp, frame, layout));
}

static uint32_t compute_like_rxe(const struct path *path, const struct udp_fields *udp, const uint8_t *frame,
                                 const struct frame_layout *layout)
{
    return crc32_update(icrc_begin(path, udp, frame, layout), frame + layout->bth, layout->icrc - layout->bth);
}

void icrc_seal_like_rxe(const struct path *path, const struct udp_fields *udp, uint8_t *frame,
                        const struct frame_layout *layout)
{
    put_le32(frame + layout->icrc, compute_like_rxe(path, udp, frame, layout));
}

bool icrc_matches(const struct path *path, const struct udp_fields *udp, const uint8_t *frame,
                  const struct frame_layout *layout)
{
    uint32_t received = get_le32(frame + layout->icrc);
    return compute(path, udp, frame, layout) == received ||
           (frame[layout->bth] == OPCODE_FLUSH && compute_like_rxe(path, udp, frame, layout) == received);
}

/* Whether some IP ID explains the difference between two CRCs that went on for `covered` bytes past the UDP header. */
static bool explain_by_ip_id(const struct path *path, struct udp_fields *udp, uint32_t difference, uint32_t covered)
{
    if (difference == 0)
        return true;
    if (path->format != LINK_ROCE || !gid_is_ipv4(&path->destination))
        return false;

    /* The CRC is linear, so rewinding the difference to the ID field gives the bits that differ there. */
    uint32_t bits = crc32_rewind(difference, IPV4_HEADER_SIZE - IPV4_ID_OFFSET + UDP_HEADER_SIZE + covered);
    if (bits >> 16)
        return false;
    udp->ip_id ^= __builtin_bswap16((uint16_t)bits);
    return true;
}

bool icrc_check(const struct path *path, struct udp_fields *udp, const uint8_t *frame,
                const struct frame_layout *layout)
{
    uint32_t received = get_le32(frame + layout->icrc);
    if (explain_by_ip_id(path, udp, compute(path, udp, frame, layout) ^ received, layout->icrc))
        return true;
    return frame[layout->bth] == OPCODE_FLUSH &&
           explain_by_ip_id(path, udp, compute_like_rxe(path, udp, frame, layout) ^ received,
                            layout->payload + layout->icrc);
}

bool icrc_check_and_copy(const struct path *path, struct udp_fields *udp, const uint8_t *frame,
                         const struct frame_layout *layout, uint8_t *to)
{
    uint32_t crc = icrc_begin(path, udp, frame, layout);

    crc = crc32_copy(crc, to, frame + layout->payload, layout->pad - layout->payload);
    crc = crc32_update(crc, frame + layout->pad, layout->icrc - layout->pad);
    return explain_by_ip_id(path, udp, crc ^ get_le32(frame + layout->icrc), layout->icrc);
}
