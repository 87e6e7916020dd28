#include "base/heap.h"

#include <assert.h>
#include <stdlib.h>

bool heap_reserve(struct heap *heap, size_t count)
{
    assert(count >= heap->count);
    if (count == 0) {
        free(heap->nodes);
        *heap = (struct heap){0};
    }
    if (count <= heap->capacity)
        return true;
    struct heap_node **nodes = reallocarray(heap->nodes, 2 * count + 1, sizeof(struct heap_node *));
    if (!nodes)
        return false;
    heap->nodes = nodes;
    heap->capacity = 2 * count;
    return true;
}

static void place(struct heap *heap, struct heap_node *node, size_t position)
{
    heap->nodes[position] = node;
    node->position = position;
}

/* Puts `node` where it belongs, starting from a hole at `at`. */
static void settle(struct heap *heap, struct heap_node *node, size_t at)
{
    for (; at > 1 && heap->nodes[at / 2]->due > node->due; at /= 2)
        place(heap, heap->nodes[at / 2], at);
    for (size_t child; (child = 2 * at) <= heap->count; at = child) {
        if (child < heap->count && heap->nodes[child + 1]->due < heap->nodes[child]->due)
            child++;
        if (heap->nodes[child]->due >= node->due)
            break;
        place(heap, heap->nodes[child], at);
    }
    place(heap, node, at);
}

void heap_set(struct heap *heap, struct heap_node *node, uint64_t due)
{
    node->due = due;
    if (!node->position)
        node->position = ++heap->count;
    assert(heap->count <= heap->capacity);
    settle(heap, node, node->position);
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    if (!node->position)
        return;
    assert(heap->nodes[node->position] == node);
    struct heap_node *last = heap->nodes[heap->count--];
    if (last != node)
        settle(heap, last, node->position);
    node->position = 0;
}
