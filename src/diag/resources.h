/* A device's objects as Linux's resource tracking lists them, for `rdma resource`. */
#pragma once

#include "diag/inspection.h"

struct device;

/* The caller starts it as zeros, and frees `items` even after a failure. */
struct resources {
    struct resource *items;
    size_t count, capacity;
};

/* False if there is no memory. */
bool resources_add(struct resources *list, const struct resource *resource);

/* Adds this process's. False if there is no memory. Needs the control lock. */
bool resources_of_process(struct device *device, struct resources *list);

/*
 * Asks every process of the fabric, this one included, for those of its device on the same interface. It waits for
 * their background threads, so the control lock must not be held. Returns 0 or an errno.
 */
int resources_of_fabric(const struct device *device, struct resources *list);
