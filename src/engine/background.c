#include "engine/background.h"

#include <limits.h>

#include "os/sys.h"

/* This thread's deferred ACK waits longer than a poller's, since the program has yet to get the core back. */
#define ACK_DELAY MICROSECONDS(60)

/* A program that left a batch behind and then did not poll or post for this long may leave none for a while. */
#define BATCH_ABANDONED MICROSECONDS(125)
#define BATCH_BAN MILLISECONDS(20)

#define LOAD(field) atomic_load_explicit(&worker->background.field, memory_order_relaxed)

struct poll_state background_poll_state(const struct worker *worker)
{
    return (struct poll_state){.standing_by = LOAD(standing_by), .hits = LOAD(hits), .hits_needed = LOAD(hits_needed)};
}

/* Adds the shards' part to the state, and leaves a shard that nobody has polled to any poller. */
static void collect_polls(struct worker *worker, struct poll_state *polls)
{
    EACH_SHARD (i, worker->shards_in_use) {
        struct shard *shard = &worker->shards[i];
        if (shard->last_poll >= polls->last_poll) {
            polls->last_poll = shard->last_poll;
            polls->last_poll_empty = shard->last_poll_empty;
        }
        if (atomic_exchange(&shard->polled, false))
            polls->polled = true;
        else if (worker->pollers[i])
            worker->pollers[i] = NULL;
    }
}

void background_store_hits(struct worker *worker, unsigned before, unsigned after)
{
    if (after != before)
        atomic_compare_exchange_strong(&worker->background.hits, &before, after);
}

struct idle_decision background_run(struct worker *worker)
{
    struct background *background = &worker->background;
    struct idle_input input = {.event = IDLE_BACKGROUND_ROUND, .started = worker_now(worker)};

    background->work_pending = false;
    input.round = worker_run(worker, input.started, ACK_DELAY);
    input.now = worker->ops->recent(worker);
    input.polls = background_poll_state(worker);
    collect_polls(worker, &input.polls);
    input.polls.took_event = atomic_exchange(&background->took_event, false);
    input.polls.posted = atomic_exchange(&background->posted, false);
    struct idle_decision decision = idle_decide(&background->idle, &input);
    background_store_hits(worker, input.polls.hits, decision.polls.hits);
    background->hits_needed = decision.polls.hits_needed;
    background->standing_by = decision.polls.standing_by;
    worker->links.event_slots.has_lease = decision.polls.has_lease;
    uint64_t tidy_at = link_tidy(&worker->links, input.now);
    if (decision.action == IDLE_SLEEP)
        decision.until = MIN(decision.until, tidy_at);

    /* This comes after the store to `standing_by`, to catch the packets of a poster that saw it true. */
    if (input.polls.standing_by && link_flush_all(&worker->links, NULL) &&
        input.started >= MAX(input.polls.last_poll, LOAD(last_batch)) + BATCH_ABANDONED)
        background->batches_banned_until = input.started + BATCH_BAN;
    return decision;
}

uint64_t background_begin_sleep(struct worker *worker, uint64_t until)
{
    struct background *background = &worker->background;

    assert(worker_is_locked(worker));
    if (background->standing_by) {
        background->wakes_at = until;
        return background->hits < background->hits_needed ? 0 : until;
    }
    until = MIN(until, worker->timers.earliest);
    background->wakes_at = until;
    return worker->timers.earliest < until || background->work_pending ? 0 : until;
}

void background_end_sleep(struct worker *worker)
{
    worker->background.wakes_at = 0;
}

/* Only the first of several callers makes the system call. */
static void wake_if_asleep(struct worker *worker)
{
    if (atomic_exchange(&worker->background.wakes_at, 0))
        worker->ops->wake(worker);
}

void background_wake_by(struct worker *worker, uint64_t deadline)
{
    if (deadline < worker->background.wakes_at && !worker->background.standing_by)
        wake_if_asleep(worker);
}

void background_wake_for_work(struct worker *worker)
{
    if (!worker->background.work_pending)
        worker->background.work_pending = true;
    background_wake_by(worker, 0);
}

void background_take_over(struct worker *worker, struct round round)
{
    if (round_leaves_work(&round))
        background_wake_for_work(worker);
}

void background_note_event(struct worker *worker)
{
    raise_flag(&worker->background.took_event);
}

/* The thread stores `has_lease` and then loads `must_check`, so that one of us sees the other. */
void background_check_notices(struct worker *worker)
{
    struct event_slots *slots = &worker->links.event_slots;

    if (!slots->must_check && !atomic_exchange(&slots->must_check, true) && !slots->has_lease)
        background_wake_for_work(worker);
}

void background_listen(struct worker *worker)
{
    if (worker->background.hits)
        worker->background.hits = 0;
    if (worker->background.standing_by)
        wake_if_asleep(worker);
}

bool background_covers_batches(const struct worker *worker, uint64_t now)
{
    /* The packets must be seen by a thread whose end of the stand-by we do not see. */
    atomic_thread_fence(memory_order_seq_cst);
    return worker->background.standing_by && now >= LOAD(batches_banned_until);
}

void background_end_naps(struct worker *worker)
{
    if (LOAD(someone_naps) && atomic_exchange(&worker->background.someone_naps, false))
        sys_futex_wake(&worker->background.someone_naps, INT_MAX);
}
