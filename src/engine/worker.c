/* A worker's life and its lock. */
#include "engine/worker.h"

#include "engine/background.h"
#include "engine/last_ack.h"
#include "engine/scheduler.h"
#include "os/thread.h"

static void reset_all_but_links(struct worker *worker, const struct worker_ops *ops)
{
    size_t start = offsetof(struct worker, lock);

    memset((char *)worker + start, 0, sizeof *worker - start);
    worker->ops = ops;
    worker->config = (struct worker_config){0};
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
    assert(lock_is_held(&worker->lock) && !worker->qps.count);
    worker->config = *config;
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

bool worker_lock_until(struct worker *worker, const struct timespec *limit)
{
    /* A handler that ran now would wait for its own thread to go first. */
    defer_signals();
    worker->lock_waiters++;
    bool taken = lock_take_until(&worker->lock, limit);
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
    return !atomic_load_explicit(&worker->lock_waiters, memory_order_relaxed) && lock_try(&worker->lock);
}

void worker_lock_last(struct worker *worker)
{
    while (worker->lock_waiters)
        thread_yield();
    worker_lock(worker);
}

void worker_release(struct worker *worker)
{
    assert(lock_is_held(&worker->lock));
    lock_give(&worker->lock);
}

void worker_unlock(struct worker *worker)
{
    worker_release(worker);
    link_flush(&worker->links);
    if (!scheduler_is_empty(&worker->scheduler))
        background_wake_for_work(worker);
}

void worker_unlock_and_wake(struct worker *worker)
{
    worker_unlock(worker);
    worker->ops->wake(worker);
}

struct engine_qp *worker_find_qp(struct worker *worker, uint32_t number)
{
    return TABLE_FIND(&worker->qps, number, struct engine_qp, by_number);
}

void worker_prepare_path(struct worker *worker, const struct path *path, unsigned scope)
{
    assert(lock_is_held(&worker->lock));
    if (link_prepare(&worker->links, path, scope))
        worker->ops->wake(worker);
}
