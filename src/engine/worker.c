/* A worker's life and its lock. */
#include "engine/worker.h"

#include "engine/background.h"
#include "engine/last_ack.h"
#include "engine/scheduler.h"
#include "os/thread.h"

static void reset_all_but_links(struct worker *worker, const struct worker_ops *ops)
{
    size_t start = offsetof(struct worker, shards);

    memset((char *)worker + start, 0, sizeof *worker - start);
    worker->ops = ops;
    worker->config = (struct worker_config){0};
    worker->shards_in_use = 1;
    worker->needs_rounds = true;
    worker->timers.earliest = NEVER;
    worker->background.hits_needed = IDLE_MIN_HITS;
}

void worker_init(struct worker *worker, const struct worker_ops *ops)
{
    reset_all_but_links(worker, ops);
    links_init(&worker->links, worker_receive);
}

void worker_configure(struct worker *worker, const struct worker_config *config)
{
    assert(worker_is_locked(worker) && !worker->qps.count);
    worker->config = *config;
    worker->config.predicts &= worker->links.count && worker->links.list[0]->ops->peek;
    worker->links.shard_receiver = shard_receive;
    worker->links.before_disconnect = last_acks_collect;
}

void worker_before_fork(struct worker *worker)
{
    worker_lock(worker);
    links_before_fork(&worker->links);
}

/* The child leaves its copies of the parent's memory alone, so that they stay shared. */
void worker_after_fork(struct worker *worker, bool in_child)
{
    links_after_fork(&worker->links, in_child);
    if (in_child)
        reset_all_but_links(worker, worker->ops);
    else
        worker_release(worker);
}

#ifndef NDEBUG
bool worker_is_locked(const struct worker *worker)
{
    EACH_SHARD (i, worker->shards_in_use)
        if (!lock_is_held(&worker->shards[i].lock))
            return false;
    return true;
}
#endif

static unsigned later_shards(const struct worker *worker)
{
    return atomic_load_explicit(&worker->shards_in_use, memory_order_relaxed) & ~1U;
}

/* The first goes last, so that whoever takes it finds the others free. */
static void release_shards(struct worker *worker, unsigned later)
{
    EACH_SHARD (i, later)
        lock_give(&worker->shards[i].lock);
    lock_give(&worker->shards[0].lock);
}

/* With the first shard's lock, which it gives up after a failure. */
static bool lock_later_shards(struct worker *worker, const struct timespec *limit)
{
    unsigned later = later_shards(worker);

    EACH_SHARD (i, later) {
        if (!lock_take_until(&worker->shards[i].lock, limit)) {
            release_shards(worker, later & ((1U << i) - 1));
            return false;
        }
    }
    return true;
}

bool worker_lock_until(struct worker *worker, const struct timespec *limit)
{
    /* A handler that ran now would wait for its own thread to go first. */
    defer_signals();
    worker->lock_waiters++;
    bool taken = lock_take_until(&worker->shards[0].lock, limit) && lock_later_shards(worker, limit);
    worker->lock_waiters--;
    resume_signals();
    return taken;
}

void worker_lock(struct worker *worker)
{
    worker_lock_until(worker, NULL);
}

bool worker_try_lock(struct worker *worker)
{
    unsigned waits = 0;

    if (atomic_load_explicit(&worker->lock_waiters, memory_order_relaxed) || !lock_try(&worker->shards[0].lock))
        return false;
    EACH_SHARD (i, later_shards(worker)) {
        /* Its holder takes a bounded number of packets, and must not come straight back for more. */
        if (!lock_try(&worker->shards[i].lock)) {
            if (!waits++)
                worker->lock_waiters++;
            lock_take(&worker->shards[i].lock);
        }
    }
    if (waits)
        worker->lock_waiters--;
    return true;
}

void worker_lock_last(struct worker *worker)
{
    while (worker->lock_waiters)
        thread_yield();
    worker_lock(worker);
}

void worker_release(struct worker *worker)
{
    assert(worker_is_locked(worker));
    release_shards(worker, later_shards(worker));
}

bool shards_have_waiting_qps(const struct worker *worker, unsigned shards)
{
    EACH_SHARD (i, shards)
        if (!scheduler_is_empty(&worker->shards[i].scheduler))
            return true;
    return false;
}

bool worker_has_waiting_qps(const struct worker *worker)
{
    return !scheduler_is_empty(&worker->scheduler) || shards_have_waiting_qps(worker, worker->shards_in_use);
}

void worker_unlock(struct worker *worker)
{
    worker_release(worker);
    link_flush(&worker->links);
    if (worker_has_waiting_qps(worker))
        background_wake_for_work(worker);
}

void worker_unlock_and_wake(struct worker *worker)
{
    worker_unlock(worker);
    worker->ops->wake(worker);
}

struct shard *worker_use_shard(struct worker *worker, unsigned wanted)
{
    /* The last free numbers would take long to find. */
    unsigned index = worker->shards[wanted].qp_count < QPS_PER_SHARD / 4 * 3 ? wanted : 0;

    assert(worker_is_locked(worker));
    if (!(worker->shards_in_use >> index & 1)) {
        lock_take(&worker->shards[index].lock);
        worker->shards[index].index = index;
        worker->shards_in_use |= 1U << index;
    }
    return &worker->shards[index];
}

bool worker_may_share_events(const struct worker *worker)
{
    return worker->config.predicts && !stage_is_on(&worker->links);
}

struct engine_qp *worker_find_qp(struct worker *worker, uint32_t number)
{
    return TABLE_FIND(&worker->qps, number, struct engine_qp, by_number);
}

void worker_prepare_path(struct worker *worker, const struct path *path, unsigned scope)
{
    assert(worker_is_locked(worker));
    if (link_prepare(&worker->links, path, scope))
        worker->ops->wake(worker);
}
