#include "engine/ready.h"

#include "engine/scheduler.h"
#include "engine/timers.h"

enum { MAX_ACK_PENALTY = 128 };

void ready_add(struct engine_qp *eqp)
{
    assert(lock_is_held(&eqp->shard->lock));
    if (eqp->ready.linked)
        return;
    list_append(&eqp->shard->ready, &eqp->ready);
    eqp->ack_deferred_at = 0;
}

void ready_remove(struct engine_qp *eqp)
{
    assert(lock_is_held(&eqp->shard->lock));
    list_remove(&eqp->shard->ready, &eqp->ready);
}

/*
 * An ACK costs as much as a small message. If the program has been replying to this QP's messages, the ACK waits to
 * travel with the reply. Waits that get no reply back off exponentially.
 */
static bool defer_ack(struct engine_qp *eqp, uint64_t now, uint64_t delay)
{
    const struct responder *responder = &eqp->qp.responder;
    bool replied = eqp->replies.posted;

    if (!delay || responder->acks_owed != 1 || responder->operation != OPERATION_UNKNOWN ||
        eqp->qp.state != IBV_QPS_RTS || eqp->route.ack_is_urgent)
        return false;
    if (eqp->ack_deferred_at && !replied) {
        if (now < eqp->ack_deferred_at + delay)
            return true;
        eqp->replies.penalty = (uint8_t)MIN(eqp->replies.penalty * 2 + 1, MAX_ACK_PENALTY);
        eqp->replies.skips = eqp->replies.penalty;
        return false;
    }
    eqp->replies.posted = false;
    if (eqp->replies.skips) {
        eqp->replies.skips--;
        return false;
    }
    eqp->ack_deferred_at = now;
    return replied;
}

bool ready_defer_ack(struct engine_qp *eqp, uint64_t delay)
{
    ready_add(eqp);
    if (defer_ack(eqp, eqp->worker->ops->recent(eqp->worker), delay))
        return true;
    ready_remove(eqp);
    return false;
}

void ready_run(struct shard *shard, uint64_t now, uint64_t ack_delay)
{
    struct round *round = &shard->round;

    LIST_EACH (struct engine_qp, eqp, &shard->ready, ready) {
        lock_take(&eqp->lock);
        round_note_unsent(round, scheduler_request(eqp, now));
        if (defer_ack(eqp, now, ack_delay)) {
            round_repeat_by(round, eqp->ack_deferred_at + ack_delay);
        } else {
            if (eqp->qp.responder.acks_owed || qp_owes_response(&eqp->qp))
                round_note_unsent(round, scheduler_respond(eqp));
            ready_remove(eqp);
        }
        timers_update(eqp);
        lock_give(&eqp->lock);
    }
}

bool ready_flush(struct worker *worker, const struct timespec *limit)
{
    EACH_SHARD (i, worker->shards_in_use) {
        LIST_EACH (struct engine_qp, eqp, &worker->shards[i].ready, ready) {
            if (!lock_take_until(&eqp->lock, limit))
                return false;
            qp_respond(&eqp->qp, true);
            lock_give(&eqp->lock);
        }
    }
    return true;
}

/* An adapter's ACK comes before the program's reply. The link keeps that order, and lets the two travel as one. */
enum unsent ready_send_reply(struct engine_qp *eqp, uint64_t now)
{
    link_hold_ack(&eqp->route);
    enum unsent responses = scheduler_respond(eqp);
    enum unsent requests = scheduler_request(eqp, now);
    if (!link_release_ack(&eqp->route, &eqp->qp.path)) {
        /* The link is full, so the ACK is owed again and waits its turn. */
        eqp->counters[COUNTER_SENT_PACKETS]--;
        eqp->qp.responder.acks_owed++;
        responses = scheduler_respond(eqp);
    }
    eqp->replies.penalty /= 2;
    return MAX(responses, requests);
}
