/* Whether a destination can be reached through one interface, as Linux asks before it lets an adapter send there. */
#pragma once

#include "os/netdev.h"

/* How often a waiter looks again. Linux repeats an unanswered request only once a second. */
#define NEIGHBOUR_POLL_INTERVAL MILLISECONDS(2)

struct neighbour_search {
    struct gid source, destination, next_hop;
    unsigned interface;
    bool found;
};

/*
 * Finds the next hop. If the kernel does not know its link address, has it ask, by sending one empty datagram that goes
 * no further than that hop. Returns 0, or the routing table's errno.
 */
int neighbour_search_start(struct neighbour_search *search, const struct netdev *netdev, const struct gid *source,
                           const struct gid *destination);

/* Looks again, and returns `found`. */
bool neighbour_search_poll(struct neighbour_search *search);

/* Polls for at most `timeout`, and returns `found`. It is no cancellation point. */
bool neighbour_search_wait(struct neighbour_search *search, uint64_t timeout);
