/*
 * The stage in front of the links, which injects faults and feeds the capture. While neither is wanted, packets
 * pass it by. It has a lock of its own, which comes after a QP's and before a link's.
 */
#pragma once

#include <stdatomic.h>

#include "link/fault/fault.h"
#include "link/link.h"

extern _Atomic bool stage_in_use;

static inline bool stage_is_on(void)
{
    return __builtin_expect(atomic_load_explicit(&stage_in_use, memory_order_relaxed), false);
}

/* These three need the control lock. */

/* Takes up UROCE_FAULT and UROCE_PCAP. Returns 0 or an errno, which has been explained. */
int stage_start(void);

/* Replaces the faults and restarts their counts. Held packets still go at their time. */
bool stage_set_faults(const char *text, struct fault_error *error);

/* The spec in force, with its seed; empty if there is none. */
const char *stage_faults(void);

/* As link_send. */
int stage_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload);

/* Sends the held packets whose time has come. A timer does so too, if nobody calls. */
void stage_release(uint64_t now);

/* Sends every held packet now, for a process that is leaving. Gives up at `limit`, a real time. Async-signal-safe. */
void stage_drain(const struct timespec *limit);

/* Judges a request that has come in sequence to the route's QP, for the faults that a responder answers with. */
bool stage_judges_requests(void);
struct verdict stage_judge_request(struct link_route *route, uint32_t peer_number, const struct packet *request);

void stage_before_fork(void);
void stage_after_fork(bool in_child);
