/* A timer that the background thread serves. */
#pragma once

#include "os/control.h"

struct alarm {
    struct watch watch; /* its descriptor is -1 after a failure to open */
    void (*ring)(void); /* called with the control lock held */
};

/* Returns 0 or an errno. Needs the control lock. */
int alarm_open(struct alarm *alarm, void (*ring)(void));

/* Replaces any earlier time. Needs no lock. */
void alarm_set(const struct alarm *alarm, uint64_t time);
