#include "engine/yield.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>

#include "engine/thread.h"
#include "os/clock.h"
#include "os/thread.h"
#include "os/wait.h"

#define PATIENCE MICROSECONDS(50)
#define TIME_SLICE MILLISECONDS(1)

/* After this long, yields show whether the core is still taken. */
#define NAPPING_TIME MILLISECONDS(100)

/* A real-time thread that keeps yielding leaves this much of its core to ordinary threads. */
#define REAL_TIME_PAUSE MICROSECONDS(100)
#define PAUSE_INTERVAL MILLISECONDS(1)

/* One slow yield may be the machine's doing. It takes two with few quick ones between. */
enum { SLOW_YIELD = 8, CROWDED = SLOW_YIELD + 1 };

static _Thread_local struct {
    uint64_t idle_since, patience, naps_until, next_pause;
    unsigned crowding;
    bool napped; /* in vain, so that this wait is a long one and yields cost it little */
} poller = {.patience = PATIENCE};

/* A futex. A wake-up that is missed costs one nap. */
static _Atomic uint32_t someone_naps;

/* Returns whether packets ended it. */
static bool nap(uint64_t start, const _Atomic uint32_t *completions)
{
    /* No longer than a yield, since the program may also be waiting for something that we do not see. */
    struct timespec length = clock_timespec(TIME_SLICE);
    int saved_errno = errno;

    someone_naps = true;
    background_listen();
    if (!*completions)
        sys_futex_wait(&someone_naps, true, &length);
    errno = saved_errno;
    return clock_now() < start + TIME_SLICE;
}

void yield_end_naps(void)
{
    if (atomic_load_explicit(&someone_naps, memory_order_relaxed) && atomic_exchange(&someone_naps, false))
        sys_futex_wake(&someone_naps, INT_MAX);
}

void yield_core(void)
{
    uint64_t now = clock_now();

    sched_yield();
    if (now < poller.next_pause)
        return;
    poller.next_pause = now + PAUSE_INTERVAL;
    if (thread_is_real_time())
        wait_idly(REAL_TIME_PAUSE);
}

static void yield(uint64_t now)
{
    yield_core();
    uint64_t taken = clock_now() - now;
    if (taken >= TIME_SLICE) {
        poller.patience = MIN(poller.patience * 2, PATIENCE);
        poller.crowding = MIN(poller.crowding + SLOW_YIELD, CROWDED);
        if (poller.crowding == CROWDED)
            poller.naps_until = now + taken + NAPPING_TIME;
        return;
    }
    poller.crowding -= poller.crowding > 0;
    poller.patience =
        taken < MICROSECONDS(4) ? MIN(poller.patience * 2, 10 * PATIENCE) : MAX(poller.patience / 4, MICROSECONDS(2));
}

void yield_if_idle(uint64_t now, bool idle, const _Atomic uint32_t *completions)
{
    if (!idle || !poller.idle_since) {
        poller.idle_since = idle ? now : 0;
        poller.napped = false;
        return;
    }
    if (now < poller.idle_since + poller.patience)
        return;
    /* A QP that waits to send is part of a stream, which runs best in whole time slices. */
    if (now < poller.naps_until && !poller.napped && backlog_is_empty())
        poller.napped = !nap(now, completions);
    else
        yield(now);
    poller.idle_since = clock_now();
}
