/* The right to receive. */
#include <sched.h>

#include "engine/thread.h"

static struct lock lock;
/* Threads that take the lock over and over give way to these, which would otherwise never find it free. */
static _Atomic unsigned waiters;

bool engine_lock_until(const struct timespec *limit)
{
    waiters++;
    bool taken = lock_take_until(&lock, limit);
    waiters--;
    return taken;
}

void engine_lock(void)
{
    engine_lock_until(NULL);
}

bool engine_try_lock(void)
{
    return !atomic_load_explicit(&waiters, memory_order_relaxed) && lock_try(&lock);
}

void engine_lock_last(void)
{
    while (waiters)
        sched_yield();
    engine_lock();
}

void engine_release(void)
{
    lock_give(&lock);
}

void engine_unlock(void)
{
    engine_release();
    link_flush();
    if (!backlog_is_empty())
        background_wake_by(0);
}

void engine_unlock_and_wake(void)
{
    engine_unlock();
    background_wake();
}

void engine_lock_after_fork(void)
{
    waiters = 0;
    engine_release();
}
