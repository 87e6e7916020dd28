#include "base/heap.h"

#include <stdlib.h>

bool heap_reserve(struct heap *timers, size_t count)
{
    if (count == 0) {
        free(timers->heap);
        *timers = (struct heap){0};
    }
    if (count <= timers->capacity)
        return true;
    struct heap_node **heap = reallocarray(timers->heap, 2 * count + 1, sizeof(struct heap_node *));
    if (!heap)
        return false;
    timers->heap = heap;
    timers->capacity = 2 * count;
    return true;
}

static void place(struct heap *timers, struct heap_node *timer, size_t position)
{
    timers->heap[position] = timer;
    timer->position = position;
}

/* Puts `timer` where it belongs, starting from a hole at `at`. */
static void settle(struct heap *timers, struct heap_node *timer, size_t at)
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

void heap_set(struct heap *timers, struct heap_node *timer, uint64_t due)
{
    timer->due = due;
    settle(timers, timer, timer->position ? timer->position : ++timers->count);
}

void heap_remove(struct heap *timers, struct heap_node *timer)
{
    if (!timer->position)
        return;
    struct heap_node *last = timers->heap[timers->count--];
    if (last != timer)
        settle(timers, last, timer->position);
    timer->position = 0;
}
