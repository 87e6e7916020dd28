/*
 * Programs that WRITE to each other in turn often poll for their own completion, and then watch memory for the reply.
 * If the ACK comes alone, the reply would find nobody polling, and wait for the background thread. So on a QP that has
 * been taking turns, the poll that has such a completion first waits a moment for the reply.
 */
#pragma once

#include "engine/worker.h"

/* Posts and WRITEs from the peer, one after the other. `eqp->write_turns` counts them, and is odd after a post. */
enum { MIN_WRITE_TURNS = 8 };

/* These three are for a locked QP. */

static inline void write_turns_note_post(struct engine_qp *eqp)
{
    eqp->write_turns = eqp->write_turns & 1 ? 1 : eqp->write_turns + 1;
}

static inline void write_turns_note_write(struct engine_qp *eqp)
{
    _Atomic unsigned *awaiting = &eqp->worker->shards_awaiting_write;

    eqp->write_turns = eqp->write_turns & 1 ? eqp->write_turns + 1 : 0;
    if (unlikely(atomic_load_explicit(awaiting, memory_order_relaxed)))
        *awaiting &= ~(1U << qpn_shard(eqp->qp.number));
}

/* After an ACK that no request came with. */
static inline void write_turns_note_ack(struct engine_qp *eqp)
{
    if (unlikely(eqp->write_turns > MIN_WRITE_TURNS) && eqp->write_turns & 1 && eqp->qp.sq.oldest == eqp->qp.sq.posted)
        eqp->worker->shards_awaiting_write |= 1U << qpn_shard(eqp->qp.number);
}

static inline bool write_turns_await_reply(const struct worker *worker, unsigned shards)
{
    return unlikely(atomic_load_explicit(&worker->shards_awaiting_write, memory_order_relaxed) & shards);
}
