/* A device's objects as Linux's resource tracking lists them, for `rdma resource`. */
#pragma once

#include "diag/inspection.h"

/* The caller starts it as zeros, and frees `items` even after a failure. */
struct resources {
    struct resource *items;
    size_t count, capacity;
};

/* False if there is no memory. */
bool resources_add(struct resources *list, const struct resource *resource);

/*
 * Asks every process of the fabric, this one included, for those of its device on that interface. It waits for
 * their background threads, so the control lock must not be held. Returns 0 or an errno.
 */
int resources_of_fabric(const char *interface, struct resources *list);
