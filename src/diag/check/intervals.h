/* An intrusive tree of address ranges, which may overlap. A zeroed tree is empty. Nothing here allocates. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct interval {
    uint64_t start, end; /* not empty, and constant while it is in a tree */
    uint64_t subtree_end;
    struct interval *left, *right;
};

struct intervals {
    struct interval *root;
};

void intervals_add(struct intervals *tree, struct interval *interval);
/* Does nothing to one that is not in the tree. */
void intervals_remove(struct intervals *tree, struct interval *interval);

/*
 * Visits those that overlap a range, highest start first, until `visit` returns true, and returns that one or NULL.
 * Without `visit` it returns the first. `visit` must not change this tree.
 */
typedef bool interval_visitor(struct interval *interval, void *data);
struct interval *intervals_find(const struct intervals *tree, uint64_t start, uint64_t end, interval_visitor *visit,
                                void *data);
