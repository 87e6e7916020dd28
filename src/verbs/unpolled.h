/*
 * --check: a thread that sleeps on an armed CQ which holds completions. Those raise no event, so a program must poll
 * after it arms. The background thread looks for such a sleeper while any CQ is armed and not empty.
 */
#pragma once

#include "verbs/cq.h"

/* For a new channel: NULL, or memory to be freed. */
struct sleeper *unpolled_new_sleeper(void);

/* These two need the control lock. The first sets `cq->unpolled` if the CQ is to be followed. */
void unpolled_follow(struct cq *cq);
void unpolled_forget(struct cq *cq);

/* For a CQ that is followed, under its lock. It has just been armed, or a poll has taken completions. */
void unpolled_note_arm(struct cq *cq);
void unpolled_note_poll(struct cq *cq);

/* Around the wait in ibv_get_cq_event. `cq` is the one that has the event, or NULL. */
void unpolled_note_sleep(struct sleeper *sleeper);
void unpolled_note_wake(struct sleeper *sleeper, struct ibv_cq *cq);
