/* A worker with a real clock and a real background thread. That thread also serves the control loop (os/control.h). */
#pragma once

#include "engine/worker.h"

struct worker_thread {
    struct worker worker;
    int eventfd; /* wakes the thread; -1 until it has started */

    /* The thread's own. */
    int control_fd;
    uint64_t control_seen_at;
    unsigned control_misses;
};

/* The part of worker_ops that goes with it. */
#define WORKER_THREAD_OPS                                                                                              \
    .now = worker_thread_now, .recent = worker_thread_recent, .wake = worker_thread_wake,                              \
    .yield = worker_thread_yield, .nap = worker_thread_nap

uint64_t worker_thread_now(struct worker *worker);
uint64_t worker_thread_recent(struct worker *worker);
void worker_thread_wake(struct worker *worker);
void worker_thread_yield(struct worker *worker);
void worker_thread_nap(struct worker *worker, uint64_t length);

/* Returns 0, or an errno with the name of the call that failed. The thread never ends. Needs the control lock. */
int worker_thread_start(struct worker_thread *thread, const char **failed_call);
