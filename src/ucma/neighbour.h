/* Under --adapter, an address is resolved only once its next hop has answered. The control lock covers all of this. */
#pragma once

#include "os/neighbour.h"
#include "ucma/id.h"

/* Calls `done` from the background thread, with 0 or ETIMEDOUT. Returns 0 or an errno. */
int neighbour_await(struct cm_id *id, const struct neighbour_search *search, uint64_t timeout,
                    void (*done)(struct cm_id *id, int error));

bool neighbour_is_awaited(const struct cm_id *id);

/* Does nothing for an ID that is not waiting. */
void neighbour_cancel(const struct cm_id *id);
