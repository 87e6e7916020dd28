#pragma once

#include <stdatomic.h>

#include "../support/verbs.h"

/* Each worker has THREADS clients and as many servers. A survivor has one more of each, for other survivors alone. */
enum { WORKERS = 6, SURVIVORS = WORKERS / 2, THREADS = 2 };

/* A packet may then be on its way while both ends are reset. */
extern bool path_delays_packets;

/* In memory that all processes share. */
extern struct tally {
    atomic_ulong sessions, broken_sessions, resets, kills, stops, requests, bytes, steady_steps;
    atomic_bool is_over;
} * tally;

__attribute__((noreturn)) void worker_run(int index);
