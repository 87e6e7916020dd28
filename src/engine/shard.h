/*
 * A worker's QPs are divided into shards, and a QP's number says which is its own (qpn_shard). Shared memory has a ring
 * for each. A shard's lock alone is the right to take the packets that header prediction knows from those rings, so
 * threads that poll different shards share no lock and no cache line. Everything else needs the worker's lock, which is
 * the locks of all the shards in use, taken in order.
 */
#pragma once

#include "base/list.h"
#include "os/lock.h"

enum { RECENT_QPS = 64 };

struct shard {
    _Alignas(128) struct lock lock;
    struct list ready; /* QPs that have received something, and may have something to send */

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
