/*
 * Programs clean up in signal handlers, where a verb would wait for ever for a lock that the interrupted thread holds.
 * So a signal that comes to such a thread is delivered once it has left its last lock. No system call is made until
 * one does come.
 */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Only this thread and its handlers touch it, and a handler leaves `depth` as it was. */
extern _Thread_local struct deferred_signals {
    unsigned depth;
    _Atomic uint64_t blocked; /* bit N - 1 for each signal N that waits */
} deferred_signals;

__attribute__((cold)) void deliver_deferred_signals(void);

/* These nest. */
static inline void defer_signals(void)
{
    deferred_signals.depth++;
    atomic_signal_fence(memory_order_seq_cst);
}

static inline void resume_signals(void)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (--deferred_signals.depth)
        return;
    atomic_signal_fence(memory_order_seq_cst);
    if (__builtin_expect(atomic_load_explicit(&deferred_signals.blocked, memory_order_relaxed) != 0, 0))
        deliver_deferred_signals();
}

static inline void defer_signals_scope_end(const int *unused)
{
    resume_signals();
}

/* For a verb that must be over before a handler destroys its object. It ends with the enclosing block. */
#define DEFER_SIGNALS_SCOPE()                                                                                          \
    __attribute__((cleanup(defer_signals_scope_end), unused)) const int signals_deferred = (defer_signals(), 0)

/* For a handler. True if the signal has been queued again, and stays blocked after the return until resume_signals. */
bool defer_this_signal(int number, siginfo_t *info, ucontext_t *context);
