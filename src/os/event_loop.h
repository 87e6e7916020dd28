/*
 * Descriptors in an epoll set, each with a callback. Its owner says which lock the callbacks run under. Watches may be
 * added and removed by any thread, since that is only a system call.
 */
#pragma once

#include <stdint.h>
#include <sys/epoll.h>

enum { EVENT_LOOP_MAX_BATCH = 64 };

struct event_loop {
    int fd; /* readable when event_loop_dispatch has work; -1 while the loop is not open */
};

struct watch {
    int fd;
    void (*ready)(struct watch *watch); /* also called when `fd` is hung up */
};

/* These return 0 or an errno. Opening an open loop does nothing. `events` are epoll's. */
int event_loop_open(struct event_loop *loop);
int event_loop_add(const struct event_loop *loop, struct watch *watch, uint32_t events);
int event_loop_modify(const struct event_loop *loop, struct watch *watch, uint32_t events);

/* Call it before closing the descriptor. */
void event_loop_remove(const struct event_loop *loop, struct watch *watch);

/* Removes the watch, closes its descriptor and leaves -1 in its place. Does nothing to one that has -1. */
void event_loop_close_watch(const struct event_loop *loop, struct watch *watch);

/*
 * Calls up to `batch` watches that are ready, without waiting, and returns how many. They are all chosen before the
 * first is called. So with a batch above 1, a callback may remove no watch but its own.
 */
int event_loop_dispatch(const struct event_loop *loop, int batch);
