#include "engine/ready.h"

#include "engine/engine.h"
#include "engine/timers.h"

enum { MAX_ACK_PENALTY = 128 };

static struct list attention;

void attention_add(struct verbs_qp *vqp)
{
    if (vqp->attention.linked)
        return;
    list_append(&attention, &vqp->attention);
    vqp->ack_waits_since = 0;
}

void attention_remove(struct verbs_qp *vqp)
{
    list_remove(&attention, &vqp->attention);
}

/*
 * An ACK costs as much as a small message. If the program has been replying to this QP's messages, the ACK waits to
 * travel with the reply. Each wait in vain is followed by twice as many ACKs that do not wait.
 */
static bool ack_may_wait(struct verbs_qp *vqp, uint64_t now, uint64_t patience)
{
    const struct responder *responder = &vqp->qp.responder;
    bool replied = vqp->replies.posted;

    if (responder->acks_owed != 1 || responder->operation != OPERATION_UNKNOWN || vqp->qp.state != IBV_QPS_RTS)
        return false;
    if (vqp->ack_waits_since && !replied) {
        if (now < vqp->ack_waits_since + patience)
            return true;
        vqp->replies.skips = vqp->replies.penalty = (uint8_t)MIN(vqp->replies.penalty * 2 + 1, MAX_ACK_PENALTY);
        return false;
    }
    vqp->replies.posted = false;
    if (vqp->replies.skips) {
        vqp->replies.skips--;
        return false;
    }
    vqp->ack_waits_since = now;
    return replied;
}

void attention_serve(uint64_t now, uint64_t ack_patience)
{
    LIST_EACH (struct verbs_qp, vqp, &attention, attention) {
        lock_take(&vqp->lock);
        round_note_backlog(backlog_request(vqp, now));
        if (vqp->qp.responder.acks_owed && ack_patience && ack_may_wait(vqp, now, ack_patience)) {
            this_round.again_at = MIN(this_round.again_at, vqp->ack_waits_since + ack_patience);
        } else {
            if (vqp->qp.responder.acks_owed || qp_owes_response(&vqp->qp))
                round_note_backlog(backlog_respond(vqp, true));
            list_remove(&attention, &vqp->attention);
        }
        timers_update(vqp);
        lock_give(&vqp->lock);
    }
}

bool attention_flush(const struct timespec *limit)
{
    LIST_EACH (struct verbs_qp, vqp, &attention, attention) {
        if (!lock_take_until(&vqp->lock, limit))
            return false;
        qp_respond(&vqp->qp, true);
        lock_give(&vqp->lock);
    }
    return true;
}

/* An adapter's ACK comes before the program's reply. The link keeps that order, and lets the two travel as one. */
enum backlog_state attention_reply(struct verbs_qp *vqp, uint64_t now)
{
    link_hold_ack(&vqp->route);
    enum backlog_state responding = backlog_respond(vqp, true);
    enum backlog_state requesting = backlog_request(vqp, now);
    link_release_ack(&vqp->route, &vqp->qp.path);
    vqp->replies.penalty /= 2;
    return MAX(responding, requesting);
}

void attention_after_fork(void)
{
    attention = (struct list){0};
}
