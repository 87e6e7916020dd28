/* A closed pipe and a limit on file size each raise a signal, which our own writes must not send to the program. */
#pragma once

#include <signal.h>

struct muffle {
    sigset_t mask, pending; /* as they were before */
};

struct muffle muffle_begin(void);
void muffle_end(const struct muffle *muffle);

/* Until the enclosing block ends, such a write only fails, with EPIPE or EFBIG. errno must still say so then. */
#define MUFFLE_SCOPE() __attribute__((cleanup(muffle_end), unused)) const struct muffle muffled = muffle_begin()
