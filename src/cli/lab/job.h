/*
 * A command that runs on a host as if its caller had run it: with the caller's descriptors, folder, environment,
 * limits and process group.
 */
#pragma once

#include "cli/lab/lab.h"

enum job_flags {
    JOB_FIRST = 1,      /* the lab's own command, whose environment is that of process 1 */
    JOB_FOREGROUND = 2, /* it gets a process group of its own, and the terminal */
};

/* The caller's side. Passes on signals until the command ends, and returns its wait status. */
int job_request(int connection, unsigned host, char **command, enum job_flags flags);

/* Ends this process in the way that the command ended. */
_Noreturn void job_exit(int status);

/* The worker's side, once it is on the host. All signals are blocked. */
_Noreturn void job_serve(int connection, unsigned host);

/* Calls `visit` for each descriptor that a program would inherit. */
void each_inherited_descriptor(void (*visit)(int fd, void *context), void *context);
