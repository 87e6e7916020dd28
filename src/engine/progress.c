/* The data path: what posting and polling threads, and the background thread, do for the QPs. */
#include "diag/explain.h"
#include "diag/observe.h"
#include "engine/burst.h"
#include "engine/engine.h"
#include "engine/ready.h"
#include "engine/thread.h"
#include "engine/timers.h"
#include "engine/yield.h"
#include "link/fault/stage.h"
#include "os/clock.h"
#include "os/guard.h"

/* How long an ACK waits for a reply to carry it, if the program goes on polling. */
#define ACK_PATIENCE MICROSECONDS(10)
#define FLUSH_PATIENCE MILLISECONDS(200)
#define DRAIN_PATIENCE MILLISECONDS(2000)

enum { TIMERS_PER_ROUND = 64 };

struct round this_round;

void engine_transmit(struct verbs_qp *vqp, uint64_t now)
{
    qp_probe(&vqp->qp, now);
    round_note_backlog(backlog_request(vqp, now));
    round_note_backlog(backlog_respond(vqp, true));
    timers_update(vqp);
}

static void run_timers(uint64_t now)
{
    struct verbs_qp *vqp;

    for (unsigned i = 0; i < TIMERS_PER_ROUND && (vqp = timers_take_due(now)); i++) {
        lock_take(&vqp->lock);
        vqp->armed_for = NEVER;
        if (now >= qp_deadline(&vqp->qp)) {
            qp_expire(&vqp->qp, now);
            engine_transmit(vqp, now);
        }
        explain_review(vqp, now);
        timers_update(vqp);
        lock_give(&vqp->lock);
    }
}

struct round engine_run(uint64_t now, uint64_t ack_patience)
{
    this_round = (struct round){.again_at = NEVER};
    this_round.packets = link_receive(now);
    attention_serve(now, ack_patience);
    /* What is still unread may be the very answer that a timer waits for, so timers yield to it for a while. */
    if (now >= timers_earliest() && (!this_round.packets || now >= timers_earliest() + MILLISECONDS(1)))
        run_timers(now);
    if (!backlog_is_empty())
        round_note_backlog(backlog_serve(now));
    link_flush();
    if (this_round.packets)
        yield_end_naps();
    return this_round;
}

bool engine_poll(const _Atomic uint32_t *completions)
{
    burst_note_poll();
    if (atomic_load_explicit(completions, memory_order_relaxed))
        return true;

    uint64_t now = clock_recent();
    struct round round = {.again_at = NEVER};
    link_flush();
    guard_thread();
    bool runs = engine_try_lock();
    if (runs)
        round = engine_run(now, background_stands_by() ? ACK_PATIENCE : 0);
    bool found = atomic_load_explicit(completions, memory_order_relaxed);
    /* Before the release, which may hand our core to a background thread that would think the polling had stopped. */
    background_note_poll(now, &round, found);
    if (runs)
        engine_release();
    yield_if_idle(now, !found && !round.packets && round.backlog != BACKLOG_READY, completions);
    /* That may have yielded for long. With a stale "empty", a program would meet a later event before these. */
    return atomic_load_explicit(completions, memory_order_relaxed);
}

void engine_expect_sleep(void)
{
    link_flush();
    background_listen();
}

void engine_post_and_unlock(struct verbs_qp *vqp, uint32_t count)
{
    struct qp *qp = &vqp->qp;

    if (count == 0) {
        lock_give(&vqp->lock);
        return;
    }
    if (vqp->observed)
        observe_posts(vqp, count);
    uint64_t now = clock_recent();
    bool had_unflushed = link_has_unflushed(), unanswered = qp->sq.oldest != qp->sq.posted || qp->service == SERVICE_UD;
    guard_thread();
    qp_post_sends(qp, count);
    enum backlog_state state = qp->responder.acks_owed ? attention_reply(vqp, now) : backlog_request(vqp, now);
    vqp->replies.posted = true;
    timers_update(vqp);
    lock_give(&vqp->lock);

    if (link_has_unflushed())
        burst_note_post(now, had_unflushed, unanswered);
    background_note_post(state);
}

/* This may interrupt the very thread that holds a lock, from a signal handler, so it does not wait for ever. */
void device_flush(void)
{
    GUARD_SCOPE();
    struct timespec limit = clock_timespec(clock_read(CLOCK_REALTIME) + FLUSH_PATIENCE);

    if (!engine_lock_until(&limit))
        return;
    if (attention_flush(&limit))
        link_flush_all(&limit);
    engine_release();
}

void device_drain(void)
{
    struct timespec limit = clock_timespec(clock_read(CLOCK_REALTIME) + DRAIN_PATIENCE);
    stage_drain(&limit);
}
