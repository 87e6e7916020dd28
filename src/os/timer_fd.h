/* A timer that the background thread serves. */
#pragma once

#include "os/control.h"

struct timer_fd {
    struct watch watch;                      /* its descriptor is -1 after a failure to open */
    void (*expired)(struct timer_fd *timer); /* called with the control lock held */
};

/* Returns 0 or an errno. Needs the control lock. */
int timer_fd_open(struct timer_fd *timer, void (*expired)(struct timer_fd *timer));

/* Replaces any earlier time. Needs no lock. */
void timer_fd_set(const struct timer_fd *timer, uint64_t time);
