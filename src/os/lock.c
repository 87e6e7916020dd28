#include "os/lock.h"

#include <errno.h>

#include "os/clock.h"
#include "os/sys.h"

/* Most holders are running on another core, and are done sooner than a sleep would begin. */
enum { SPINS = 1000 };

enum { LONGEST_SLEEP = 1000000 }; /* nanoseconds */

#ifndef NDEBUG
_Thread_local char lock_thread;
#endif

bool lock_await(struct lock *lock, const struct timespec *limit)
{
    for (unsigned i = 0; i < SPINS; i++)
        if (atomic_load_explicit(&lock->state, memory_order_relaxed) == LOCK_FREE && lock_try_for_program(lock))
            return true;

    int saved_errno = errno;
    bool late = false;
    while (!late && atomic_exchange(&lock->state, LOCK_AWAITED) != LOCK_FREE) {
        sys_futex_wait(&lock->state, LOCK_AWAITED, &(struct timespec){.tv_nsec = LONGEST_SLEEP});
        late = clock_real_time_has_passed(limit);
    }
    /* The wake-up that ended the sleep may have been the only one for several waiters. */
    if (late)
        lock_wake(lock);
    errno = saved_errno;
    if (!late)
        LOCK_SET_HOLDER(lock, &lock_thread);
    return !late;
}

void lock_wake(struct lock *lock)
{
    sys_futex_wake(&lock->state, 1);
}
