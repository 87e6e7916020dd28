/*
 * Tells NAT from damage. RoCE's ICRC covers the IP addresses and UDP ports, so NAT spoils that of every packet. It
 * spoils each in the same way, while damage differs from one packet to the next.
 */
#pragma once

#include "fabric/fabric.h"

/* Takes a RoCE frame with a bad ICRC, and reports its sender once NAT is evident. Needs the right to receive. */
void nat_examine(const struct datagram *datagram, const struct frame_layout *layout, uint32_t dest_qp);
