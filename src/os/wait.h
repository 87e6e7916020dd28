/* Waiting, without being a cancellation point. */
#pragma once

#include "base/util.h"
#include "os/clock.h"
#include "os/sys.h"

/*
 * Polls until a descriptor is ready, whatever signals come. False if none is ready after the deadline, which may be
 * NEVER. That last look is for a process that spent the time stopped in a debugger.
 */
static inline bool wait_until(uint64_t deadline, struct pollfd *fds, nfds_t count)
{
    uint64_t now;

    do {
        now = MIN(clock_now(), deadline);
        struct timespec left = clock_timespec(deadline - now);
        if (sys_ppoll(fds, count, deadline == NEVER ? NULL : &left) > 0)
            return true;
    } while (now < deadline);
    return false;
}

static inline bool wait_for(int fd, short events, uint64_t deadline)
{
    return wait_until(deadline, &(struct pollfd){.fd = fd, .events = events}, 1);
}

static inline void wait_idly(uint64_t duration)
{
    wait_until(clock_now() + duration, NULL, 0);
}
