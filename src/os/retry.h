/* Background work that failed for a reason that may pass, and that no later call of the program would repeat. */
#pragma once

#include "base/list.h"

struct retry {
    void (*again)(void); /* called with the control lock held */
    struct list_node node;
};

/* All need the control lock. The first takes a timer ahead of any shortage; without one nothing is retried. */
void retry_prepare(void);
/* Has `again` called once after a pause. */
void retry_later(struct retry *retry);
/* The same if `error` is an errno that tells of a shortage. */
void retry_if_short(struct retry *retry, int error);

/* Whether an errno tells of too few descriptors, or too little memory. Needs no lock. */
bool is_shortage(int error);
