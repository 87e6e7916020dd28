#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

static inline uint64_t clock_read(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* Monotonic nanoseconds. */
static inline uint64_t clock_now(void)
{
    return clock_read(CLOCK_MONOTONIC);
}

/* The same to within about a microsecond, at a third of the cost to a thread that asks all the time. */
static inline uint64_t clock_recent(void)
{
#ifdef __x86_64__
    enum { FRESH_CYCLES = 3000 };
    static _Thread_local uint64_t read_at, reading;
    uint64_t cycles = __builtin_ia32_rdtsc();
    if (cycles - read_at > FRESH_CYCLES) {
        reading = clock_now();
        read_at = cycles;
    }
    return reading;
#else
    return clock_now();
#endif
}

/* For a loop that waits: leaves the core's other hardware thread more room. */
static inline void spin_pause(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static inline struct timespec clock_timespec(uint64_t nanoseconds)
{
    return (struct timespec){(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)};
}

/* The real time after a delay, which is what timed locks take. */
static inline struct timespec clock_real_time_after(uint64_t delay)
{
    return clock_timespec(clock_read(CLOCK_REALTIME) + delay);
}

/* NULL never passes. */
static inline bool clock_real_time_has_passed(const struct timespec *limit)
{
    return limit && clock_read(CLOCK_REALTIME) >= (uint64_t)limit->tv_sec * 1000000000 + (uint64_t)limit->tv_nsec;
}
