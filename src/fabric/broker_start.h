/* Starting the broker from inside another program. */
#pragma once

#include "os/settings.h"

/*
 * Runs `uroce broker` with `listener` as its standard input. The program sees no child, no SIGCHLD and no fork
 * handler. Returns 0, or an errno after logging it at `level`. Needs the control lock.
 */
typedef int broker_starter(int listener, uint16_t port, enum log_level level);
broker_starter broker_start;
