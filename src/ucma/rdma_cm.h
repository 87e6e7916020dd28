/*
 * /dev/infiniband/rdma_cm, as librdmacm uses it. Each open descriptor is an event channel. It is really one end of a
 * socket pair and is recognised by asking the kernel, so it may be duplicated or closed in any way.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Takes open's O_CLOEXEC and O_NONBLOCK. Returns the descriptor, or -1 with errno. */
int rdma_cm_open(int flags);

/* Once after this thread's rdma_cm_open has been failed by a fault, its errno; otherwise 0. */
int rdma_cm_take_injected_error(void);

/* Whether a descriptor is a channel, this process's own or inherited. Async-signal-safe, and keeps errno. */
bool rdma_cm_is_channel(int fd);

/* Whether a write is a command to a channel. Quick and async-signal-safe, unless it is one. */
bool rdma_cm_is_command(int fd, const void *buffer, size_t size);

/* Carries out such a write, and returns as write does. It is a cancellation point only while it waits for an event. */
ssize_t rdma_cm_write(int fd, const void *buffer, size_t size);

/* Closes a channel's descriptor with `close_function`. Its IDs go at once if that was the last. */
int rdma_cm_close(int fd, int (*close_function)(int));
