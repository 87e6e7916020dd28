#include "transport/congestion.h"

#include "wire/packet.h"

enum {
    INITIAL_WINDOW = 256 << 10,
    MIN_WINDOW = MAX_MTU,
    GSO_BATCH_PAYLOAD = 60 << 10,
};

/* Silence mostly means that the peer is not running, so probes are eager only on a path that has been losing. */
#define PROBE_DELAY_CLEAN MILLISECONDS(8)
#define PROBE_DELAY_LOSSY MICROSECONDS(150)
#define LOSS_MEMORY MILLISECONDS(200)
#define MAX_ROUND_TRIP MILLISECONDS(500)
#define QUEUE_DELAY_LIMIT MILLISECONDS(2)

void congestion_init(struct congestion *congestion, uint32_t max_window, bool adapts)
{
    max_window = MAX(max_window, MIN_WINDOW);
    *congestion = (struct congestion){.window = adapts ? MIN(max_window, INITIAL_WINDOW) : max_window,
                                      .probe_delay = PROBE_DELAY_CLEAN,
                                      .max_window = max_window,
                                      .slow_start_limit = max_window,
                                      .min_rtt = UINT32_MAX,
                                      .adapts = adapts};
}

/* Where a small socket buffer is the limit, two full GSO batches move more than four half-empty ones. */
uint32_t congestion_share(const struct congestion *congestion, unsigned parts)
{
    uint32_t window = congestion_window(congestion);
    if (window < congestion->max_window || window < 2 * GSO_BATCH_PAYLOAD)
        return window / parts;
    return MAX(window / parts, GSO_BATCH_PAYLOAD);
}

static void set_window(struct congestion *congestion, uint64_t window)
{
    atomic_store_explicit(&congestion->window, (uint32_t)MIN(window, congestion->max_window), memory_order_relaxed);
}

/* Signals that come within one round trip are about the same queue, and count once. */
static void reduce(struct congestion *congestion, unsigned eighths, uint32_t floor, uint64_t now)
{
    uint32_t window = congestion_window(congestion);
    if (!congestion->adapts || window <= floor || now < congestion->reduced_at + congestion->smoothed_rtt)
        return;
    congestion->reduced_at = now;
    congestion->slow_start_limit = MAX(window / 8 * eighths, floor);
    set_window(congestion, congestion->slow_start_limit);
}

bool congestion_lost_lately(const struct congestion *congestion, uint64_t now)
{
    return congestion->lost_at && now < congestion->lost_at + LOSS_MEMORY;
}

static void update_probe_delay(struct congestion *congestion, uint64_t now)
{
    uint64_t floor = congestion_lost_lately(congestion, now) ? PROBE_DELAY_LOSSY : PROBE_DELAY_CLEAN;
    uint64_t measured = congestion->smoothed_rtt + 4 * (uint64_t)congestion->rtt_variation;
    atomic_store_explicit(&congestion->probe_delay, (uint32_t)MAX(measured, floor), memory_order_relaxed);
}

void congestion_acknowledged(struct congestion *congestion, uint64_t bytes, uint32_t unit)
{
    uint32_t window = congestion_window(congestion);
    if (window == congestion->max_window)
        return;
    if (window < congestion->slow_start_limit)
        set_window(congestion, MIN(window + bytes, congestion->slow_start_limit));
    else
        set_window(congestion, window + DIV_ROUND_UP(bytes * unit, window));
}

void congestion_measured(struct congestion *congestion, uint64_t round_trip, uint64_t now)
{
    uint32_t sample = (uint32_t)MIN(round_trip, MAX_ROUND_TRIP), smoothed = congestion->smoothed_rtt;

    if (congestion->min_rtt == UINT32_MAX) {
        congestion->smoothed_rtt = sample;
        congestion->rtt_variation = sample / 2;
    } else {
        uint32_t error = sample > smoothed ? sample - smoothed : smoothed - sample;
        congestion->rtt_variation += error / 4 - congestion->rtt_variation / 4;
        congestion->smoothed_rtt += sample / 8 - smoothed / 8;
    }
    congestion->min_rtt = MIN(congestion->min_rtt, sample);
    update_probe_delay(congestion, now);

    /* One late sample is a descheduled peer. A late average is a standing queue. */
    if (MIN(sample, smoothed) > 2 * (uint64_t)congestion->min_rtt + QUEUE_DELAY_LIMIT)
        reduce(congestion, 7, INITIAL_WINDOW, now);
}

void congestion_lost(struct congestion *congestion, uint32_t floor, uint64_t now)
{
    congestion->lost_at = now;
    update_probe_delay(congestion, now);
    reduce(congestion, 5, floor, now);
}

void congestion_marked(struct congestion *congestion, uint64_t now)
{
    reduce(congestion, 4, MIN_WINDOW, now);
}
