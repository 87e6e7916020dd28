/* Takes the link, IP and UDP headers off a record, to find what may be RDMA traffic. */
#pragma once

#include <net/ethernet.h>

#include "cli/trace/capture.h"
#include "wire/icrc.h"

enum { IP_DONT_FRAGMENT = 0x4000 };

/* Bytes of which only the first `captured` are present. */
struct span {
    const uint8_t *bytes;
    uint32_t captured, size;
};

enum carrier {
    CARRIER_OTHER,
    CARRIER_UNKNOWN_LINK,
    CARRIER_UDP,         /* the payload of a datagram, to any port */
    CARRIER_ROCE_V1,     /* from the GRH on */
    CARRIER_INFINIBAND,  /* from the LRH on */
    CARRIER_MAC_CONTROL, /* from the opcode on */
};

struct envelope {
    struct span content;
    uint64_t time;
    uint64_t vantage; /* tells apart the places where one packet may have been captured */
    enum direction direction;
    uint8_t source_mac[ETHER_ADDR_LEN]; /* the innermost, or zeros */
    int vlan;                           /* the innermost, or -1 */
    struct path path;
    struct udp_fields udp;
    uint16_t ip_flags;
    bool has_ip_options; /* or IPv6 extension headers */
};

enum carrier unwrap(struct envelope *envelope, const struct record *record);

/* Drops `count` bytes from the front, if that many were captured. */
bool span_skip(struct span *span, uint32_t count);

/* Drops whatever lies beyond `size` bytes. */
void span_limit(struct span *span, uint32_t size);
