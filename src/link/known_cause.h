/*
 * What has been found to keep packets from passing between this process and another address. A QP or a connection that
 * then gets no answer can repeat it. Any thread may call these under any lock; one that finds the table busy gives up.
 */
#pragma once

#include "wire/path.h"

struct known_cause {
    char text[400];
};

/* Remembers the words for a cause and its cure, and prints them unless they are remembered already. */
void known_cause_report(const struct gid *peer, const char *format, ...) __attribute__((cold, format(printf, 2, 3)));

/* Says that what is known of `peer` also holds for one of our QPs, which may know its peer by another address. */
void known_cause_affects(const struct gid *peer, uint32_t qp_number);

/* Finds the latest cause that has shown since `since`, for that address or else for that QP. `qp_number` may be 0. */
bool known_cause_find(const struct gid *peer, uint32_t qp_number, uint64_t since, struct known_cause *found);
