/* Descriptors in an epoll set, each with a callback. */
#pragma once

#include <stdbool.h>

struct event_loop {
    int fd; /* readable when event_loop_dispatch has work; -1 if there is no loop */
};

struct link_watch {
    int fd;
    /* It may free no watch but its own. */
    void (*ready)(struct link_watch *watch);
};

void event_loop_open(struct event_loop *loop);
bool event_loop_add(struct event_loop *loop, struct link_watch *watch);
/* Removes the watch, closes its descriptor and leaves -1 in its place. Does nothing to one that has -1. */
void event_loop_close_watch(struct event_loop *loop, struct link_watch *watch);
/* Whether any watch was ready. */
bool event_loop_dispatch(struct event_loop *loop);
