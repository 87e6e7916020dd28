#include "engine/ready.h"

#include "engine/engine.h"
#include "engine/timers.h"

enum { MAX_ACK_PENALTY = 128 };

static struct list attention;

void attention_add(struct queue_pair *pair)
{
    if (pair->attention.linked)
        return;
    list_append(&attention, &pair->attention);
    pair->ack_waits_since = 0;
}

void attention_remove(struct queue_pair *pair)
{
    list_remove(&attention, &pair->attention);
}

/*
 * An ACK costs as much as a small message. If the program has been replying to this QP's messages, the ACK waits to
 * travel with the reply. Each wait in vain is followed by twice as many ACKs that do not wait.
 */
static bool ack_may_wait(struct queue_pair *pair, uint64_t now, uint64_t patience)
{
    const struct responder *responder = &pair->qp.responder;
    bool replied = pair->replies.posted;

    if (responder->acks_owed != 1 || responder->operation != OPERATION_UNKNOWN || pair->qp.state != IBV_QPS_RTS)
        return false;
    if (pair->ack_waits_since && !replied) {
        if (now < pair->ack_waits_since + patience)
            return true;
        pair->replies.skips = pair->replies.penalty = (uint8_t)MIN(pair->replies.penalty * 2 + 1, MAX_ACK_PENALTY);
        return false;
    }
    pair->replies.posted = false;
    if (pair->replies.skips) {
        pair->replies.skips--;
        return false;
    }
    pair->ack_waits_since = now;
    return replied;
}

void attention_serve(uint64_t now, uint64_t ack_patience)
{
    LIST_EACH (struct queue_pair, pair, &attention, attention) {
        lock_take(&pair->lock);
        round_note_backlog(backlog_request(pair, now));
        if (pair->qp.responder.acks_owed && ack_patience && ack_may_wait(pair, now, ack_patience)) {
            this_round.again_at = MIN(this_round.again_at, pair->ack_waits_since + ack_patience);
        } else {
            if (pair->qp.responder.acks_owed || qp_owes_response(&pair->qp))
                round_note_backlog(backlog_respond(pair, true));
            list_remove(&attention, &pair->attention);
        }
        timers_update(pair);
        lock_give(&pair->lock);
    }
}

bool attention_flush(const struct timespec *limit)
{
    LIST_EACH (struct queue_pair, pair, &attention, attention) {
        if (!lock_take_until(&pair->lock, limit))
            return false;
        qp_respond(&pair->qp, true);
        lock_give(&pair->lock);
    }
    return true;
}

/* An adapter's ACK comes before the program's reply. The link keeps that order, and lets the two travel as one. */
enum backlog_state attention_reply(struct queue_pair *pair, uint64_t now)
{
    link_hold_ack(&pair->route);
    enum backlog_state responding = backlog_respond(pair, true);
    enum backlog_state requesting = backlog_request(pair, now);
    link_release_ack(&pair->route, &pair->qp.path);
    pair->replies.penalty /= 2;
    return MAX(responding, requesting);
}

void attention_after_fork(void)
{
    attention = (struct list){0};
}
