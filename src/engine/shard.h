/*
 * A worker's QPs are divided into shards, and a QP's number says which is its own (qpn_shard). Shared memory has a ring
 * for each, and the windows and queues of its peers are for one shard each. So a shard's lock alone is the right to
 * take its QPs' packets from shared memory. Threads that poll different shards meet only at an SRQ, when they move a
 * timer, or when they send to QPs in one shard of a peer. UDP, expired timers and the rare packets that touch more need
 * the worker's lock, which is the locks of all the shards in use, in order.
 */
#pragma once

#include "engine/round.h"
#include "engine/wait_queues.h"

enum { RECENT_QPS = 64 };

struct shard {
    _Alignas(128) struct lock lock;
    unsigned index;
    struct list ready;  /* QPs that have received something, and may have something to send */
    struct round round; /* its QPs' part of the one in progress */
    bool was_idle;      /* its last poll took no packet */
    bool runs_alone;    /* the round is this shard's, and the other shards are not locked */
    struct scheduler scheduler;

    /* As in struct poll_state. A stale value costs only time. */
    _Atomic uint64_t last_poll;
    _Atomic bool last_poll_empty, polled;

    struct engine_qp *recent_qps[RECENT_QPS]; /* at their numbers' remainders */

    /* The worker's lock covers these. */
    uint16_t next_serial;
    unsigned qp_count;
};

/* Declares `index` and visits each shard in a mask, in order. */
#define EACH_SHARD(index, mask)                                                                                        \
    for (unsigned index##_left = (mask), index; index##_left && (index = (unsigned)__builtin_ctz(index##_left), true); \
         index##_left &= index##_left - 1)
