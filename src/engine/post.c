/* What one of the program's threads does for the engine when it posts. */
#include "engine/background.h"
#include "engine/predicted.h"
#include "engine/ready.h"
#include "engine/scheduler.h"
#include "engine/timers.h"
#include "engine/write_turns.h"
#include "os/guard.h"

/* Posts this close together are a burst. Its first packets go at once, and later ones wait to share a system call. */
#define BURST_GAP MICROSECONDS(15)
#define MAX_BATCH_DELAY MICROSECONDS(10)
enum { UNBATCHED_POSTS = 2 };

/* After a post that has left packets in a batch. A QP with nothing else under way is waiting for this very message. */
static bool may_stay_batched(struct worker *worker, struct caller *caller, uint64_t now, bool qp_was_busy)
{
    if (now >= caller->last_post + BURST_GAP)
        caller->posts_in_burst = 0;
    caller->posts_in_burst++;
    caller->last_post = now;
    if (caller->posts_in_burst <= UNBATCHED_POSTS || !qp_was_busy || now >= caller->batch_started + MAX_BATCH_DELAY)
        return false;
    if (now == caller->batch_started)
        atomic_store_explicit(&worker->background.last_batch, now, memory_order_relaxed);
    return background_covers_batches(worker, now);
}

static NOINLINE void send_and_unlock(struct engine_qp *eqp, uint32_t count, struct caller *caller)
{
    struct worker *worker = eqp->worker;
    struct qp *qp = &eqp->qp;
    uint64_t now = worker->ops->recent(worker);

    qp_flush_if_failed(qp);
    bool was_busy = qp->sq.posted - qp->sq.oldest > count || qp->service == SERVICE_UD;
    if (!link_has_unflushed(&worker->links))
        caller->batch_started = now;
    enum unsent unsent = qp->responder.acks_owed ? ready_send_reply(eqp, now) : scheduler_request(eqp, now);
    eqp->replies.posted = true;
    timers_update(eqp);
    lock_give(&eqp->lock);

    if (link_has_unflushed(&worker->links)) {
        raise_flag(&worker->needs_rounds);
        if (!may_stay_batched(worker, caller, now, was_busy))
            link_flush(&worker->links);
    }
    if (unsent)
        background_wake_for_work(worker);
}

ALWAYS_INLINE void engine_qp_post_and_unlock(struct engine_qp *eqp, uint32_t count, struct caller *caller)
{
    assert(lock_is_held(&eqp->lock) && count > 0);
    guard_thread();
    raise_flag(&eqp->worker->background.posted);
    write_turns_note_post(eqp);
    qp_post_sends(&eqp->qp, count);
    if (!predicted_send(eqp)) {
        send_and_unlock(eqp, count, caller);
        return;
    }
    eqp->replies.posted = true;
    lock_give(&eqp->lock);
}

NOINLINE void worker_flush_old_batch(struct worker *worker, struct caller *caller)
{
    caller->posts_in_burst = 0;
    if (link_has_unflushed(&worker->links) && worker->ops->recent(worker) >= caller->batch_started + MAX_BATCH_DELAY)
        link_flush(&worker->links);
}
