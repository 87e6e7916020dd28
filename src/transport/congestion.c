/* The window keeps the queue on the path short, and gives way to loss and marks. docs/congestion.md has the rules. */
#include "transport/congestion.h"

#include "wire/packet.h"

enum {
    MIN_WINDOW = MAX_MTU,
    GSO_BATCH_PAYLOAD = 60 << 10,
    CAUTIOUS_WINDOW = 256 << 10,
};

/* A run leaves in one burst, which should not be a queue by itself. */
#define MAX_RUN_TIME MICROSECONDS(500)
/* The engine looks at a waiting QP at least every 2 ms. */
#define PACING_CREDIT MILLISECONDS(2)
/* How long a receiver may go without reading its socket. */
#define RECEIVER_PAUSE MILLISECONDS(8)
/* Longer than a time slice, so that some sample in it has had both ends running. */
#define MIN_ROUND MILLISECONDS(16)

/* Trimming aims a sixteenth of the round trip below the limit. */
enum { TRIM_MARGIN = 16 };

/* Of a path on which other traffic keeps a queue. Two that ask for less than half each let it drain. */
#define FAIR_SHARE 0.45
enum { MAX_SHARE_STEP = 3, SETTLED_ROUND_TRIPS = 12 };
/* TCP overflows a deep queue every few seconds. A window that was held for that long after each loss would never grow.
 */
#define MAX_HOLD_AFTER_LOSS MILLISECONDS(1000)

void congestion_init(struct congestion *congestion, const struct path_traits *traits)
{
    uint32_t capacity = MAX(traits->capacity, MIN_WINDOW);

    *congestion = (struct congestion){.window = traits->is_lossless ? capacity : MIN(capacity, INITIAL_WINDOW),
                                      .capacity = capacity,
                                      .adapts = !traits->is_lossless};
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

/* Answers come in bunches, and a window that went in one burst would be a queue. The pace leaves room to grow. */
void congestion_pace(struct congestion *congestion, uint32_t sent, uint64_t now)
{
    if (!rtt_is_long(&congestion->rtt) || !congestion->adapts)
        return;
    uint64_t from = MAX(atomic_load_explicit(&congestion->paced_until, memory_order_relaxed), now - PACING_CREDIT);
    uint64_t time = (uint64_t)rtt_of_path(&congestion->rtt) * sent / congestion_window(congestion);

    atomic_store_explicit(&congestion->paced_until, from + time / 5 * 4, memory_order_relaxed);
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

static bool is_below_share(const struct congestion *congestion)
{
    return congestion->queue == QUEUE_SHARED && congestion_window(congestion) < congestion->shared_window;
}

/*
 * A smaller window can take the queue just under the limit while other traffic still keeps most of it, and there the
 * window hardly grows. So the limit is lower until our share has been measured and reached: halfway to where a queue of
 * our own would have fallen.
 */
static bool shows_queue(const struct congestion *congestion, uint64_t round_trip)
{
    uint64_t allowed = rtt_with_short_queue(&congestion->rtt);

    if (congestion->queue == QUEUE_TRIMMED)
        allowed -= allowed / TRIM_MARGIN / 2;
    else if (congestion->queue == QUEUE_HALVED || is_below_share(congestion))
        allowed = (congestion->rtt.shortest + allowed) / 2;
    return round_trip > allowed;
}

/* How much the window grows in a round trip. */
static uint64_t growth(const struct congestion *congestion, uint32_t unit)
{
    uint64_t window = congestion_window(congestion), from = congestion->lost_from, latest = congestion->latest_rtt;
    uint64_t allowed = rtt_with_short_queue(&congestion->rtt);

    if (shows_queue(congestion, latest))
        return is_below_share(congestion) ? window / (from ? 4 : 1) : 0;
    /* It is slowest near the size at which packets were lost. */
    if (from)
        return MAX((window > from ? window - from : from - window) / 4, MAX(window / 64, unit));
    if (congestion->reduced_at)
        return MAX(MIN(window * (allowed - latest) / MAX(2 * latest, 1), window), unit);
    /* A queue shows only a round trip later, when the window has grown twice more. */
    if (!rtt_is_long(&congestion->rtt) || window < CAUTIOUS_WINDOW)
        return window;
    return MAX(window * 3 / 8 * (allowed - latest) / (allowed - congestion->rtt.shortest), unit);
}

static void restart_round(struct congestion *congestion, uint64_t now)
{
    congestion->changed_at = now;
    congestion->round_at = 0;
}

void congestion_acknowledged(struct congestion *congestion, uint64_t bytes, uint32_t unit, uint64_t now)
{
    uint32_t window = congestion_window(congestion);

    congestion->rtt.answered_at = now;
    if (!congestion->adapts)
        return;
    /* A window that is not used says nothing about the path. */
    uint32_t in_flight = (uint32_t)atomic_load_explicit(&congestion->in_flight, memory_order_relaxed);
    congestion->most_in_flight = MAX(congestion->most_in_flight, in_flight);
    if (window / 2 > congestion->most_in_flight || window == largest_window(congestion))
        return;
    bool is_reaching_share = is_below_share(congestion) && shows_queue(congestion, congestion->latest_rtt);
    uint64_t more = DIV_ROUND_UP(MIN(bytes, window) * growth(congestion, unit), window);
    set_window(congestion, window + more);
    /* The next test needs a round trip that was measured with the whole of this window. */
    if (more && is_reaching_share)
        restart_round(congestion, now);
}

static void reduce(struct congestion *congestion, uint64_t to, uint32_t floor, uint64_t now)
{
    congestion->reduced_at = now;
    restart_round(congestion, now);
    congestion->most_in_flight = 0;
    set_window(congestion, MIN(MAX(to, floor), congestion_window(congestion)));
}

/* Signals that come within one round trip count once. A queue that has overflowed takes longer to drain. */
static void reduce_for_loss(struct congestion *congestion, unsigned eighths, uint32_t floor, uint64_t now)
{
    uint32_t window = congestion_window(congestion);
    uint64_t round_trip = MAX(rtt_smoothed(&congestion->rtt), congestion->latest_rtt);

    if (!congestion->adapts || window <= floor)
        return;
    if (congestion->lost_from && now < congestion->reduced_at + round_trip * (rtt_has_queue(&congestion->rtt) ? 3 : 1))
        return;
    congestion->lost_from = window;
    /* Where the queue is full, a larger share is to be had only by others' losses. */
    if (congestion->queue != QUEUE_NONE) {
        congestion->queue = QUEUE_SHARED;
        congestion->shared_window = window / 8 * 7;
        congestion->shared_until = now + MIN(SETTLED_ROUND_TRIPS * round_trip, MAX_HOLD_AFTER_LOSS);
    }
    reduce(congestion, (uint64_t)window / 8 * eighths, floor, now);
}

/*
 * Our part of the path before the window was halved. Halving stops our sending until the excess has been answered.
 * Other traffic keeps as many bytes queued as it did, so the queue falls by what we would have put in it in that pause.
 */
static double measured_share(const struct congestion *congestion, uint32_t round_trip)
{
    double before = congestion->halved_rtt, fall = before - round_trip;
    double pause = before * (1 - (double)congestion_window(congestion) / congestion->halved_window);

    return fall > 0 ? fall / MAX(MIN(pause, before - congestion->rtt.shortest), fall) : 0;
}

static void share_queue(struct congestion *congestion, uint32_t round_trip, uint32_t floor, uint64_t now)
{
    double factor = FAIR_SHARE / MAX(measured_share(congestion, round_trip), FAIR_SHARE / MAX_SHARE_STEP);

    /* The test needs a window that can be halved. */
    if (congestion->halved_window < 2 * floor)
        factor = 2.0 * floor / congestion->halved_window;
    bool is_settled = factor > 0.75 && factor < 1.5;

    congestion->queue = QUEUE_SHARED;
    congestion->shared_window = (uint32_t)MIN(congestion->halved_window * factor, MAX_WINDOW);
    congestion->shared_until = now + (is_settled ? SETTLED_ROUND_TRIPS * (uint64_t)round_trip : 0);
}

/* A queue that is our own goes when the window is trimmed to fit. If it stays, halving shows how much is ours. */
static void answer_queue(struct congestion *congestion, uint32_t round_trip, uint32_t floor, uint64_t now)
{
    uint64_t window = congestion_window(congestion);
    uint64_t fitting = window * rtt_with_short_queue(&congestion->rtt) / round_trip;

    switch (congestion->queue) {
    case QUEUE_NONE:
        congestion->queue = QUEUE_TRIMMED;
        congestion->lost_from = 0;
        reduce(congestion, MAX(fitting - fitting / TRIM_MARGIN, window / 2), floor, now);
        break;
    case QUEUE_HALVED:
        share_queue(congestion, round_trip, floor, now);
        break;
    case QUEUE_SHARED:
        if (now < congestion->shared_until)
            break;
        __attribute__((fallthrough));
    case QUEUE_TRIMMED:
        congestion->queue = QUEUE_HALVED;
        congestion->halved_window = (uint32_t)window;
        congestion->halved_rtt = round_trip;
        congestion->lost_from = 0;
        reduce(congestion, window / 2, floor, now);
    }
}

/* One late sample may be a peer that was not running, so a round has at least two in a row, unless it is a test. */
static bool round_is_over(const struct congestion *congestion, uint64_t sent_at, uint64_t now)
{
    if (congestion->queue == QUEUE_HALVED)
        return now >= congestion->reduced_at + MIN_ROUND;
    return sent_at >= congestion->round_at && now >= congestion->round_at + MIN_ROUND;
}

void congestion_measured(struct congestion *congestion, uint64_t sent_at, unsigned flaws, uint32_t unit, uint64_t now)
{
    uint32_t sample = rtt_measure(&congestion->rtt, sent_at, flaws, now);

    if (flaws & SAMPLE_MAY_BE_SHORT || (flaws && rtt_lost_lately(&congestion->rtt, now)))
        return;
    congestion->latest_rtt = sample;
    if (sent_at < congestion->changed_at)
        return;
    congestion->round_shortest = congestion->round_at ? MIN(congestion->round_shortest, sample) : sample;
    if (!congestion->round_at)
        congestion->round_at = now;
    if (!round_is_over(congestion, sent_at, now))
        return;

    uint32_t round_trip = congestion->round_shortest;
    congestion->round_at = now;
    congestion->round_shortest = sample;
    if (!shows_queue(congestion, round_trip)) {
        congestion->queue = QUEUE_NONE;
        return;
    }
    if (congestion->adapts)
        answer_queue(congestion, round_trip, MAX(2 * (unit + ACK_CHARGE), MIN_WINDOW), now);
}

void congestion_suspected_loss(struct congestion *congestion, uint32_t floor, uint64_t now)
{
    reduce_for_loss(congestion, 5, rtt_has_queue(&congestion->rtt) ? MIN_WINDOW : MAX(floor, MIN_WINDOW), now);
}

void congestion_lost(struct congestion *congestion, uint32_t floor, uint64_t now)
{
    rtt_note_loss(&congestion->rtt, now);
    congestion_suspected_loss(congestion, floor, now);
}

void congestion_marked(struct congestion *congestion, uint64_t now)
{
    reduce_for_loss(congestion, 4, MIN_WINDOW, now);
}
