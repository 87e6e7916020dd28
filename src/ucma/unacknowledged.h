/*
 * Explains a call that librdmacm holds up until events have been acknowledged. The device learns of no acknowledgement.
 * But librdmacm waits on a condition variable inside the object that it named to us, and /proc shows where a thread
 * waits. The control lock covers all this.
 */
#pragma once

#include "ucma/id.h"

/* The calling thread is about to be told how many events it must wait for. */
void unacknowledged_destroying(const struct cm_id *id);
void unacknowledged_migrating(const struct cm_id *id);
void unacknowledged_leaving(const struct membership *membership);

uint64_t unacknowledged_deadline(void);
void unacknowledged_review(uint64_t now);

/* For a forked child. */
void unacknowledged_forget(void);
