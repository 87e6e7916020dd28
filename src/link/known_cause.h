/*
 * What has been found to keep packets from passing between this process and another address. A QP or a connection that
 * then gets no answer can repeat it. Any thread may call these under any lock; one that finds the table busy gives up.
 */
#pragma once

#include "os/lock.h"
#include "os/log.h"

struct links;

enum { MAX_KNOWN_CAUSES = 16, MAX_AFFECTED_QPS = 256 };

struct known_cause {
    char text[400];
};

/* Zero to begin with. Its lock is only ever tried, so that the data path never waits for it. */
struct known_causes {
    struct lock lock;
    struct log_limit limit;
    struct known_cause_entry {
        struct gid peer;
        uint64_t seen_at; /* 0 in a free entry */
        struct known_cause cause;
    } entries[MAX_KNOWN_CAUSES];
    struct affected_qp {
        uint32_t number;
        struct gid peer;
    } affected[MAX_AFFECTED_QPS];
};

/* Remembers the words for a cause and its cure, and prints them unless they are remembered already. */
void known_cause_report(struct links *links, const struct gid *peer, const char *format, ...)
    __attribute__((cold, format(printf, 3, 4)));

/* Says that what is known of `peer` also holds for one of our QPs, which may know its peer by another address. */
void known_cause_affects(struct links *links, const struct gid *peer, uint32_t qp_number);

/* Finds the latest cause that has shown since `since`, for that address or else for that QP. `qp_number` may be 0. */
bool known_cause_find(struct links *links, const struct gid *peer, uint32_t qp_number, uint64_t since,
                      struct known_cause *found);
