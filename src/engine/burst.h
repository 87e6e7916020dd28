/* When a thread's UDP packets leave. Its first posts go at once; later ones in a burst wait to share a system call. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* After a post that has left packets in a batch. `unanswered` says that the QP already had requests under way. */
void burst_note_post(uint64_t now, bool had_unflushed, bool unanswered);

void burst_note_poll(void);
