#include "base/heap.h"

#include <stdlib.h>

bool cm_timers_reserve(struct cm_timers *timers, size_t count)
{
    if (count == 0) {
        free(timers->heap);
        *timers = (struct cm_timers){0};
    }
    if (count <= timers->capacity)
        return true;
    struct cm_timer **heap = reallocarray(timers->heap, 2 * count + 1, sizeof(struct cm_timer *));
    if (!heap)
        return false;
    timers->heap = heap;
    timers->capacity = 2 * count;
    return true;
}

static void place(struct cm_timers *timers, struct cm_timer *timer, size_t position)
{
    timers->heap[position] = timer;
    timer->position = position;
}

/* Puts `timer` where it belongs, starting from a hole at `at`. */
static void settle(struct cm_timers *timers, struct cm_timer *timer, size_t at)
{
    for (; at > 1 && timers->heap[at / 2]->due > timer->due; at /= 2)
        place(timers, timers->heap[at / 2], at);
    for (size_t child; (child = 2 * at) <= timers->count; at = child) {
        if (child < timers->count && timers->heap[child + 1]->due < timers->heap[child]->due)
            child++;
        if (timers->heap[child]->due >= timer->due)
            break;
        place(timers, timers->heap[child], at);
    }
    place(timers, timer, at);
}

void cm_timer_start(struct cm_timers *timers, struct cm_timer *timer, uint64_t due)
{
    timer->due = due;
    settle(timers, timer, timer->position ? timer->position : ++timers->count);
}

void cm_timer_stop(struct cm_timers *timers, struct cm_timer *timer)
{
    if (!timer->position)
        return;
    struct cm_timer *last = timers->heap[timers->count--];
    if (last != timer)
        settle(timers, last, timer->position);
    timer->position = 0;
}
