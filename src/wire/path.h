/* Addresses, and everything outside the transport headers that says where a packet goes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { ROCE_PORT = 4791, GRH_SIZE = 40 };

/* An IP address as a GID: IPv6, or ::ffff:a.b.c.d. */
struct gid {
    uint8_t raw[16];
};

/* What stands between the UDP header and the BTH: nothing, a 9B header or a 16B header. */
enum link_format { LINK_ROCE, LINK_IB, LINK_OPA };

enum { LID_MAX_UNICAST = 0xbfff, LID_MULTICAST = 0xc000 };
enum { ECN_MASK = 3, ECN_CAPABLE = 2, ECN_CONGESTED = 3 };

/* One direction of travel: `source` is the sender's address both when sending and when receiving. */
struct path {
    struct gid source, destination;
    uint32_t flow_label;
    uint16_t source_lid, destination_lid; /* 0 on RoCE */
    uint8_t format;                       /* enum link_format */
    uint8_t traffic_class, hop_limit, service_level;
    bool global;        /* the packet has a GRH; on RoCE the IP header always is one */
    bool own_interface; /* it leaves by its source's interface, even if the kernel prefers another */
    uint8_t zero[2];    /* in place of padding, because paths are sent to the broker */
};

static inline bool gid_equal(const struct gid *a, const struct gid *b)
{
    uint64_t first[2], second[2]; /* a compiler may leave memcmp as a call */

    memcpy(first, a, sizeof first);
    memcpy(second, b, sizeof second);
    return first[0] == second[0] && first[1] == second[1];
}

static inline bool gid_is_ipv4(const struct gid *gid)
{
    static const uint8_t prefix[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->raw, prefix, sizeof prefix) == 0;
}

static inline struct gid gid_from_ipv4(const void *address)
{
    struct gid gid = {{[10] = 0xff, [11] = 0xff}};
    memcpy(gid.raw + 12, address, 4);
    return gid;
}

static inline bool gid_is_multicast(const struct gid *gid)
{
    return gid_is_ipv4(gid) ? gid->raw[12] >> 4 == 0xe : gid->raw[0] == 0xff;
}

static inline bool gid_is_loopback(const struct gid *gid)
{
    static const struct gid ipv6 = {{[15] = 1}};
    return gid_is_ipv4(gid) ? gid->raw[12] == 127 : gid_equal(gid, &ipv6);
}

static inline bool gid_is_link_local(const struct gid *gid)
{
    return gid->raw[0] == 0xfe && (gid->raw[1] & 0xc0) == 0x80;
}

/* The IPv4 group that stands for a multicast GID on an IPv4 address. */
struct gid gid_ipv4_group(const struct gid *gid);

/* Writes the GRH of `length` bytes from the BTH to the ICRC; on RoCE over IPv6 this is the IPv6 header. */
void grh_build(uint8_t out[GRH_SIZE], const struct path *path, uint16_t length, uint8_t next_header);

/* Writes the IPv4 or IPv6 header of a UDP datagram with `length` payload bytes, and returns its size. */
unsigned ip_header_build(uint8_t out[GRH_SIZE], const struct path *path, uint16_t length, uint16_t id);

enum { NEXT_HEADER_UDP = 17, NEXT_HEADER_BTH = 0x1b, IPV4_HEADER_SIZE = 20, UDP_HEADER_SIZE = 8 };
