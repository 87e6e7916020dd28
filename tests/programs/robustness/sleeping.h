/* An end that sleeps on a completion channel, and a child that sends to it when asked. */
#pragma once

#include "traffic.h"

enum { ORDER_SIZE = 8 };

/* Enough that the child's library has learnt to announce the events. */
enum { WARM_EVENTS = 60 };

struct sleeper {
    struct end end;
    int peer;
    pid_t child;
};

struct sleeper sleeper_start(void);
void sleeper_stop(struct sleeper *sleeper);

/* Has the child post a request with these flags. The second returns once that has succeeded. */
void sleeper_order(struct sleeper *sleeper, enum ibv_wr_opcode opcode, unsigned flags);
void sleeper_await_sender(struct sleeper *sleeper);

/* One message, which must bring exactly one event, and with it its completion. */
void sleeper_take_message(struct sleeper *sleeper, bool solicited_only);
