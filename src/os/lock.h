/*
 * A mutex for the data path: one atomic instruction to take it, a plain store to give it, and a futex when it is
 * contended. So giving it is a release, and no fence. Zero is free.
 *
 * A thread that holds or awaits one defers the program's signal handlers.
 */
#pragma once

#include <assert.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include "base/util.h"
#include "os/defer_signals.h"

struct lock {
    _Atomic uint32_t state;
#ifndef NDEBUG
    const char *_Atomic holder; /* that thread's `lock_thread` */
#endif
};

#ifdef NDEBUG
#define LOCK_SET_HOLDER(lock, thread) ((void)0)
#else
#define LOCK_SET_HOLDER(lock, thread) atomic_store_explicit(&(lock)->holder, thread, memory_order_relaxed)

/* Its address stands for the calling thread. */
extern _Thread_local char lock_thread;

/* For assertions only. Relaxed is enough, since no other thread stores this thread's address. */
static inline bool lock_is_held(const struct lock *lock)
{
    return atomic_load_explicit(&lock->holder, memory_order_relaxed) == &lock_thread;
}
#endif

enum { LOCK_FREE, LOCK_HELD, LOCK_AWAITED };

NOINLINE void lock_wake(struct lock *lock);
/* The slow part of taking a lock. */
NOINLINE bool lock_await(struct lock *lock, const struct timespec *limit);

/* These three are for a lock that is held while the program's own code runs. Any thread may give it. */
static ALWAYS_INLINE bool lock_try_for_program(struct lock *lock)
{
    uint32_t expected = LOCK_FREE;
    if (!atomic_compare_exchange_strong(&lock->state, &expected, LOCK_HELD))
        return false;
    LOCK_SET_HOLDER(lock, &lock_thread);
    return true;
}

static ALWAYS_INLINE void lock_take_for_program(struct lock *lock)
{
    if (__builtin_expect(!lock_try_for_program(lock), 0))
        lock_await(lock, NULL);
}

/* A waiter that falls asleep between the load and the store is not woken, and so lock_await never sleeps for long. */
static ALWAYS_INLINE void lock_give_for_program(struct lock *lock)
{
    uint32_t state = atomic_load_explicit(&lock->state, memory_order_relaxed);

    LOCK_SET_HOLDER(lock, NULL);
    atomic_store_explicit(&lock->state, LOCK_FREE, memory_order_release);
    if (__builtin_expect(state == LOCK_AWAITED, 0))
        lock_wake(lock);
}

/* The same, for a thread that defers signals already and will until it has given the lock. */
static ALWAYS_INLINE bool lock_try_nested(struct lock *lock)
{
    assert(deferred_signals.depth > 0);
    return lock_try_for_program(lock);
}

static ALWAYS_INLINE void lock_take_nested(struct lock *lock)
{
    assert(deferred_signals.depth > 0);
    lock_take_for_program(lock);
}

static ALWAYS_INLINE void lock_give_nested(struct lock *lock)
{
    lock_give_for_program(lock);
}

static ALWAYS_INLINE bool lock_try(struct lock *lock)
{
    defer_signals();
    if (lock_try_for_program(lock))
        return true;
    resume_signals();
    return false;
}

static ALWAYS_INLINE void lock_take(struct lock *lock)
{
    defer_signals();
    lock_take_for_program(lock);
}

/* Waits until `limit`, a real time, or for ever if that is NULL. Returns whether the lock was taken. */
static inline bool lock_take_until(struct lock *lock, const struct timespec *limit)
{
    defer_signals();
    if (lock_try_for_program(lock) || lock_await(lock, limit))
        return true;
    resume_signals();
    return false;
}

static ALWAYS_INLINE void lock_give(struct lock *lock)
{
    lock_give_for_program(lock);
    resume_signals();
}

/* For a forked child, in which the holder does not exist. */
static inline void lock_reset(struct lock *lock)
{
    LOCK_SET_HOLDER(lock, NULL);
    lock->state = LOCK_FREE;
}
