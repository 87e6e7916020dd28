/* A closed pipe and a limit on file size each raise a signal, which our own writes must not send to the program. */
#pragma once

#include <signal.h>

struct blocked_signals {
    sigset_t mask, pending; /* as they were before */
};

struct blocked_signals block_signals(void);
void unblock_signals(const struct blocked_signals *blocked);

/* Until the enclosing block ends, such a write only fails, with EPIPE or EFBIG. errno must still say so then. */
#define BLOCK_SIGNALS_SCOPE()                                                                                          \
    __attribute__((cleanup(unblock_signals), unused)) const struct blocked_signals signals_blocked = block_signals()
