/* What one of the program's threads does for the engine when it polls, or is about to sleep. */
#include "engine/background.h"
#include "engine/predicted.h"
#include "engine/scheduler.h"
#include "engine/write_turns.h"
#include "os/guard.h"

/* How long an ACK waits for a reply to carry it, if the program goes on polling. */
#define ACK_DELAY MICROSECONDS(10)

/* A round that took more packets than this has lasted long enough to need a fresh reading of the clock. */
enum { SHORT_ROUND = 4 };

/* One poll in this many looks at the clock and the other shards, even if each finds a completion at once. */
enum { SHORT_POLLS = 64 };

/* Long enough for a peer that has to be woken. The count ends a wait in the simulator, whose clock stands still. */
#define MAX_WRITE_WAIT MICROSECONDS(50)
enum { MAX_WRITE_WAIT_POLLS = 1000, MAX_WAIT_SKIPS = 256 };

static bool has_any(const _Atomic uint32_t *completions)
{
    return atomic_load_explicit(completions, memory_order_relaxed);
}

static void nap(struct worker *worker, uint64_t length, const _Atomic uint32_t *completions)
{
    worker->background.someone_naps = true;
    background_listen(worker);
    if (!*completions)
        worker->ops->nap(worker, length);
}

static void give_up_core(struct worker *worker, struct caller *caller, const struct idle_decision *decision,
                         uint64_t now, const _Atomic uint32_t *completions)
{
    struct idle_input input = {.event = IDLE_YIELDED, .started = now};

    if (decision->action == IDLE_NAP) {
        input.event = IDLE_NAPPED;
        nap(worker, decision->until - now, completions);
    } else {
        worker->ops->yield(worker);
    }
    input.now = worker_now(worker);
    idle_decide(&caller->idle, &input);
}

static void publish_poll(struct worker *worker, struct shard *shard, const struct idle_input *input, bool found)
{
    bool was_long = input->round.packets > SHORT_ROUND || input->round.unsent;

    raise_flag(&shard->polled);
    atomic_store_explicit(&shard->last_poll, was_long ? worker_now(worker) : input->now, memory_order_relaxed);
    atomic_store_explicit(&shard->last_poll_empty, !found, memory_order_relaxed);
}

static bool needs_rounds(const struct worker *worker)
{
    return atomic_load_explicit(&worker->needs_rounds, memory_order_relaxed) || !scheduler_is_empty(&worker->scheduler);
}

/* Takes a shard's packets if its lock is free, and adds to the round. False if the worker's round is needed. */
static ALWAYS_INLINE bool poll_shard(struct worker *worker, struct shard *shard, uint64_t ack_delay,
                                     struct round *round)
{
    unsigned packets = round->packets;

    if (atomic_load_explicit(&worker->lock_waiters, memory_order_relaxed) || !lock_try_nested(&shard->lock))
        return true;
    bool is_done = worker->config.predicts && !stage_is_on(&worker->links);
    if (likely(is_done)) {
        /* What an earlier poll has left in the ready list waits for a reply, and may have waited long enough. */
        const struct list_node *was_ready = shard->ready.first;
        if (unlikely(!predicted_receive(worker, shard, ack_delay, round) || was_ready ||
                     !scheduler_is_empty(&shard->scheduler))) {
            bool needs_worker = false;
            round_add(round,
                      shard_run(worker, shard->index, background_stands_by(worker) ? ack_delay : 0, &needs_worker));
            is_done = !needs_worker;
        }
        shard->was_idle = round->packets == packets;
    }
    lock_give_nested(&shard->lock);
    return is_done;
}

/* One copy of that, for the callers that are in no hurry. */
static NOINLINE bool run_shard(struct worker *worker, unsigned index, uint64_t ack_delay, struct round *round)
{
    return poll_shard(worker, &worker->shards[index], ack_delay, round);
}

/*
 * A program may be waiting for a QP of another CQ, so a poll also serves the shards that no other thread polls. Returns
 * those and `own`, without the lowest of `own`, which the caller has just polled.
 */
static unsigned claim_shards(struct worker *worker, unsigned own, const struct caller *caller)
{
    unsigned served = 0;

    EACH_SHARD (i, atomic_load_explicit(&worker->shards_in_use, memory_order_relaxed)) {
        const struct caller *poller = atomic_load_explicit(&worker->pollers[i], memory_order_relaxed);
        if (own >> i & 1 && poller != caller)
            atomic_store_explicit(&worker->pollers[i], caller, memory_order_relaxed);
        else if (poller && poller != caller)
            continue;
        served |= 1U << i;
    }
    return served & ~(own & -own);
}

static bool run_shards(struct worker *worker, unsigned shards, struct round *round)
{
    bool is_done = true;

    EACH_SHARD (i, shards)
        is_done &= run_shard(worker, i, ACK_DELAY, round);
    return is_done;
}

/* `round` has what the first of the shards gave. */
static NOINLINE void finish_poll(struct worker *worker, unsigned shards, const _Atomic uint32_t *completions,
                                 struct caller *caller, struct round round)
{
    struct idle_input input = {.event = IDLE_POLL, .now = worker->ops->recent(worker), .round = round};
    unsigned others = claim_shards(worker, shards, caller);

    caller->posts_in_burst = 0;
    link_flush(&worker->links);
    bool wants_round = caller->wants_round || needs_rounds(worker) || input.now >= worker->timers.earliest ||
                       !run_shards(worker, others, &input.round);
    bool runs = wants_round && worker_try_lock(worker);
    if (runs)
        round_add(&input.round, worker_run(worker, input.now, background_stands_by(worker) ? ACK_DELAY : 0));
    else if (wants_round)
        run_shards(worker, shards | others, &input.round);
    if (!runs && input.round.packets)
        background_end_naps(worker);

    /* Before the release, which may hand our core to a background thread that would think the polling had stopped. */
    bool found = has_any(completions);
    publish_poll(worker, &worker->shards[__builtin_ctz(shards)], &input, found);
    input.polls = background_poll_state(worker);
    input.polls.last_poll_empty = !found;
    input.qps_are_waiting = !scheduler_is_empty(&worker->scheduler) ||
                            !scheduler_is_empty(&worker->shards[__builtin_ctz(shards)].scheduler);
    struct idle_decision decision = idle_decide(&caller->idle, &input);
    background_store_hits(worker, input.polls.hits, decision.polls.hits);
    if (decision.wake_thread)
        background_wake_for_work(worker);
    if (runs)
        worker_release(worker);
    /* A long wait may be for a shard whose poller has stopped. And only in a round do shards take turns to send. */
    caller->wants_round = decision.action != IDLE_CONTINUE || shards_have_waiting_qps(worker, others);
    if (decision.action != IDLE_CONTINUE)
        give_up_core(worker, caller, &decision, input.now, completions);
}

static ALWAYS_INLINE bool poll_queue(struct worker *worker, unsigned shards, const _Atomic uint32_t *completions,
                                     struct caller *caller)
{
    if (has_any(completions)) {
        if (atomic_load_explicit(&worker->needs_rounds, memory_order_relaxed))
            worker_flush_old_batch(worker, caller);
        return true;
    }
    struct shard *first = &worker->shards[__builtin_ctz(shards)];
    struct round round = EMPTY_ROUND;

    /* Otherwise GCC works the address out again at each use. */
    __asm__("" : "+r"(first));
    guard_thread();
    if (unlikely(caller->wants_round) || !poll_shard(worker, first, ACK_DELAY, &round)) {
        caller->wants_round = true;
    } else if (has_any(completions) && background_has_enough_hits(worker) && !round_leaves_work(&round) &&
               !needs_rounds(worker) && ++caller->short_polls % SHORT_POLLS) {
        /* The idle policy would decide nothing for such a poll, and would note only this. */
        atomic_store_explicit(&first->polled, true, memory_order_relaxed);
        atomic_store_explicit(&first->last_poll_empty, false, memory_order_relaxed);
        caller->idle.idle_since = 0;
        return true;
    }
    finish_poll(worker, shards, completions, caller, round);
    /* Read again, since a yield may have been long. With a stale "empty", a program could see a later event first. */
    return has_any(completions);
}

static bool poll_until_write(struct worker *worker, unsigned shards, struct caller *caller)
{
    static const _Atomic uint32_t none;
    uint64_t until = worker->ops->recent(worker) + MAX_WRITE_WAIT;

    guard_thread();
    for (unsigned i = 0; i < MAX_WRITE_WAIT_POLLS && worker->ops->recent(worker) < until; i++) {
        caller->idle.idle_since = 0;
        struct round round = EMPTY_ROUND;
        caller->wants_round |= !run_shard(worker, (unsigned)__builtin_ctz(shards), ACK_DELAY, &round);
        finish_poll(worker, shards, &none, caller, round);
        if (!write_turns_await_reply(worker, shards))
            return true;
    }
    return false;
}

/* Waits that get no reply back off exponentially. */
static NOINLINE void await_write(struct worker *worker, unsigned shards, struct caller *caller)
{
    if (caller->wait_skips) {
        caller->wait_skips--;
    } else if (poll_until_write(worker, shards, caller)) {
        caller->wait_penalty = 0;
        return;
    } else {
        caller->wait_skips = caller->wait_penalty;
        caller->wait_penalty = MIN(caller->wait_penalty * 2 + 1, MAX_WAIT_SKIPS);
        background_listen(worker);
    }
    worker->shards_awaiting_write &= ~shards;
}

ALWAYS_INLINE bool worker_poll(struct worker *worker, unsigned shards, const _Atomic uint32_t *completions,
                               struct caller *caller)
{
    if (!poll_queue(worker, shards, completions, caller))
        return false;
    if (write_turns_await_reply(worker, shards))
        await_write(worker, shards, caller);
    return true;
}

void worker_catch_up(struct worker *worker)
{
    struct round round = EMPTY_ROUND;
    bool is_done = true;

    guard_thread();
    EACH_SHARD (i, worker->shards_in_use) {
        unsigned packets = round.packets;
        is_done &= run_shard(worker, i, 0, &round);
        /* The first poll after a silence takes only one. */
        if (round.packets > packets)
            is_done &= run_shard(worker, i, 0, &round);
    }
    if ((!is_done || !scheduler_is_empty(&worker->scheduler)) && worker_try_lock(worker)) {
        round_add(&round, worker_run(worker, worker->ops->recent(worker), 0));
        worker_release(worker);
    }
    background_take_over(worker, round);
}

void worker_expect_sleep(struct worker *worker, struct caller *caller)
{
    caller->idle.idle_since = 0;
    link_flush(&worker->links);
    background_listen(worker);
}
