/* QPs that have more to send than their turn, the link or the window allowed. Each peer serves them in rotation. */
#pragma once

#include "verbs/qp.h"

/* What is left after serving, from the least urgent to the most. */
enum backlog_state {
    BACKLOG_QUIET,     /* nothing, or only what an ACK or a timer will free */
    BACKLOG_LINK_FULL, /* nothing will say when there is room, so look again soon */
    BACKLOG_READY,
};

/*
 * Lets a locked QP send its responses (with an owed ACK if `acknowledge`) or its requests and grants, unless others are
 * ahead of it, and queues it if it has more.
 */
enum backlog_state backlog_respond(struct verbs_qp *vqp, bool acknowledge);
enum backlog_state backlog_request(struct verbs_qp *vqp, uint64_t now);

/* Gives waiting QPs a bounded number of turns. Needs the engine's lock. */
enum backlog_state backlog_serve(uint64_t now);
bool backlog_is_empty(void);

/* Takes a locked QP out of its queues, and has it wait in `room` from now on. Needs the engine's lock. */
void backlog_move(struct verbs_qp *vqp, struct waiting_room *room);

void backlog_after_fork(void);
