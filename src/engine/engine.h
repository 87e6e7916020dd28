/*
 * The engine drives the transport and the links. A thread that posts sends for itself, under its QP's lock alone. A
 * thread that polls also receives and runs the timers, if it can get the engine's lock without waiting. That lock is
 * the right to receive; QPs and peers come and go only under it.
 */
#pragma once

#include "engine/scheduler.h"

/* engine.c. These need the control lock, and give 0 or an errno. */

/* Starts the background thread, and watches the interfaces. */
int engine_start(void);
/* Also joins the fabric. */
int engine_join(void);

/* Takes the control lock itself. Nothing watches the interfaces of a forked child until its engine has started. */
void engine_refresh_if_stopped(void);

/* Gives the QP its number. */
int engine_add_qp(struct verbs_qp *vqp);
/* Sends what the QP owes. Afterwards no thread of ours touches it or its buffers. */
void engine_remove_qp(struct verbs_qp *vqp);
/* Needs the control lock or the engine's. */
struct verbs_qp *engine_find_qp(uint32_t number);

/* For a path that is about to be used. Also needs the engine's lock. */
void engine_prepare_path(const struct device *device, const struct path *path);

/* engine_lock.c */

void engine_lock(void);
/* Gives up at `limit`, a real time. */
bool engine_lock_until(const struct timespec *limit);
/* These two let those who are already waiting go first. */
bool engine_try_lock(void);
void engine_lock_last(void);
void engine_release(void);
/* Also sends what was batched meanwhile, and sees that QPs which were held up are looked at. */
void engine_unlock(void);
/* The same, after a change to the set of sockets. */
void engine_unlock_and_wake(void);
/* Releases it in a child. */
void engine_lock_after_fork(void);

/* delivery.c: the links' receivers, with and without the faults and capture of staged.h */

bool engine_receive(struct arrival *arrival, uint64_t now);
bool engine_receive_unstaged(struct arrival *arrival, uint64_t now);

/* progress.c */

/* Lets a locked QP send all that it can, after a change of state. */
void engine_transmit(struct verbs_qp *vqp, uint64_t now);

/* Posts the requests that have been filled in on a locked QP, sends them and unlocks it. */
void engine_post_and_unlock(struct verbs_qp *vqp, uint32_t count);

/* A poll of a completion queue with this count: makes progress if it is empty, and returns whether it is not. */
bool engine_poll(const _Atomic uint32_t *completions);

/* The program may be about to wait for a completion event. */
void engine_expect_sleep(void);

struct round {
    unsigned packets, small_writes;
    bool one_sided; /* a request came that the program will not hear of */
    enum backlog_state backlog;
    uint64_t again_at; /* when a waiting ACK or held packet needs the next round, or NEVER */
};

/* The one in progress, under the engine's lock. */
extern struct round this_round;

static inline void round_note_backlog(enum backlog_state state)
{
    this_round.backlog = MAX(this_round.backlog, state);
}

/*
 * Receives, runs timers and sends, a bounded amount of each. Needs the engine's lock. An ACK may wait `ack_patience`
 * for a reply; with more than 0, somebody must be sure to run the engine again.
 */
struct round engine_run(uint64_t now, uint64_t ack_patience);
