/*
 * Programs clean up in signal handlers, where a verb would wait for ever for a lock that the interrupted thread holds.
 * So a signal that comes to such a thread is delivered once it has left its last lock. No system call is made until
 * one does come.
 */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/util.h"

enum { MAX_DEFERRED_SIGNALS = 8 };

/* Only this thread and its handlers touch it, and a handler leaves `depth` as it was. */
extern _Thread_local struct deferred_signals {
    unsigned depth;
    _Atomic unsigned count;
    siginfo_t waiting[MAX_DEFERRED_SIGNALS];
} deferred_signals;

__attribute__((cold, noinline)) void deliver_deferred_signals(void);

/* These nest. */
static ALWAYS_INLINE void defer_signals(void)
{
    deferred_signals.depth++;
    atomic_signal_fence(memory_order_seq_cst);
}

static ALWAYS_INLINE void resume_signals(void)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (--deferred_signals.depth)
        return;
    atomic_signal_fence(memory_order_seq_cst);
    if (__builtin_expect(atomic_load_explicit(&deferred_signals.count, memory_order_relaxed) != 0, 0))
        deliver_deferred_signals();
}

static inline void defer_signals_scope_end(const int *unused)
{
    resume_signals();
}

/* For a verb that must be over before a handler destroys its object. It ends with the enclosing block. */
#define DEFER_SIGNALS_SCOPE()                                                                                          \
    __attribute__((cleanup(defer_signals_scope_end), unused)) const int signals_deferred = (defer_signals(), 0)

/* For a handler. True if the signal has been kept, and will come again. */
bool defer_this_signal(int number, const siginfo_t *info, ucontext_t *context);

/* For a forked child, which had `depth` when it forked. What waits is its parent's. */
void defer_signals_after_fork(unsigned depth);
