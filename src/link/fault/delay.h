/* Packets that a fault delays or reorders, and how a lone packet leaves. The stage's lock covers all of it. */
#pragma once

#include "base/list.h"
#include "link/ops.h"

/* A lone packet with its own copy of the payload. */
struct delayed_packet {
    struct list_node node;
    uint64_t due;
    struct fault_match match;
    struct link_route route;
    struct path path;
    struct packet packet;
    uint8_t payload[MAX_MTU];
};

struct delay {
    /* Each delay rule has a queue, in which packets keep their order whatever their jitter. The last has no delay. */
    struct list queues[MAX_FAULT_RULES + 1];
    struct list reordered; /* each waits for a later packet of its QP to pass it */
    /* Packets are never given back to malloc, which a signal handler may have interrupted. */
    struct list spares;
    unsigned reordered_count, allocated;
    _Atomic uint64_t earliest; /* NEVER to begin with; the rest is zero */
};

/* NULL if too many are waiting already. */
struct delayed_packet *delay_allocate(struct delay *delay);
void delay_free(struct delay *delay, struct delayed_packet *delayed);

/* Applies a packet's faults and takes it over. False, with nothing done, if it must go at once and cannot. */
bool delay_submit(struct delay *delay, struct delayed_packet *delayed, struct link_route *route, uint64_t now);

/* Whether one of this QP's packets waits to be overtaken; and what to call once another has passed. */
bool delay_is_reordering(struct delay *delay, uint32_t qp_number);
void delay_note_passed(struct delay *delay, uint32_t qp_number, uint64_t now);

/* Sends what is due by `until`, as far as the links take it. */
void delay_release(struct delay *delay, uint64_t now, uint64_t until);

/* When delay_release next has work, or NEVER. Needs no lock. */
uint64_t delay_earliest(const struct delay *delay);
