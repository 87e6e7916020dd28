/*
 * Tells NAT from damage. RoCE's ICRC covers the IP addresses and UDP ports, so NAT breaks that of every packet. It
 * breaks each in the same way, while damage differs from one packet to the next.
 */
#pragma once

#include "fabric/fabric.h"

struct links;

enum { NAT_MAX_FLOWS = 64 };

/* Zero to begin with. */
struct nat_detector {
    /* The last bad packets from one address and port. */
    struct nat_flow {
        struct gid source;
        uint16_t port, header_error;
        unsigned count;
    } flows[NAT_MAX_FLOWS];
};

/* Takes a RoCE frame with a bad ICRC, and reports its sender once NAT is evident. Needs the worker's lock. */
void nat_examine(struct links *links, const struct datagram *datagram, const struct frame_layout *layout,
                 uint32_t dest_qp);
