/* Reads one capture, or several as one in the order of their corrected times. */
#pragma once

#include "base/heap.h"
#include "cli/trace/clocks.h"

struct source {
    const char *name; /* safe to print */
    struct capture *capture;

    /* The rest is private. */
    struct record next;
    struct heap_node node;
};

struct merge {
    struct source *sources;
    unsigned count;
    const struct clocks *clocks; /* which have been set; NULL for one capture */

    /* The rest is private. */
    struct heap waiting;
    struct source *taken;
};

/* False when out of memory. */
bool merge_start(struct merge *merge);
void merge_end(struct merge *merge);

/* NULL at the end. The record lasts until the next call. */
const struct record *merge_next(struct merge *merge);
