/* An intrusive binary heap of deadlines. A zeroed heap is empty, and a zeroed node is in no heap. */
#pragma once

#include "base/util.h"

struct heap_node {
    uint64_t due;
    size_t position; /* from 1 */
};

struct heap {
    struct heap_node **nodes;
    size_t count, capacity;
};

/* Makes room for this many nodes, so that heap_set cannot fail. 0 frees the memory. */
bool heap_reserve(struct heap *heap, size_t count);

/* Adds or moves a node. */
void heap_set(struct heap *heap, struct heap_node *node, uint64_t due);

/* Does nothing to a node that is in no heap. */
void heap_remove(struct heap *heap, struct heap_node *node);

/* The one that is due first, or NULL. */
static inline struct heap_node *heap_first(const struct heap *heap)
{
    return heap->count ? heap->nodes[1] : NULL;
}

static inline uint64_t heap_first_due(const struct heap *heap)
{
    return heap->count ? heap->nodes[1]->due : NEVER;
}
