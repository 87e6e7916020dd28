/*
 * The messages of a job. After LAB_RUN the caller sends a struct job with a file of strings: the folder, the command
 * and the environment. Then comes an int for each descriptor, which is its number, and a -1. After that each int from
 * the caller is a signal, and the worker's one int is the wait status.
 */
#pragma once

#include <signal.h>
#include <sys/resource.h>

#include "cli/lab/job.h"

struct job {
    enum job_flags flags;
    unsigned word_count;
    bool may_search_folder;
    pid_t group;
    mode_t umask;
    sigset_t blocked, ignored;
    struct rlimit limits[RLIM_NLIMITS];
};
