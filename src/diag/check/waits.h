/* What this process's threads are waiting for, from /proc. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Whether a thread is asleep in read, poll, select or epoll until this descriptor is readable. */
bool thread_waits_for(pid_t thread, int fd);

/* Some such thread, or 0. */
pid_t thread_that_waits_for(int fd);
