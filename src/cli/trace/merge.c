#include "cli/trace/merge.h"

static void advance(struct merge *merge, struct source *source)
{
    struct record *record = &source->next;
    unsigned file = (unsigned)(source - merge->sources);

    if (!capture_next(source->capture, record)) {
        heap_remove(&merge->waiting, &source->node);
        return;
    }
    if (merge->clocks) {
        record->frame.file = file + 1;
        record->clock_offset = clocks_offset(merge->clocks, file, record->time);
    }
    /* A corrected time may lie before 1970. Flipping the sign bit keeps the order of signed numbers. */
    heap_set(&merge->waiting, &source->node, (record->time - (uint64_t)record->clock_offset) ^ 1ULL << 63);
}

bool merge_start(struct merge *merge)
{
    if (!heap_reserve(&merge->waiting, merge->count))
        return false;
    for (unsigned i = 0; i < merge->count; i++)
        advance(merge, &merge->sources[i]);
    return true;
}

void merge_end(struct merge *merge)
{
    for (unsigned i = 0; i < merge->count; i++)
        heap_remove(&merge->waiting, &merge->sources[i].node);
    heap_reserve(&merge->waiting, 0);
}

const struct record *merge_next(struct merge *merge)
{
    if (merge->taken)
        advance(merge, merge->taken);
    struct heap_node *first = heap_first(&merge->waiting);
    merge->taken = first ? CONTAINER_OF(first, struct source, node) : NULL;
    return first ? &merge->taken->next : NULL;
}
