/* A binary heap of deadlines. A zeroed heap is empty, and a zeroed timer is stopped. */
#pragma once

#include "base/util.h"

struct heap_node {
    uint64_t due;
    size_t position; /* from 1 */
};

struct heap {
    struct heap_node **heap;
    size_t count, capacity;
};

/* Makes room for this many running timers, so that starting one cannot fail. 0 frees the memory. */
bool heap_reserve(struct heap *timers, size_t count);

/* Starts or moves a timer. */
void heap_set(struct heap *timers, struct heap_node *timer, uint64_t due);
void heap_remove(struct heap *timers, struct heap_node *timer);

/* The one that is due first, or NULL. */
static inline struct heap_node *heap_first(const struct heap *timers)
{
    return timers->count ? timers->heap[1] : NULL;
}
