/* What one of the program's threads does for the engine when it posts or polls. */
#include "engine/background.h"
#include "engine/ready.h"
#include "engine/scheduler.h"
#include "engine/timers.h"
#include "os/guard.h"

/* How long an ACK waits for a reply to carry it, if the program goes on polling. */
#define ACK_DELAY MICROSECONDS(10)

/* Posts this close together are a burst. Its first packets go at once, and later ones wait to share a system call. */
#define BURST_GAP MICROSECONDS(15)
#define MAX_BATCH_DELAY MICROSECONDS(30)
enum { UNBATCHED_POSTS = 2 };

/* A round that took more packets than this has lasted long enough to need a fresh reading of the clock. */
enum { SHORT_ROUND = 4 };

/* Most calls find the flag set, and so leave its cache line shared. */
static void raise_flag(_Atomic bool *flag)
{
    if (!atomic_load_explicit(flag, memory_order_relaxed))
        atomic_store_explicit(flag, true, memory_order_relaxed);
}

/* After a post that has left packets in a batch. A QP with nothing else under way is waiting for this very message. */
static bool may_stay_batched(struct worker *worker, struct caller *caller, uint64_t now, bool qp_was_busy)
{
    if (now >= caller->last_post + BURST_GAP)
        caller->posts_in_burst = 0;
    caller->posts_in_burst++;
    caller->last_post = now;
    return caller->posts_in_burst > UNBATCHED_POSTS && qp_was_busy && now < caller->batch_started + MAX_BATCH_DELAY &&
           background_covers_batches(worker, now);
}

void engine_qp_post_and_unlock(struct engine_qp *eqp, uint32_t count, struct caller *caller)
{
    struct worker *worker = eqp->worker;
    struct qp *qp = &eqp->qp;
    uint64_t now = worker->ops->recent(worker);
    bool was_busy = qp->sq.oldest != qp->sq.posted || qp->service == SERVICE_UD;

    assert(lock_is_held(&eqp->lock) && count > 0);
    if (!link_has_unflushed(&worker->links))
        caller->batch_started = now;
    guard_thread();
    qp_post_sends(qp, count);
    enum unsent unsent = qp->responder.acks_owed ? ready_send_reply(eqp, now) : scheduler_request(eqp, now);
    eqp->replies.posted = true;
    timers_update(eqp);
    lock_give(&eqp->lock);

    if (link_has_unflushed(&worker->links) && !may_stay_batched(worker, caller, now, was_busy))
        link_flush(&worker->links);
    raise_flag(&worker->background.posted);
    if (unsent)
        background_wake_for_work(worker);
}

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

static void publish_poll(struct worker *worker, const struct idle_input *input, bool found)
{
    struct background *background = &worker->background;
    bool was_long = input->round.packets > SHORT_ROUND || input->round.unsent;

    raise_flag(&background->polled);
    atomic_store_explicit(&background->last_poll, was_long ? worker_now(worker) : input->now, memory_order_relaxed);
    atomic_store_explicit(&background->last_poll_empty, !found, memory_order_relaxed);
}

static void poll_empty_queue(struct worker *worker, const _Atomic uint32_t *completions, struct caller *caller)
{
    struct idle_input input = {.event = IDLE_POLL, .now = worker->ops->recent(worker), .round = EMPTY_ROUND};

    link_flush(&worker->links);
    guard_thread();
    bool runs = worker_try_lock(worker);
    if (runs)
        input.round = worker_run(worker, input.now, background_stands_by(worker) ? ACK_DELAY : 0);

    /* Before the release, which may hand our core to a background thread that would think the polling had stopped. */
    bool found = has_any(completions);
    publish_poll(worker, &input, found);
    input.polls = background_poll_state(worker);
    input.polls.last_poll_empty = !found;
    input.qps_are_waiting = !scheduler_is_empty(&worker->scheduler);
    struct idle_decision decision = idle_decide(&caller->idle, &input);
    background_store_hits(worker, input.polls.hits, decision.polls.hits);
    if (decision.wake_thread)
        background_wake_for_work(worker);
    if (runs)
        worker_release(worker);
    if (decision.action != IDLE_CONTINUE)
        give_up_core(worker, caller, &decision, input.now, completions);
}

bool worker_poll(struct worker *worker, const _Atomic uint32_t *completions, struct caller *caller)
{
    caller->posts_in_burst = 0;
    if (!has_any(completions))
        poll_empty_queue(worker, completions, caller);
    else if (link_has_unflushed(&worker->links) &&
             worker->ops->recent(worker) >= caller->batch_started + MAX_BATCH_DELAY)
        link_flush(&worker->links);
    /* Read again, since a yield may have been long. With a stale "empty", a program could see a later event first. */
    return has_any(completions);
}

void worker_expect_sleep(struct worker *worker)
{
    link_flush(&worker->links);
    background_listen(worker);
}
