/* The window keeps the queue on the path short, and gives way to loss and marks. docs/architecture.md has the rules. */
#include "transport/congestion.h"

#include "wire/packet.h"

enum {
    MIN_WINDOW = MAX_MTU,
    GSO_BATCH_PAYLOAD = 60 << 10,
};

/* A run leaves in one burst, which should not be a queue by itself. */
#define MAX_RUN_TIME MILLISECONDS(1)
/* How long a receiver may go without reading its socket. */
#define RECEIVER_PAUSE MILLISECONDS(8)
#define FOREIGN_DELAY_LIFETIME MILLISECONDS(10000)

void congestion_init(struct congestion *congestion, const struct path_traits *traits)
{
    uint32_t capacity = MAX(traits->capacity, MIN_WINDOW);

    *congestion = (struct congestion){.window = traits->is_lossless ? capacity : MIN(capacity, INITIAL_WINDOW),
                                      .capacity = capacity,
                                      .adapts = !traits->is_lossless,
                                      .round_shortest = UINT32_MAX};
    rtt_init(&congestion->rtt, traits->queue_delay, traits->may_be_far);
}

uint32_t congestion_share(const struct congestion *congestion, unsigned parts)
{
    uint32_t window = congestion_window(congestion), round_trip = rtt_smoothed(&congestion->rtt);

    if (congestion->adapts && round_trip > parts * MAX_RUN_TIME)
        return (uint32_t)(window * MAX_RUN_TIME / round_trip);
    /* Where a small socket buffer is the limit, two full GSO batches move more than four half-empty ones. */
    if (window < congestion->capacity || window < 2 * GSO_BATCH_PAYLOAD)
        return window / parts;
    return MAX(window / parts, GSO_BATCH_PAYLOAD);
}

/* On a long path most of the window is in transit. The socket need only hold what arrives during a pause. */
static uint32_t largest_window(const struct congestion *congestion)
{
    uint64_t round_trip = MAX(rtt_of_path(&congestion->rtt), RECEIVER_PAUSE);
    return (uint32_t)MIN(congestion->capacity * round_trip / RECEIVER_PAUSE, MAX_WINDOW);
}

static void set_window(struct congestion *congestion, uint64_t window)
{
    atomic_store_explicit(&congestion->window, (uint32_t)MIN(window, largest_window(congestion)), memory_order_relaxed);
}

/* How much the window grows in a round trip. */
static uint32_t growth(const struct congestion *congestion, uint32_t unit, uint64_t now)
{
    uint32_t window = congestion_window(congestion), from = congestion->reduced_from;
    uint32_t round_trip = rtt_smoothed(&congestion->rtt);

    /* It is slowest near the size at which it last had to shrink. */
    if (from)
        return MAX((window > from ? window - from : from - window) / 4, unit);
    /* Answers that go on for half the round trip show a path that is half full, so doubling would overshoot. */
    if (round_trip > MIN_QUEUE_DELAY && now > congestion->round_at + round_trip / 2)
        return window / 4;
    return window;
}

void congestion_acknowledged(struct congestion *congestion, uint64_t bytes, uint32_t unit, uint64_t now)
{
    uint32_t window = congestion_window(congestion);

    congestion->rtt.answered_at = now;
    if (!congestion->adapts || congestion->is_queueing)
        return;
    /* A window that is not used says nothing about the path. */
    uint32_t in_flight = (uint32_t)atomic_load_explicit(&congestion->in_flight, memory_order_relaxed);
    congestion->most_in_flight = MAX(congestion->most_in_flight, in_flight);
    if (window / 2 <= congestion->most_in_flight && window != largest_window(congestion))
        set_window(congestion, window + DIV_ROUND_UP(MIN(bytes, window) * growth(congestion, unit, now), window));
}

static void reduce(struct congestion *congestion, uint64_t to, uint32_t floor, uint64_t now)
{
    uint32_t window = congestion_window(congestion);

    if (window <= floor)
        return;
    congestion->reduced_at = now;
    congestion->reduced_from = window;
    congestion->most_in_flight = 0;
    set_window(congestion, MAX(to, floor));
}

/* Signals that come within one round trip are about the same queue, and count once. */
static void reduce_once(struct congestion *congestion, unsigned eighths, uint32_t floor, uint64_t now)
{
    if (congestion->adapts && now >= congestion->reduced_at + rtt_smoothed(&congestion->rtt))
        reduce(congestion, (uint64_t)congestion_window(congestion) / 8 * eighths, floor, now);
}

/* We may queue half as much as other traffic does on top of its queue, which gives us about half of the path. */
static uint64_t allowed_round_trip(const struct congestion *congestion)
{
    uint64_t shortest = congestion->rtt.shortest;
    return shortest + MAX(MIN_QUEUE_DELAY, shortest / 8) + congestion->foreign_delay * 3ULL / 2;
}

/* If the queue were all ours, the round trip would have fallen in proportion to the window. */
static bool queue_is_foreign(const struct congestion *congestion, uint32_t round_trip)
{
    uint64_t window = congestion_window(congestion), before = congestion->yielded_window;

    return window <= before / 2 && round_trip * before > congestion->yielded_rtt * window / 3 * 4;
}

static void yield_to_queue(struct congestion *congestion, uint32_t round_trip, uint32_t floor, uint64_t now)
{
    uint64_t window = congestion_window(congestion);

    if (!congestion->yielded_window) {
        congestion->yielded_window = (uint32_t)window;
        congestion->yielded_rtt = round_trip;
    }
    if (window <= floor || queue_is_foreign(congestion, round_trip)) {
        congestion->foreign_delay = round_trip - congestion->rtt.shortest;
        congestion->foreign_until = now + FOREIGN_DELAY_LIFETIME;
        congestion->reduced_from = congestion->yielded_window;
        congestion->yielded_window = 0;
        congestion->is_queueing = false;
        return;
    }
    uint64_t fitting = window * allowed_round_trip(congestion) / round_trip;
    reduce(congestion, MAX(fitting - fitting / 16, window / 2), floor, now);
}

/* One late round may be a peer that was not running, and only stops the growth. Two are a standing queue. */
static void end_round(struct congestion *congestion, uint32_t round_trip, uint32_t unit, uint64_t now)
{
    bool was_queueing = congestion->is_queueing;
    uint32_t delay = round_trip - MIN(round_trip, congestion->rtt.shortest);

    if (delay > MIN_QUEUE_DELAY)
        rtt_note_queue(&congestion->rtt, delay, now);
    congestion->foreign_delay = now < congestion->foreign_until ? MIN(congestion->foreign_delay, delay) : 0;
    congestion->is_queueing = round_trip > allowed_round_trip(congestion);
    if (!congestion->is_queueing)
        congestion->yielded_window = 0;
    else if (was_queueing && congestion->adapts)
        yield_to_queue(congestion, round_trip, MAX(2 * (unit + ACK_CHARGE), MIN_WINDOW), now);
}

void congestion_measured(struct congestion *congestion, uint64_t sent_at, unsigned flaws, uint32_t unit, uint64_t now)
{
    uint32_t sample = rtt_measure(&congestion->rtt, sent_at, flaws, now);

    if ((flaws & SAMPLE_MAY_BE_LONG && rtt_lost_lately(&congestion->rtt, now)) || sent_at < congestion->reduced_at)
        return;
    congestion->round_shortest = MIN(congestion->round_shortest, sample);
    if (sent_at < congestion->round_at)
        return;
    end_round(congestion, congestion->round_shortest, unit, now);
    congestion->round_at = now;
    congestion->round_shortest = UINT32_MAX;
}

void congestion_suspected_loss(struct congestion *congestion, uint32_t floor, uint64_t now)
{
    reduce_once(congestion, 5, rtt_has_queue(&congestion->rtt) ? MIN_WINDOW : MAX(floor, MIN_WINDOW), now);
}

void congestion_lost(struct congestion *congestion, uint32_t floor, uint64_t now)
{
    rtt_note_loss(&congestion->rtt, now);
    congestion_suspected_loss(congestion, floor, now);
}

void congestion_marked(struct congestion *congestion, uint64_t now)
{
    reduce_once(congestion, 4, MIN_WINDOW, now);
}
