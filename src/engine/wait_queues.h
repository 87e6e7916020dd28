/* The send scheduler's state. scheduler.h has its calls. */
#pragma once

#include "base/list.h"
#include "os/lock.h"

enum wait_kind { WAIT_TO_RESPOND, WAIT_TO_PROBE, WAIT_TO_REQUEST, WAIT_TO_GRANT, WAIT_KINDS };

/* Where the QPs of one peer wait their turn to send. */
struct wait_queues {
    struct scheduler *scheduler;
    struct list_node node;
    struct list queues[WAIT_KINDS];
    _Atomic unsigned lengths[WAIT_KINDS]; /* also read without the scheduler's lock */
    _Atomic unsigned cut_runs;            /* QPs that wait to send the rest of a run; likewise */
    enum wait_kind first_kind;            /* served first, so that the kinds take turns at a full link */
    uint32_t first_kind_sent;             /* bytes, since it became the first */
    uint64_t sent_in_place;               /* bytes, since these queues last went behind the other peers' */
};

struct scheduler {
    struct lock lock;
    struct list busy;            /* the wait_queues in which someone waits */
    _Atomic unsigned busy_count; /* also read without the lock, to skip an empty scheduler */
    _Atomic unsigned granters;   /* QPs that wait to grant, whoever their peers are; likewise */
};
