/*
 * System calls made directly. Unlike libc's wrappers they are no cancellation points, and the hooks on those wrappers
 * (ours, librspreload's, a sanitizer's) miss them. Each returns -1 and sets errno on failure.
 */
#pragma once

#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/system_call.h"

static inline ssize_t sys_read(int fd, void *buffer, size_t size)
{
    return syscall(SYS_read, fd, buffer, size);
}

static inline ssize_t sys_write(int fd, const void *buffer, size_t size)
{
    return syscall(SYS_write, fd, buffer, size);
}

static inline int sys_close(int fd)
{
    return (int)syscall(SYS_close, fd);
}

static inline int sys_socket(int domain, int type, int protocol)
{
    return (int)syscall(SYS_socket, domain, type | SOCK_CLOEXEC, protocol);
}

static inline ssize_t sys_sendmsg(int fd, const struct msghdr *message, int flags)
{
    return syscall(SYS_sendmsg, fd, message, flags | MSG_NOSIGNAL);
}

static inline ssize_t sys_recvmsg(int fd, struct msghdr *message, int flags)
{
    return syscall(SYS_recvmsg, fd, message, flags | MSG_CMSG_CLOEXEC);
}

/* The kernel writes the time left back into `timeout`. */
static inline int sys_ppoll(struct pollfd *fds, nfds_t count, struct timespec *timeout)
{
    return (int)syscall(SYS_ppoll, fds, count, timeout, NULL, 0);
}

/* Sleeps while `word` holds `value`, for at most `length`. */
static inline int sys_futex_wait(_Atomic uint32_t *word, uint32_t value, const struct timespec *length)
{
    return (int)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, length);
}

static inline void sys_futex_wake(_Atomic uint32_t *word, int sleepers)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, sleepers);
}

/* Unpredictable bits, for keys and numbers that must be hard to guess. */
static inline uint64_t sys_random(void)
{
    uint64_t value = 0;
    syscall(SYS_getrandom, &value, sizeof value, 0);
    return value;
}
