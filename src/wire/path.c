#include "wire/path.h"

#include "base/bytes.h"
#include "base/util.h"

void grh_build(uint8_t out[GRH_SIZE], const struct path *path, uint16_t length, uint8_t next_header)
{
    put_be32(out, 6U << 28 | (uint32_t)path->traffic_class << 20 | (path->flow_label & 0xfffff));
    put_be16(out + 4, length);
    out[6] = next_header;
    out[7] = path->hop_limit;
    memcpy(out + 8, &path->source, sizeof path->source);
    memcpy(out + 24, &path->destination, sizeof path->destination);
}

unsigned ip_header_build(uint8_t out[GRH_SIZE], const struct path *path, uint16_t length, uint16_t id)
{
    if (!gid_is_ipv4(&path->destination)) {
        grh_build(out, path, length + UDP_HEADER_SIZE, NEXT_HEADER_UDP);
        return GRH_SIZE;
    }
    out[0] = 0x45;
    out[1] = path->traffic_class;
    put_be16(out + 2, IPV4_HEADER_SIZE + UDP_HEADER_SIZE + length);
    put_be32(out + 4, (uint32_t)id << 16 | 0x4000); /* don't fragment */
    put_be32(out + 8, (uint32_t)path->hop_limit << 24 | NEXT_HEADER_UDP << 16);
    memcpy(out + 12, path->source.raw + 12, 4);
    memcpy(out + 16, path->destination.raw + 12, 4);

    uint32_t sum = 0;
    for (unsigned at = 0; at < IPV4_HEADER_SIZE; at += 2)
        sum += get_be16(out + at);
    sum = (sum & 0xffff) + (sum >> 16);
    put_be16(out + 10, (uint16_t) ~(sum + (sum >> 16)));
    return IPV4_HEADER_SIZE;
}

/* InfiniBand's GIDs begin with 0xff. One that ends in an IPv4 group means it; others fold into 239.0.0.0/8. */
struct gid gid_ipv4_group(const struct gid *gid)
{
    struct gid group = gid_from_ipv4(gid->raw + 12);
    if (!gid_is_multicast(&group)) {
        uint64_t state = get_be64(gid->raw);
        state = random_next(&state) ^ get_be64(gid->raw + 8);
        put_be32(group.raw + 12, 239U << 24 | (uint32_t)(random_next(&state) >> 40));
    }
    return group;
}
