#include "transport/rtt.h"

#include <string.h>

/* Silence mostly means that the peer is not running, so probes are eager only on a path that has been losing. */
#define PROBE_DELAY_CLEAN MILLISECONDS(8)
#define PROBE_DELAY_LOSSY MICROSECONDS(150)
#define MAX_PROBE_DELAY MILLISECONDS(2000)

#define MIN_LOSS_MEMORY MILLISECONDS(200)
#define QUEUE_MEMORY MILLISECONDS(2000)
#define MIN_SILENCE_LIMIT MILLISECONDS(20)
/* Around the world. */
#define FAR_ROUND_TRIP MILLISECONDS(300)
/* A stock socket holds four milliseconds of small probes at this pace. */
#define MIN_PROBE_SPACING MICROSECONDS(16)
/* And at this one they take half of 1 Mbit/s. */
#define MAX_PROBE_SPACING MICROSECONDS(1500)
#define SLOWEST_PROBE_TIME (MAX_PROBE_SPACING / 2)
/* The deepest queue that is allowed for before it has been seen: 300 ms, and a full packet at 1 Mbit/s. */
#define MAX_UNSEEN_QUEUE MILLISECONDS(340)

enum {
    LOSS_MEMORY_ROUND_TRIPS = 16,
    OVERFLOW_ROUND_TRIPS = 8,
    PROBES_PER_QUEUE = 128,
    PROBE_DATA_DIVISOR = 4,
    PROBES_PER_ROUND_TRIP = 8
};

void rtt_init(struct rtt *rtt, struct queue_delay *queue_delay, bool may_be_far)
{
    *rtt = (struct rtt){.queue_delay = queue_delay,
                        .probe_delay = PROBE_DELAY_CLEAN,
                        .shortest = UINT32_MAX,
                        .far_until = may_be_far ? NEVER : 0};
}

static uint64_t loss_memory(const struct rtt *rtt)
{
    return MAX(MIN_LOSS_MEMORY, (uint64_t)LOSS_MEMORY_ROUND_TRIPS * rtt_smoothed(rtt));
}

bool rtt_lost_lately(const struct rtt *rtt, uint64_t now)
{
    uint64_t lost_at = atomic_load_explicit(&rtt->lost_at, memory_order_relaxed);
    return lost_at && now < lost_at + loss_memory(rtt);
}

/* On a slow path a full packet takes far longer than a small one, which the peak remembers and the mean does not. */
static void update_probe_delay(struct rtt *rtt, uint64_t now)
{
    uint64_t smoothed = rtt_smoothed(rtt);
    uint64_t delay = MAX(smoothed + MAX(4 * (uint64_t)rtt->variation, smoothed / 2), rtt->backed_off);
    uint64_t least = rtt_lost_lately(rtt, now) ? PROBE_DELAY_LOSSY : MAX(PROBE_DELAY_CLEAN, rtt->peak * 3ULL / 2);

    atomic_store_explicit(&rtt->probe_delay, (uint32_t)MIN(MAX(delay, least), MAX_PROBE_DELAY), memory_order_relaxed);
}

static void take_upper_bound(struct rtt *rtt, uint32_t sample)
{
    uint32_t answers = atomic_load_explicit(&rtt->answers, memory_order_relaxed);

    if (sample < atomic_load_explicit(&rtt->shortest, memory_order_relaxed))
        atomic_store_explicit(&rtt->shortest, sample, memory_order_relaxed);
    if (answers < TRUSTED_ANSWERS)
        atomic_store_explicit(&rtt->answers, answers + 1, memory_order_relaxed);
}

static void take_sample(struct rtt *rtt, uint32_t sample)
{
    uint32_t smoothed = rtt_smoothed(rtt);

    if (rtt->is_measured) {
        uint32_t error = sample > smoothed ? sample - smoothed : smoothed - sample;
        rtt->variation += error / 4 - rtt->variation / 4;
        smoothed += sample / 8 - smoothed / 8;
    } else {
        rtt->variation = sample / 2;
        smoothed = sample;
    }
    atomic_store_explicit(&rtt->smoothed, smoothed, memory_order_relaxed);
    rtt->peak = MAX(sample, rtt->peak - rtt->peak / 16);
    rtt->backed_off = 0;
    rtt->is_measured = true;
}

/* A run of falling samples must not wear the memory away in an instant. */
static void note_queue(struct rtt *rtt, uint32_t delay, uint64_t now)
{
    uint32_t remembered = (uint32_t)rtt_queue_delay(rtt, now);

    if (delay < remembered / 2)
        return;
    rtt->queue_delay->delay = MAX(delay, remembered);
    rtt->queue_delay->until = now + QUEUE_MEMORY;
}

/* Probes have been spaced by a guess until the first answer. */
static void stop_guessing(struct rtt *rtt)
{
    if (rtt->far_until)
        memset(rtt->next_probe_at, 0, sizeof rtt->next_probe_at);
    rtt->far_until = 0;
}

void rtt_back_off(struct rtt *rtt, uint64_t silence, bool seems_lost, uint64_t now)
{
    /* Silences that true losses caused must not add up to far more than an answer has been seen to take. */
    uint64_t unmeasured = MIN(rtt->shortest + 2 * FAR_ROUND_TRIP, MAX_PROBE_DELAY);
    uint64_t most = rtt->is_measured ? 2 * rtt_probe_delay(rtt) : unmeasured;

    /* Some back-off remains, in case the round trip is just over the probe delay. */
    if (seems_lost) {
        most = MIN(most, 2 * PROBE_DELAY_CLEAN);
        rtt->backed_off /= 2;
    }
    stop_guessing(rtt);
    /* Nothing tells a queue from a long path yet. */
    if (!rtt->is_measured)
        note_queue(rtt, (uint32_t)MIN(silence, most), now);
    rtt->backed_off = MAX(rtt->backed_off, (uint32_t)MIN(silence + silence / 4, most));
    update_probe_delay(rtt, now);
}

uint32_t rtt_measure(struct rtt *rtt, uint64_t sent_at, unsigned flaws, uint64_t now)
{
    uint32_t sample = (uint32_t)MIN(now - MIN(now, sent_at), MAX_PROBE_DELAY);

    if (!(flaws & SAMPLE_MAY_BE_SHORT))
        take_upper_bound(rtt, sample);
    bool is_too_short = rtt->answers == TRUSTED_ANSWERS && sample < rtt->shortest;
    if (!(flaws & SAMPLE_MAY_BE_LONG) && !is_too_short)
        take_sample(rtt, sample);
    if (rtt_has_queue(rtt))
        note_queue(rtt, rtt_smoothed(rtt) - rtt->shortest, now);
    stop_guessing(rtt);
    if (sent_at <= rtt->doubted_from && !rtt_lost_lately(rtt, now))
        rtt->doubted_from = rtt->doubted_until = 0;
    rtt->answered_sent_at = MAX(rtt->answered_sent_at, sent_at);
    update_probe_delay(rtt, now);
    return sample;
}

/* Losses within one round trip are one event. Those of an overflow, which may take a few, are the window's to mend. */
void rtt_note_loss(struct rtt *rtt, uint64_t now)
{
    if (now <= rtt->lost_at + rtt_smoothed(rtt))
        return;
    if (!rtt_lost_lately(rtt, now))
        rtt->losing_since = now;
    if (now > rtt->losing_since + (uint64_t)OVERFLOW_ROUND_TRIPS * rtt_smoothed(rtt) && !rtt_has_queue(rtt))
        atomic_store_explicit(&rtt->loses_often_until, now + loss_memory(rtt), memory_order_relaxed);
    atomic_store_explicit(&rtt->lost_at, now, memory_order_relaxed);
    update_probe_delay(rtt, now);
}

uint64_t rtt_silence_limit(const struct rtt *rtt)
{
    return MAX(MIN_SILENCE_LIMIT, 2 * rtt_probe_delay(rtt));
}

void rtt_doubt(struct rtt *rtt, uint64_t silent_since, uint64_t now)
{
    rtt->doubted_from = MAX(rtt->doubted_from, silent_since);
    rtt->doubted_until = now + MIN_SILENCE_LIMIT;
}

/* A short round trip shows a fast path. A long one shows nothing, and a long queue shows a slow one. */
static uint64_t small_probe_spacing(const struct rtt *rtt, uint64_t now)
{
    uint64_t for_path = MIN(rtt->answers ? rtt->shortest : 0, MAX_PROBE_SPACING) / PROBES_PER_ROUND_TRIP;
    uint64_t for_queue = MIN(rtt_queue_delay(rtt, now) / PROBES_PER_QUEUE, MAX_PROBE_SPACING);

    return MAX(MAX(for_path, for_queue), MIN_PROBE_SPACING);
}

static uint64_t probe_spacing(const struct rtt *rtt, uint32_t data, uint32_t window, uint64_t at)
{
    uint64_t part = MIN((uint64_t)PROBE_DATA_DIVISOR * data, window);

    if (at < rtt->far_until)
        return MIN(MAX(FAR_ROUND_TRIP * part / window, MAX_PROBE_SPACING), rtt->far_until - at);
    return MAX((rtt->is_measured ? rtt_smoothed(rtt) : rtt->backed_off) * part / window, small_probe_spacing(rtt, at));
}

void rtt_note_probe(struct rtt *rtt, uint64_t now)
{
    struct queue_delay *queue = rtt->queue_delay;

    queue->probes_until = MIN(MAX(queue->probes_until, now) + SLOWEST_PROBE_TIME, now + MAX_UNSEEN_QUEUE);
    if (queue->probes_until > now + MIN_SILENCE_LIMIT)
        queue->probes_queued_at = now;
}

/*
 * Other traffic may fill the queue in one direction. Our probes and their answers may fill both, and so may a peer's
 * traffic with us, which shows in no sample while we have only responded.
 */
uint64_t rtt_with_unseen_queue(const struct rtt *rtt, uint64_t silent_since)
{
    bool may_fill_both = rtt->queue_delay->probes_queued_at > silent_since || (rtt->busy_at && !rtt->is_measured);
    uint64_t path = rtt->far_until ? FAR_ROUND_TRIP : MIN(rtt->shortest, rtt_probe_delay(rtt));

    return path + (may_fill_both ? 2 * MAX_UNSEEN_QUEUE : MAX_UNSEEN_QUEUE);
}

uint64_t rtt_reserve_probe(struct rtt *rtt, bool is_first, uint32_t data, uint32_t window, uint64_t now)
{
    enum probe_queue queue = PROBES_LATER;

    if (is_first)
        queue = data ? PROBES_FIRST_WITH_DATA : PROBES_FIRST;
    if (rtt->far_until == NEVER)
        rtt->far_until = now + FAR_ROUND_TRIP;
    uint64_t at = MAX(now, rtt->next_probe_at[queue]);
    rtt->next_probe_at[queue] = at + probe_spacing(rtt, data, window, at);
    return at;
}
