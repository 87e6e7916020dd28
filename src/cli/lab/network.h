/*
 * Each rail is a bridge, and each host has a veth pair to it. Every function exits if it fails, and may leave this
 * process in any of the lab's network namespaces.
 */
#pragma once

#include "cli/lab/lab.h"

/* Brings up lo, in the namespace that we are in. */
void network_start_loopback(void);

/* Makes the rails, once the hosts exist. Returns when they all carry packets. */
void network_create(const struct lab *lab);

/* Linux's table for the addresses that ARP learns holds 1,024 for the whole machine. Permanent ones do not count. */
void network_add_neighbours(const struct lab *lab, unsigned host);

/* Acts on the bridge's end, so the host loses its carrier and keeps its addresses. Returns once the host can see it. */
void network_set_port(const struct lab *lab, unsigned host, unsigned rail, bool up);

/* Makes the host's ports drop what comes from the hosts that the state cuts it from, and nothing else. */
void network_filter(const struct lab *lab, unsigned host);
