/* A device's one port, as the links and the engine see it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "transport/counters.h"

struct port {
    const char *name; /* the device's */
    unsigned index;   /* the device's */
    _Atomic bool down;
    /* Counts that belong to no living QP. Each QP keeps its own, under its lock. */
    _Atomic uint64_t counters[COUNTER_COUNT];
};

static inline bool port_is_down(const struct port *port)
{
    return atomic_load_explicit(&port->down, memory_order_relaxed);
}

static inline uint64_t port_counter(const struct port *port, enum counter counter)
{
    return atomic_load_explicit(&port->counters[counter], memory_order_relaxed);
}

static inline void port_count(struct port *port, enum counter counter, uint64_t amount)
{
    atomic_fetch_add_explicit(&port->counters[counter], amount, memory_order_relaxed);
}
