/*
 * One window for all the QPs that send to the same peer process, since it is that process's socket which overflows.
 * Any thread may charge bytes and ask for room. The other calls come only from the thread that receives.
 */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

/* The window counts a packet as its QP's path MTU, but no less than this. */
enum { MIN_CHARGE_UNIT = 1024 };

/* And a message as this much more: its ACK comes to our own socket, which the peer may be filling too. */
enum { ACK_CHARGE = 384 };

struct congestion {
    _Atomic int64_t in_flight;
    _Atomic uint32_t window;
    _Atomic uint32_t probe_delay; /* nanoseconds of silence after which loss is suspected */
    uint32_t max_window, slow_start_limit;
    uint32_t smoothed_rtt, rtt_variation, min_rtt;
    uint64_t reduced_at, lost_at;
    bool adapts;
};

/* A window that does not adapt suits a link that loses nothing and pushes back by itself. */
void congestion_init(struct congestion *congestion, uint32_t max_window, bool adapts);

static inline uint32_t congestion_window(const struct congestion *congestion)
{
    return atomic_load_explicit(&congestion->window, memory_order_relaxed);
}

/* How many bytes to send or ask for at a time, so that about `parts` such runs are under way. */
uint32_t congestion_share(const struct congestion *congestion, unsigned parts);

static inline uint32_t congestion_room(const struct congestion *congestion)
{
    int64_t room = congestion_window(congestion) - atomic_load_explicit(&congestion->in_flight, memory_order_relaxed);
    return room > 0 ? (uint32_t)room : 0;
}

static inline void congestion_charge(struct congestion *congestion, int64_t bytes)
{
    if (bytes)
        atomic_fetch_add_explicit(&congestion->in_flight, bytes, memory_order_relaxed);
}

static inline uint64_t congestion_probe_delay(const struct congestion *congestion)
{
    return atomic_load_explicit(&congestion->probe_delay, memory_order_relaxed);
}

bool congestion_lost_lately(const struct congestion *congestion, uint64_t now);

/* `unit` is what the QP is charged for a packet. */
void congestion_acknowledged(struct congestion *congestion, uint64_t bytes, uint32_t unit);
void congestion_measured(struct congestion *congestion, uint64_t round_trip, uint64_t now);
/* Loss may be random, so it takes the window no lower than `floor`. ECN marks have no such floor. */
void congestion_lost(struct congestion *congestion, uint32_t floor, uint64_t now);

/* A CNP, a BECN, or a mark on data that we asked for. */
void congestion_marked(struct congestion *congestion, uint64_t now);
