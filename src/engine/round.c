#include "engine/background.h"
#include "engine/hold.h"
#include "engine/last_ack.h"
#include "engine/predicted.h"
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

static void run_scheduler(struct scheduler *scheduler, struct round *round, uint64_t now)
{
    if (!scheduler_is_empty(scheduler))
        round_note_unsent(round, scheduler_run(scheduler, now));
}

/* Shards may wait for room in the same ring, so they take turns to be first. */
static void finish_shards(struct worker *worker, uint64_t now)
{
    unsigned first = worker->first_shard, in_use = worker->shards_in_use;
    bool has_sent = false;

    EACH_SHARD (place, (in_use << SHARDS | in_use) >> first & ((1U << SHARDS) - 1)) {
        unsigned index = (first + place) % SHARDS;
        struct shard *shard = &worker->shards[index];
        run_scheduler(&shard->scheduler, &shard->round, now);
        round_add(&worker->round, shard->round);
        if (shard->round.queues_moved && !has_sent)
            worker->first_shard = (index + 1) % SHARDS;
        has_sent |= shard->round.queues_moved;
    }
}

static void start_round(struct worker *worker)
{
    worker->round = EMPTY_ROUND;
    EACH_SHARD (i, worker->shards_in_use)
        worker->shards[i].round = EMPTY_ROUND;
}

static struct round finish_round(struct worker *worker, uint64_t now, uint64_t ack_delay)
{
    struct round *round = &worker->round;

    if (worker->last_acks.first)
        last_acks_deliver(worker, now);
    EACH_SHARD (i, worker->shards_in_use)
        ready_run(&worker->shards[i], now, ack_delay);
    if (timers_are_due(worker, now))
        timers_run(worker, now);
    run_scheduler(&worker->scheduler, round, now);
    finish_shards(worker, now);
    link_flush(&worker->links);
    if (round->packets)
        background_end_naps(worker);
    bool needs_rounds = !worker->config.predicts || worker->holders.first || link_is_polled(&worker->links, now);
    if (needs_rounds != worker->needs_rounds)
        worker->needs_rounds = needs_rounds;
    return *round;
}

/*
 * The fast path for a program that makes no calls, such as the target of a stream of WRITEs. Returns whether it took
 * packets and refused none.
 */
static bool receive_predicted(struct worker *worker, uint64_t ack_delay)
{
    bool is_done = true;

    EACH_SHARD (i, worker->shards_in_use) {
        struct shard *shard = &worker->shards[i];
        shard->was_idle = false;
        is_done &= predicted_receive(worker, shard, ack_delay, &worker->round);
    }
    return is_done && worker->round.packets;
}

struct round worker_run(struct worker *worker, uint64_t now, uint64_t ack_delay)
{
    assert(worker_is_locked(worker));
    start_round(worker);
    if (worker->holders.first)
        hold_run(worker, now);
    worker->links.rings_had_turn =
        worker->config.predicts && !stage_is_on(&worker->links) && receive_predicted(worker, ack_delay);
    worker->round.packets += link_receive(&worker->links, now);
    return finish_round(worker, now, ack_delay);
}

struct round shard_run(struct worker *worker, unsigned index, uint64_t ack_delay, bool *needs_worker)
{
    struct shard *shard = &worker->shards[index];
    uint64_t now = worker->ops->recent(worker);

    assert(lock_is_held(&shard->lock) && !stage_is_on(&worker->links));
    shard->round = EMPTY_ROUND;
    shard->runs_alone = true;
    shard->round.packets = link_receive_shard(&worker->links, index, needs_worker, now);
    ready_run(shard, now, ack_delay);
    run_scheduler(&shard->scheduler, &shard->round, now);
    shard->runs_alone = false;
    link_flush(&worker->links);
    return shard->round;
}

void worker_drain(struct worker *worker)
{
    uint64_t now = worker_now(worker);

    assert(worker_is_locked(worker));
    link_flush_all(&worker->links, NULL);
    start_round(worker);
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
