/* A binary heap of deadlines. A zeroed heap is empty, and a zeroed timer is stopped. */
#pragma once

#include "base/util.h"

struct cm_timer {
    uint64_t due;
    size_t position; /* from 1 */
};

struct cm_timers {
    struct cm_timer **heap;
    size_t count, capacity;
};

/* Makes room for this many running timers, so that starting one cannot fail. 0 frees the memory. */
bool cm_timers_reserve(struct cm_timers *timers, size_t count);

/* Starts or moves a timer. */
void cm_timer_start(struct cm_timers *timers, struct cm_timer *timer, uint64_t due);
void cm_timer_stop(struct cm_timers *timers, struct cm_timer *timer);

/* The one that is due first, or NULL. */
static inline struct cm_timer *cm_timers_first(const struct cm_timers *timers)
{
    return timers->count ? timers->heap[1] : NULL;
}
