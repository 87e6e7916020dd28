#include "link/udp/nat.h"

#include "base/bytes.h"
#include "base/table.h"
#include "link/link.h"
#include "os/log.h"
#include "wire/crc32.h"

/* Random damage gives the same 16 bits three times with a chance of one in 2^32. */
enum { EQUAL_ERRORS_NEEDED = 3 };

/* From the IPv4 Identification to the end of the UDP header. */
enum { HEADER_BYTES_FROM_ID = 16 + UDP_HEADER_SIZE };

static uint32_t icrc_difference(const struct datagram *datagram, const struct frame_layout *layout)
{
    const uint8_t *frame = datagram->frame;
    uint32_t headers = icrc_begin(&datagram->path, &datagram->udp, frame, layout);

    return crc32_update(headers, frame + layout->payload, layout->icrc - layout->payload) ^
           get_le32(frame + layout->icrc);
}

/*
 * The CRC is linear. If only the IP and UDP headers were changed, the difference rewound to a place in them depends on
 * that change alone. The low half at the Identification is left out, because that field is not known.
 */
static uint16_t header_error_of(uint32_t difference, const struct frame_layout *layout)
{
    return (uint16_t)(crc32_rewind(difference, HEADER_BYTES_FROM_ID + layout->icrc) >> 16);
}

/* Whether one changed byte of the frame explains the difference. Such damage can hit one place again and again. */
static bool is_one_damaged_byte(uint32_t difference, const struct frame_layout *layout)
{
    for (uint32_t rewound = 0; rewound <= layout->icrc; rewound += sizeof difference) {
        for (unsigned shift = 0; shift < 32; shift += 8)
            if ((difference & ~(0xffU << shift)) == 0)
                return true;
        difference = crc32_rewind(difference, sizeof difference);
    }
    return false;
}

static struct nat_flow *flow_of(struct nat_detector *nat, const struct datagram *datagram, uint16_t header_error)
{
    const struct gid *source = &datagram->path.source;
    uint16_t port = datagram->udp.source_port;
    struct nat_flow *flow = &nat->flows[table_key_add(port, get_be64(source->raw + 8)) % NAT_MAX_FLOWS];

    if (!gid_equal(&flow->source, source) || flow->port != port || flow->header_error != header_error)
        *flow = (struct nat_flow){*source, port, header_error, 0};
    return flow;
}

void nat_examine(struct links *links, const struct datagram *datagram, const struct frame_layout *layout,
                 uint32_t dest_qp)
{
    const struct gid *source = &datagram->path.source;

    if (!log_enabled(LOG_WARN))
        return;
    uint32_t difference = icrc_difference(datagram, layout);
    struct nat_flow *flow = flow_of(&links->nat, datagram, header_error_of(difference, layout));
    if (flow->count < EQUAL_ERRORS_NEEDED) {
        if (flow->count && is_one_damaged_byte(difference, layout))
            return;
        if (++flow->count < EQUAL_ERRORS_NEEDED)
            return;
    }
    known_cause_affects(links, source, dest_qp);
    known_cause_report(links, source,
                       "packets from %s are dropped for a bad ICRC, each as if its IP or UDP header had been rewritten "
                       "on the way. RoCE cannot cross NAT: route or bridge between the hosts without it, and check "
                       "with `uroce doctor PEER`",
                       gid_text(source).text);
}
