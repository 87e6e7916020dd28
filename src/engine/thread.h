/*
 * The background thread, which serves a process that makes no calls. It has two ways of sleeping. While it listens,
 * every packet wakes it. While the program polls, it stands by instead: packets do not wake it, and it looks in at
 * least once a millisecond, to find whether the program has stopped and to send what was left waiting.
 */
#pragma once

#include "engine/engine.h"

/* Returns 0 or an errno. Needs the control lock. */
int background_start(void);
void background_after_fork(void);

void background_wake(void);

/* Sees that the engine runs again by about this time, which is 0 or that of a timer. */
void background_wake_by(uint64_t deadline);

/* Ends a stand-by. */
void background_listen(void);

/* Whether it will look in by itself, so that an ACK may wait. Stable under the engine's lock. */
bool background_stands_by(void);

/* Whether packets may be left in a batch. Ask after adding them. */
bool background_covers_batches(uint64_t now);

/* Called after each poll of an empty queue, and each post. */
void background_note_poll(uint64_t now, const struct round *round, bool found);
void background_note_post(enum backlog_state state);
