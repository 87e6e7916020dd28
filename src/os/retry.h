/* Background work that failed for want of descriptors or memory, and that no later call of the program would repeat. */
#pragma once

#include "wire/list.h"

struct retry {
    void (*again)(void); /* called with the control lock held */
    struct list_node node;
};

/* Both need the control lock. The first takes a timer ahead of any shortage; without one nothing is retried. */
void retry_prepare(void);
/* Has `again` called once after a pause, if `error` is an errno that tells of a shortage. */
void retry_if_short(struct retry *retry, int error);
