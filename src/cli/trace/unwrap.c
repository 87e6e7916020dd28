#include "cli/trace/unwrap.h"

#include <netinet/in.h>
#include <netpacket/packet.h>

#include "base/bytes.h"
#include "base/util.h"
#include "wire/crc32.h"

enum {
    LINK_TYPE_NULL = 0,
    LINK_TYPE_ETHERNET = 1,
    LINK_TYPE_OLD_RAW = 12,
    LINK_TYPE_RAW = 101,
    LINK_TYPE_LOOP = 108,
    LINK_TYPE_COOKED = 113,
    LINK_TYPE_IPV4 = 228,
    LINK_TYPE_IPV6 = 229,
    LINK_TYPE_INFINIBAND = 247,
    LINK_TYPE_COOKED_2 = 276,
};

/* Each step below takes off one header and returns the Ethernet type of what follows, or one of these. */
enum { NEXT_NOTHING = 0x10000, NEXT_UNKNOWN_LINK, NEXT_IP, NEXT_GRE, NEXT_UDP, NEXT_DATAGRAM, NEXT_LRH };

enum { TYPE_ETHERNET = 0x6558, TYPE_ERSPAN = 0x88be, TYPE_ERSPAN_3 = 0x22eb, TYPE_ROCE_V1 = 0x8915, VXLAN_PORT = 4789 };

bool span_skip(struct span *span, uint32_t count)
{
    if (span->captured < count)
        return false;
    span->bytes += count;
    span->captured -= count;
    span->size -= count;
    return true;
}

void span_limit(struct span *span, uint32_t size)
{
    span->size = MIN(span->size, size);
    span->captured = MIN(span->captured, size);
}

/* Returns the next `size` bytes and steps over them, or NULL. */
static const uint8_t *take(struct envelope *envelope, uint32_t size)
{
    const uint8_t *header = envelope->content.bytes;
    return span_skip(&envelope->content, size) ? header : NULL;
}

static uint32_t take_cooked(struct envelope *envelope, bool second_version)
{
    const uint8_t *header = take(envelope, second_version ? 20 : 16);
    if (!header)
        return NEXT_NOTHING;
    envelope->direction = header[second_version ? 10 : 1] == PACKET_OUTGOING ? DIRECTION_OUT : DIRECTION_IN;
    memcpy(envelope->source_mac, header + (second_version ? 12 : 6), ETHER_ADDR_LEN);
    if (second_version)
        envelope->vantage |= (uint64_t)get_be32(header + 4) << 32;
    return get_be16(header + (second_version ? 0 : 14));
}

static uint32_t take_erf(struct envelope *envelope)
{
    enum { MORE_HEADERS = 0x80, ETHERNET = 2, COLOR = 11, DSM_COLOR = 16, COLOR_HASH = 20, INFINIBAND = 21 };
    const uint8_t *header = take(envelope, ERF_HEADER_SIZE);
    if (!header)
        return NEXT_NOTHING;
    if (get_le64(header))
        envelope->time = erf_time(header);
    envelope->vantage |= (uint64_t)(header[9] & 3) << 32;

    for (const uint8_t *last = header + 8; *last & MORE_HEADERS;)
        if (!(last = take(envelope, 8)))
            return NEXT_NOTHING;
    unsigned type = header[8] & ~MORE_HEADERS;
    bool is_ethernet = type == ETHERNET || type == COLOR || type == DSM_COLOR || type == COLOR_HASH;
    if (is_ethernet ? !take(envelope, 2) : type != INFINIBAND)
        return NEXT_NOTHING;
    envelope->content.size = MAX(envelope->content.captured, get_be16(header + 14));
    return is_ethernet ? TYPE_ETHERNET : NEXT_LRH;
}

static uint32_t take_link(struct envelope *envelope, uint32_t link_type)
{
    switch (link_type) {
    case LINK_TYPE_ETHERNET:
        return TYPE_ETHERNET;
    case LINK_TYPE_NULL:
    case LINK_TYPE_LOOP:
        return take(envelope, 4) ? NEXT_IP : NEXT_NOTHING;
    case LINK_TYPE_OLD_RAW:
    case LINK_TYPE_RAW:
    case LINK_TYPE_IPV4:
    case LINK_TYPE_IPV6:
        return NEXT_IP;
    case LINK_TYPE_COOKED:
    case LINK_TYPE_COOKED_2:
        return take_cooked(envelope, link_type == LINK_TYPE_COOKED_2);
    case LINK_TYPE_ERF:
        return take_erf(envelope);
    case LINK_TYPE_INFINIBAND:
        return NEXT_LRH;
    default:
        return NEXT_UNKNOWN_LINK;
    }
}

static uint32_t after_ip(uint8_t protocol)
{
    if (protocol == IPPROTO_GRE)
        return NEXT_GRE;
    return protocol == IPPROTO_UDP ? NEXT_UDP : NEXT_NOTHING;
}

static uint32_t take_ipv4(struct envelope *envelope)
{
    enum { FRAGMENT_OFFSET_MASK = 0x1fff };
    uint32_t size = (envelope->content.bytes[0] & 0xfU) * 4;
    const uint8_t *header = size < IPV4_HEADER_SIZE ? NULL : take(envelope, size);
    if (!header || get_be16(header + 6) & FRAGMENT_OFFSET_MASK)
        return NEXT_NOTHING;

    envelope->path = (struct path){.source = gid_from_ipv4(header + 12),
                                   .destination = gid_from_ipv4(header + 16),
                                   .traffic_class = header[1],
                                   .hop_limit = header[8]};
    envelope->udp.ip_id = get_be16(header + 4);
    envelope->ip_flags = get_be16(header + 6);
    envelope->has_ip_options = size > IPV4_HEADER_SIZE;
    /* Segmentation offload may leave the length 0. */
    if (get_be16(header + 2) >= size)
        span_limit(&envelope->content, get_be16(header + 2) - size);
    return after_ip(header[9]);
}

static uint32_t take_ipv6(struct envelope *envelope)
{
    const uint8_t *header = take(envelope, GRH_SIZE);
    if (!header)
        return NEXT_NOTHING;

    envelope->path = (struct path){.flow_label = get_be32(header) & 0xfffff,
                                   .traffic_class = (uint8_t)(get_be32(header) >> 20),
                                   .hop_limit = header[7]};
    memcpy(&envelope->path.source, header + 8, sizeof(struct gid));
    memcpy(&envelope->path.destination, header + 24, sizeof(struct gid));
    envelope->ip_flags = IP_DONT_FRAGMENT;
    envelope->has_ip_options = false;

    uint8_t next = header[6];
    while (next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_DSTOPTS) {
        const uint8_t *extension = take(envelope, 8);
        if (!extension || !take(envelope, extension[1] * 8U))
            return NEXT_NOTHING;
        next = extension[0];
        envelope->has_ip_options = true;
    }
    return after_ip(next);
}

static uint32_t take_ip(struct envelope *envelope)
{
    unsigned version = envelope->content.captured ? envelope->content.bytes[0] >> 4 : 0;
    if (version == 4)
        return take_ipv4(envelope);
    return version == 6 ? take_ipv6(envelope) : NEXT_NOTHING;
}

/* A switch may mirror one packet as it enters and again as it leaves, and so may the next switch. */
static void add_mirror(struct envelope *envelope, uint64_t place)
{
    uint64_t state = envelope->vantage ^ crc32_update(0, &envelope->path.source, sizeof(struct gid));

    state = random_next(&state) ^ place;
    envelope->vantage = random_next(&state);
}

static uint32_t take_erspan_2(struct envelope *envelope)
{
    enum { SESSION_MASK = 0x3ff, INDEX_MASK = 0xfffff };
    const uint8_t *header = take(envelope, 8);
    if (!header)
        return NEXT_NOTHING;

    add_mirror(envelope, (uint64_t)(get_be16(header + 2) & SESSION_MASK) << 32 | (get_be32(header + 4) & INDEX_MASK));
    return TYPE_ETHERNET;
}

/* The last two bytes of its header hold the frame's type, the mirroring engine, the direction and a flag for more. */
static uint32_t take_erspan_3(struct envelope *envelope)
{
    enum { SESSION_MASK = 0x3ff, ENGINE_MASK = 0x3f0, EGRESS = 8, HAS_PLATFORM_HEADER = 1, ETHERNET = 0, IP = 2 };
    const uint8_t *header = take(envelope, 12);
    if (!header)
        return NEXT_NOTHING;
    unsigned flags = get_be16(header + 10), frame_type = flags >> 10 & 0x1f;
    if (flags & HAS_PLATFORM_HEADER && !take(envelope, 8))
        return NEXT_NOTHING;

    add_mirror(envelope, (uint64_t)(get_be16(header + 2) & SESSION_MASK) << 32 | (flags & (ENGINE_MASK | EGRESS)));
    envelope->direction = flags & EGRESS ? DIRECTION_OUT : DIRECTION_IN;
    if (frame_type == IP)
        return NEXT_IP;
    return frame_type == ETHERNET ? TYPE_ETHERNET : NEXT_NOTHING;
}

/* Switches mirror traffic to a remote collector in GRE. */
static uint32_t take_gre(struct envelope *envelope)
{
    enum { CHECKSUM = 0x80, KEY = 0x20, SEQUENCE = 0x10 };
    const uint8_t *header = take(envelope, 4);
    if (!header || !take(envelope, 4 * (uint32_t)__builtin_popcount(header[0] & (CHECKSUM | KEY | SEQUENCE))))
        return NEXT_NOTHING;
    if (get_be16(header + 2) == TYPE_ERSPAN_3)
        return take_erspan_3(envelope);
    if (get_be16(header + 2) != TYPE_ERSPAN)
        return get_be16(header + 2);
    /* ERSPAN type II has a sequence number and a header of its own; type I has neither. */
    return header[0] & SEQUENCE ? take_erspan_2(envelope) : TYPE_ETHERNET;
}

static uint32_t take_udp(struct envelope *envelope)
{
    const uint8_t *header = take(envelope, UDP_HEADER_SIZE);
    if (!header)
        return NEXT_NOTHING;

    envelope->udp.source_port = get_be16(header);
    envelope->udp.destination_port = get_be16(header + 2);
    /* Believing the length makes the first fragment of a datagram look like one that was cut short. */
    if (get_be16(header + 4) >= UDP_HEADER_SIZE) {
        envelope->content.size = get_be16(header + 4) - UDP_HEADER_SIZE;
        span_limit(&envelope->content, envelope->content.size);
    }
    const struct span *rest = &envelope->content;
    if (envelope->udp.destination_port == VXLAN_PORT && rest->captured >= 8 && get_be32(rest->bytes) == 0x08000000)
        return take(envelope, 8) ? TYPE_ETHERNET : NEXT_NOTHING;
    return NEXT_DATAGRAM;
}

static uint32_t take_header(struct envelope *envelope, uint32_t type)
{
    const uint8_t *header;

    switch (type) {
    case TYPE_ETHERNET:
        if (!(header = take(envelope, ETHER_HDR_LEN)))
            return NEXT_NOTHING;
        memcpy(envelope->source_mac, header + ETHER_ADDR_LEN, ETHER_ADDR_LEN);
        return get_be16(header + 12);
    case ETH_P_8021Q:
    case ETH_P_8021AD:
    case ETH_P_QINQ1:
        if (!(header = take(envelope, 4)))
            return NEXT_NOTHING;
        envelope->vlan = get_be16(header) & 0xfff;
        return get_be16(header + 2);
    case ETH_P_IP:
    case ETH_P_IPV6:
    case NEXT_IP:
        return take_ip(envelope);
    case NEXT_GRE:
        return take_gre(envelope);
    case NEXT_UDP:
        return take_udp(envelope);
    default:
        return NEXT_NOTHING;
    }
}

enum carrier unwrap(struct envelope *envelope, const struct record *record)
{
    *envelope = (struct envelope){.content = {record->bytes, record->captured, record->size},
                                  .time = record->time,
                                  .vantage = record->interface << 2,
                                  .direction = record->direction,
                                  .vlan = -1};
    uint32_t type = take_link(envelope, record->link_type);
    envelope->vantage |= envelope->direction;
    envelope->time -= (uint64_t)record->clock_offset;

    for (; type != NEXT_NOTHING; type = take_header(envelope, type)) {
        if (type == NEXT_DATAGRAM)
            return CARRIER_UDP;
        if (type == TYPE_ROCE_V1)
            return CARRIER_ROCE_V1;
        if (type == NEXT_LRH)
            return CARRIER_INFINIBAND;
        if (type == ETH_P_PAUSE)
            return CARRIER_MAC_CONTROL;
        if (type == NEXT_UNKNOWN_LINK)
            return CARRIER_UNKNOWN_LINK;
    }
    return CARRIER_OTHER;
}
