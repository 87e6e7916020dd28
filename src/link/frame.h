/* The first half of link_receive_frame, for a link that looks at a packet before the receiver does. */
#pragma once

#include "link/ops.h"

/* Receiver. Decodes a frame, checks it and corrects its IP ID. False if it is bad, and has been counted as such. */
bool link_check_frame(struct links *links, struct port *port, struct datagram *datagram, struct arrival *arrival);
