/* Linux's rules for the memory that it pins for an adapter. --adapter enforces them, and --check reports a breach. */
#pragma once

#include "transport/key.h"

/*
 * Checks a registration, and counts its pages against RLIMIT_MEMLOCK. `iova` is the one that the program gave. Returns
 * 0 or an errno that has been explained. `charged` gets what to pass to memlock_release.
 */
int pinning_register(const char *verb, const struct grant *grant, uint64_t iova, size_t *charged);

/* Counts a queue's ring, for an adapter that pins those. Returns 0 or an errno that has been explained. */
int memlock_charge(size_t bytes, const char *verb);
void memlock_release(size_t bytes);
/* Undoes a release, whatever the limit. */
void memlock_restore(size_t bytes);

/* A forked child starts with nothing pinned. */
void memlock_after_fork(void);

/* Faults pages in. Returns 0 or an errno. */
int pinning_populate(uintptr_t address, size_t length, bool writable);
