/* A mutex for the data path: one inline atomic instruction each way, and a futex when it is contended. Zero is free. */
#pragma once

#include <assert.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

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

/* Waits until `limit`, a real time, or for ever if that is NULL. Returns whether the lock was taken. */
bool lock_take_until(struct lock *lock, const struct timespec *limit);
__attribute__((cold)) void lock_wake(struct lock *lock);

static inline bool lock_try(struct lock *lock)
{
    uint32_t expected = LOCK_FREE;
    if (!atomic_compare_exchange_strong(&lock->state, &expected, LOCK_HELD))
        return false;
    LOCK_SET_HOLDER(lock, &lock_thread);
    return true;
}

static inline void lock_take(struct lock *lock)
{
    if (__builtin_expect(!lock_try(lock), 0))
        lock_take_until(lock, NULL);
}

static inline void lock_give(struct lock *lock)
{
    LOCK_SET_HOLDER(lock, NULL);
    if (__builtin_expect(atomic_exchange(&lock->state, LOCK_FREE) == LOCK_AWAITED, 0))
        lock_wake(lock);
}

/* For a lock that is held while the program's own code runs. Signals are not deferred, and any thread may give it. */
static inline void lock_take_for_program(struct lock *lock)
{
    lock_take(lock);
}

static inline void lock_give_for_program(struct lock *lock)
{
    lock_give(lock);
}

/* For a forked child, in which the holder does not exist. */
static inline void lock_reset(struct lock *lock)
{
    LOCK_SET_HOLDER(lock, NULL);
    lock->state = LOCK_FREE;
}
