/*
 * The round trip to one peer, and what it says about a silence: when to probe, and whether a request is only waiting
 * behind others. Any thread may read the atomic fields. The rest belongs to the thread that receives.
 */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

/* The longest queue that any of a process's paths has lately shown. They may all begin with the same one. */
struct queue_delay {
    _Atomic uint32_t delay;
    _Atomic uint64_t until;
    /* When the probes of all its QPs would have left on the slowest path, and when they last made a queue there. */
    uint64_t probes_until, probes_queued_at;
};

/* How a sample may be wrong. */
enum sample_flaw {
    SAMPLE_MAY_BE_SHORT = 1, /* the answer may be to an earlier packet, since the timed one was a repeat */
    SAMPLE_MAY_BE_LONG = 2,  /* the answer may be to a later probe */
};

/* The first probe of a QP's silence does not wait for the later ones of other QPs, which are more likely dead. */
enum probe_queue { PROBES_FIRST, PROBES_FIRST_WITH_DATA, PROBES_LATER, PROBE_QUEUES };

enum { TRUSTED_ANSWERS = 8 };

struct rtt {
    struct queue_delay *queue_delay;

    /* In nanoseconds. */
    _Atomic uint32_t probe_delay; /* the silence after which loss is suspected */
    _Atomic uint32_t smoothed, shortest;
    uint32_t variation;
    uint32_t peak;       /* the longest of the recent samples */
    uint32_t backed_off; /* a least probe delay, until there is a sample that no probe has spoilt */

    _Atomic uint32_t answers; /* how many lie behind `shortest`; up to TRUSTED_ANSWERS */
    bool is_measured;
    /* A peer that has not answered yet may be far away, so probes are sparing until then. NEVER before the first. */
    uint64_t far_until;

    uint64_t losing_since;
    _Atomic uint64_t lost_at, loses_often_until;

    uint64_t answered_at;      /* when any request last made progress */
    uint64_t answered_sent_at; /* the newest that has been answered was sent no earlier than this */
    uint64_t busy_at;          /* when the peer last sent or asked for full packets, which may be ahead of ours */

    uint64_t next_probe_at[PROBE_QUEUES];
    /* What was sent at `doubted_from` has had no answer. Until `doubted_until`, QPs as quiet must show a sign of life.
     * Both are 0 if it was only slow. */
    _Atomic uint64_t doubted_from, doubted_until;
};

void rtt_init(struct rtt *rtt, struct queue_delay *queue_delay, bool may_be_far);

/* What was sent at `sent_at` has been answered. Returns the sample. */
uint32_t rtt_measure(struct rtt *rtt, uint64_t sent_at, unsigned flaws, uint64_t now);

/*
 * Karn's rule: after a silence this long that ended in progress, the next request waits longer for its probe. It
 * `seems_lost` if the answer came right after a probe, which a slow path does only by chance.
 */
void rtt_back_off(struct rtt *rtt, uint64_t silence, bool seems_lost, uint64_t now);

static inline uint64_t rtt_queue_delay(const struct rtt *rtt, uint64_t now)
{
    return now < rtt->queue_delay->until ? rtt->queue_delay->delay : 0;
}

void rtt_note_loss(struct rtt *rtt, uint64_t now);
/* Any thread may ask. */
bool rtt_lost_lately(const struct rtt *rtt, uint64_t now);

static inline bool rtt_loses_often(const struct rtt *rtt, uint64_t now)
{
    return now < atomic_load_explicit(&rtt->loses_often_until, memory_order_relaxed);
}

static inline uint64_t rtt_probe_delay(const struct rtt *rtt)
{
    return atomic_load_explicit(&rtt->probe_delay, memory_order_relaxed);
}

static inline uint32_t rtt_smoothed(const struct rtt *rtt)
{
    return atomic_load_explicit(&rtt->smoothed, memory_order_relaxed);
}

/* A longer queue would leave little to a TCP stream that keeps a short one. */
#define MIN_QUEUE_DELAY MILLISECONDS(1)

/* The longest round trip at which the window may still grow. */
static inline uint64_t rtt_with_short_queue(const struct rtt *rtt)
{
    uint64_t shortest = atomic_load_explicit(&rtt->shortest, memory_order_relaxed);
    return shortest + MAX(MIN_QUEUE_DELAY, shortest / 4);
}

static inline bool rtt_has_queue(const struct rtt *rtt)
{
    return rtt_smoothed(rtt) > rtt_with_short_queue(rtt);
}

/* The round trip with no queue. The first few answers count for less, since the peer may not have been running. */
static inline uint32_t rtt_of_path(const struct rtt *rtt)
{
    return atomic_load_explicit(&rtt->shortest, memory_order_relaxed) / TRUSTED_ANSWERS *
           atomic_load_explicit(&rtt->answers, memory_order_relaxed);
}

#define LONG_ROUND_TRIP MILLISECONDS(4)

static inline bool rtt_is_long(const struct rtt *rtt)
{
    return rtt_of_path(rtt) > LONG_ROUND_TRIP;
}

/* Whether something that was sent after `sent_at` has been answered. A path keeps its order, or nearly. */
static inline bool rtt_has_overtaken(const struct rtt *rtt, uint64_t sent_at)
{
    return rtt->answered_sent_at > sent_at;
}

/* When the silence began for what was sent at `sent_at`: it has not while the requests ahead are being answered. */
static inline uint64_t rtt_silent_since(const struct rtt *rtt, uint64_t sent_at)
{
    return rtt_has_overtaken(rtt, sent_at) ? sent_at : MAX(sent_at, rtt->answered_at);
}

/* The silence after which a QP gives its part of the window back. */
uint64_t rtt_silence_limit(const struct rtt *rtt);

/* A QP has been silent for that long. Those that wait for the window may have lost their far ends too. */
void rtt_doubt(struct rtt *rtt, uint64_t silent_since, uint64_t now);

/* Whether a QP that last had an answer at `answered_at` must get another before it takes any of the window. */
static inline bool rtt_doubts(const struct rtt *rtt, uint64_t answered_at, uint64_t now)
{
    return now < atomic_load_explicit(&rtt->doubted_until, memory_order_relaxed) &&
           answered_at <= atomic_load_explicit(&rtt->doubted_from, memory_order_relaxed);
}

void rtt_note_probe(struct rtt *rtt, uint64_t now);

/* The longest that an answer may take if a queue has filled since the silence began, which no sample can show. */
uint64_t rtt_with_unseen_queue(const struct rtt *rtt, uint64_t silent_since);

/* Returns when a probe may go that puts `data` bytes on a path with this window. */
uint64_t rtt_reserve_probe(struct rtt *rtt, bool is_first, uint32_t data, uint32_t window, uint64_t now);
