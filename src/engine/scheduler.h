/*
 * The send scheduler. A QP that has more to send than its turn, the link or the window allows waits in its peer's
 * queues. The peers take turns, and so do the QPs of each.
 */
#pragma once

#include "engine/worker.h"

/*
 * Lets a locked QP send its responses and ACK, its probe, or its requests and grants, unless others are ahead of it. It
 * is queued if it has more.
 */
enum unsent scheduler_respond(struct engine_qp *eqp);
enum unsent scheduler_probe(struct engine_qp *eqp);
enum unsent scheduler_request(struct engine_qp *eqp, uint64_t now);

/* Gives waiting QPs a bounded number of turns. Needs the worker's lock, or for a shard's scheduler the shard's. */
enum unsent scheduler_run(struct scheduler *scheduler, uint64_t now);

static inline bool scheduler_is_empty(const struct scheduler *scheduler)
{
    return scheduler->busy_count == 0;
}

/* Takes a locked QP out of its queues, and has it wait in these from now on. Needs the worker's lock. */
void scheduler_move(struct engine_qp *eqp, struct wait_queues *queues);
