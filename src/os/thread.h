/* Starting a thread of the library's own, which should not take after whichever thread of the program starts it. */
#pragma once

/*
 * Starts a detached thread that never ends, and returns 0 or an errno. It has a small stack, and takes no signals but
 * SIGSEGV and SIGBUS. By the time this returns, it has shed a real-time policy and a mask of one core, as far as the
 * kernel allows.
 */
int thread_start(void *(*run)(void *), void *argument);

/* As sched_yield. A real-time thread also sleeps now and then, since its yield never lets an ordinary thread run. */
void thread_yield(void);
