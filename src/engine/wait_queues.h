/* The send scheduler's state. scheduler.h has its calls. */
#pragma once

#include "base/list.h"
#include "os/lock.h"

enum wait_kind { WAIT_TO_RESPOND, WAIT_TO_REQUEST, WAIT_TO_GRANT, WAIT_KINDS };

/* Where QPs wait their turn to send: those of one peer, or those that wait for the TID budget. */
struct wait_queues {
    struct list_node node;
    struct list queues[WAIT_KINDS];
    _Atomic unsigned lengths[WAIT_KINDS]; /* also read without the scheduler's lock */
    _Atomic unsigned cut_runs;            /* QPs that wait to send the rest of a run; likewise */
};

struct scheduler {
    struct lock lock;
    struct list busy;            /* the wait_queues in which someone waits */
    _Atomic unsigned busy_count; /* also read without the lock, to skip an empty scheduler */
    struct wait_queues grants;   /* all QPs grant TID data out of one budget, whoever their peers are */
};
