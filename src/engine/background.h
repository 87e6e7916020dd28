/*
 * The background thread's work, and how the program's threads hand work to it. thread.c runs it on a real thread, and
 * the simulator in virtual time. Either does, with the worker's lock except while it sleeps or spins:
 *
 *     decision = background_run(worker);
 *     if (decision.action == IDLE_SLEEP) {
 *         until = background_begin_sleep(worker, decision.until);
 *         sleep until then, until worker_ops.wake, or, unless background_stands_by, until a packet comes;
 *         background_end_sleep(worker);
 *     }
 */
#pragma once

#include "engine/worker.h"

/* Runs a round, unless the program is about to, and says what to do next. */
struct idle_decision background_run(struct worker *worker);

/* Returns when the sleep must end, which is 0 if work has come meanwhile. */
uint64_t background_begin_sleep(struct worker *worker, uint64_t until);

/* Needs no lock. */
void background_end_sleep(struct worker *worker);

/* The rest is for any thread. */

/* Most calls find the flag set, and so leave its cache line shared. */
static inline void raise_flag(_Atomic bool *flag)
{
    if (!atomic_load_explicit(flag, memory_order_relaxed))
        atomic_store_explicit(flag, true, memory_order_relaxed);
}

/* Whether the thread will wake on its own timer, so that an ACK may wait. Stable under any shard's lock. */
static inline bool background_stands_by(const struct worker *worker)
{
    return atomic_load_explicit(&worker->background.standing_by, memory_order_relaxed);
}

/* Whether the thread stands by, or has been asked to. */
static inline bool background_has_enough_hits(const struct worker *worker)
{
    return atomic_load_explicit(&worker->background.hits, memory_order_relaxed) >=
           atomic_load_explicit(&worker->background.hits_needed, memory_order_relaxed);
}

/* These see that a round is run: by about the time of a timer, or soon. */
void background_wake_by(struct worker *worker, uint64_t deadline);
void background_wake_for_work(struct worker *worker);

/* For a thread that has run one round and will run no more: sees to what that has left undone. */
void background_take_over(struct worker *worker, struct round round);

/* The program has had an event of a CQ with an event slot. */
void background_note_event(struct worker *worker);
/* An event has been queued whose notice a sender has yet to send. */
void background_check_notices(struct worker *worker);

/* Ends a stand-by. */
void background_listen(struct worker *worker);

/* Whether packets may be left in a batch. Ask after adding them. */
bool background_covers_batches(const struct worker *worker, uint64_t now);

/* Call after packets have been taken. */
void background_end_naps(struct worker *worker);

/* A copy for the idle policy without the shards' part, and the hits that it has counted. They are dropped if others
 * have changed them since. */
struct poll_state background_poll_state(const struct worker *worker);
void background_store_hits(struct worker *worker, unsigned before, unsigned after);
