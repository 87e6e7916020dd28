#include "engine/background.h"
#include "engine/hold.h"
#include "engine/last_ack.h"
#include "engine/ready.h"
#include "engine/scheduler.h"
#include "engine/timers.h"
#include "os/clock.h"

/* What is still unread may be the very answer that a timer waits for, so timers give way to packets for this long. */
#define MAX_TIMER_DELAY MILLISECONDS(1)

static bool timers_are_due(const struct worker *worker, uint64_t now)
{
    uint64_t earliest = worker->timers.earliest;
    return now >= earliest && (!worker->round.packets || now >= earliest + MAX_TIMER_DELAY);
}

static struct round finish_round(struct worker *worker, uint64_t now, uint64_t ack_delay)
{
    struct round *round = &worker->round;

    if (worker->last_acks.first)
        last_acks_deliver(worker, now);
    EACH_SHARD (i, worker->shards_in_use)
        ready_run(&worker->shards[i], now, ack_delay, round);
    if (timers_are_due(worker, now))
        timers_run(worker, now);
    if (!scheduler_is_empty(&worker->scheduler))
        round_note_unsent(round, scheduler_run(&worker->scheduler, now));
    link_flush(&worker->links);
    if (round->packets)
        background_end_naps(worker);
    bool needs_rounds = !worker->config.predicts || worker->holders.first || link_is_polled(&worker->links, now);
    if (needs_rounds != worker->needs_rounds)
        worker->needs_rounds = needs_rounds;
    return *round;
}

struct round worker_run(struct worker *worker, uint64_t now, uint64_t ack_delay)
{
    assert(worker_is_locked(worker));
    worker->round = EMPTY_ROUND;
    if (worker->holders.first)
        hold_run(worker, now);
    worker->round.packets += link_receive(&worker->links, now);
    return finish_round(worker, now, ack_delay);
}

void worker_drain(struct worker *worker)
{
    uint64_t now = worker_now(worker);

    assert(worker_is_locked(worker));
    link_flush_all(&worker->links, NULL);
    worker->round = EMPTY_ROUND;
    hold_run(worker, now);
    worker->round.packets += link_drain(&worker->links, now);
    background_take_over(worker, finish_round(worker, now, 0));
}

void worker_flush(struct worker *worker, const struct timespec *limit)
{
    if (!worker_lock_until(worker, limit))
        return;
    /* If this runs out of time, a TX queue's lock is not to be had, and sending an ACK would wait for it for ever. */
    link_flush_all(&worker->links, limit);
    if (!clock_real_time_has_passed(limit) && ready_flush(worker, limit))
        link_flush_all(&worker->links, limit);
    worker_release(worker);
}
