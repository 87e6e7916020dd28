/*
 * The stage in front of the links, which injects faults and feeds the capture. While neither is wanted, packets
 * pass it by. It has a lock of its own, which comes after a QP's and before a link's.
 */
#pragma once

#include "link/fault/delay.h"
#include "os/lock.h"
#include "os/timer_fd.h"

struct stage {
    _Atomic bool in_use;      /* by packets. Written under the lock, but for stage_start */
    _Atomic unsigned actions; /* the spec's FAULT_BITs; likewise */

    struct lock lock;
    struct fault_spec spec;
    struct fault_counts counts;
    uint32_t generation; /* of the spec */
    struct fault_draws manager_draws;
    uint64_t link_free_at[MAX_FAULT_SETTINGS]; /* under each rate cap */
    uint64_t armed_for;
    struct delay delay;

    /* The control lock covers these. */
    struct timer_fd timer;
    char spec_text[MAX_FAULT_TEXT + sizeof ",seed=18446744073709551615"];
    bool configured;
};

void stage_init(struct stage *stage);

/* Needs no lock, and is quick enough for the data path. */
static inline bool stage_has(const struct stage *stage, unsigned actions)
{
    return __builtin_expect(atomic_load_explicit(&stage->actions, memory_order_relaxed) & actions, false);
}

/* Whether there is a delay or a rate cap. Needs the control lock. */
static inline bool stage_slows_packets(const struct stage *stage)
{
    return stage_has(stage, FAULT_BIT(FAULT_DELAY)) || stage->spec.rates.count;
}

/* These three need the control lock. */

/* Takes up UROCE_FAULT and UROCE_PCAP. Returns 0 or an errno, which has been explained. */
int stage_start(struct links *links);

/* Replaces the faults and restarts their counts. Delayed packets still go at their time. */
bool stage_set_faults(struct links *links, const char *text, struct fault_error *error);

/* The spec in force, with its seed; empty if there is none. */
const char *stage_faults(const struct links *links);

/* As link_send. */
int stage_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload);

/* Sends the delayed packets whose time has come. A timer does so too, if nobody calls. */
void stage_release(struct links *links, uint64_t now);

/* Sends every delayed packet now, for a process that is leaving. Gives up at `limit`, a real time. Async-signal-safe.
 */
void stage_drain(struct links *links, const struct timespec *limit);

/* Whether there are faults that a responder answers with. */
bool stage_has_request_faults(const struct links *links);

/* Names the subject's device, unless `port` is NULL. */
void stage_set_device(struct fault_subject *subject, const struct port *port);

/* Counts a request that has come in sequence to the route's QP, and returns the FAULT_BITs of those that strike it. */
unsigned stage_match_arrival(struct link_route *route, const struct fault_subject *subject,
                             const struct packet *request);

/*
 * Counts a call, and returns the errno or the status that it is to fail with, or 0. For a post or a request, `route`
 * is that of its QP, which is locked; otherwise it is NULL.
 */
int stage_match_call(struct links *links, const struct fault_call *call, struct link_route *route);

void stage_before_fork(struct links *links);
void stage_after_fork(struct links *links, bool in_child);
