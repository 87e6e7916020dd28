/* A local socket (fabric/local.h) whose callers the background thread accepts. */
#pragma once

#include "os/control.h"

struct reception {
    struct watch watch; /* its descriptor is -1 after a failure to open */
    /* Takes over a connection from the same user, with the control lock held. */
    void (*serve)(int connection);
};

/*
 * Needs the control lock. While the process is out of descriptors, callers are left waiting. The first to call
 * after that is served, and so are they.
 */
void reception_open(struct reception *reception, const char *name, void (*serve)(int connection));
