/* The process's memory mappings, from /proc. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct mapping {
    uintptr_t start, end;
    bool readable, writable, shared;
    uint64_t offset, inode;
};

/*
 * Visits in order those that overlap a range, until `visit` returns true; none without /proc. Returns whether it did.
 * It allocates nothing and takes no lock, so a hook may call it from inside an allocator.
 */
bool mappings_each(uintptr_t start, uintptr_t end, bool (*visit)(const struct mapping *mapping, void *data),
                   void *data);
