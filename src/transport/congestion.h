/*
 * One window for all the QPs that send to the same peer process, since they share a path and that process's socket.
 * Any thread may charge bytes and ask for room. The other calls come only from the thread that receives.
 */
#pragma once

#include "transport/rtt.h"

/* The window counts a packet as its QP's path MTU, but no less than this. */
enum { MIN_CHARGE_UNIT = 1024 };

/* And a message as this much more: its ACK comes to our own socket, which the peer may be filling too. */
enum { ACK_CHARGE = 384 };

enum { INITIAL_WINDOW = 16 << 10, MAX_WINDOW = 64 << 20 };

/* What is known of a path before it is used. */
struct path_traits {
    uint32_t capacity; /* of the peer's socket */
    bool is_lossless;  /* it pushes back by itself, so the window is fixed */
    bool may_be_far;
    struct queue_delay *queue_delay;
};

struct congestion {
    _Atomic int64_t in_flight;
    _Atomic uint32_t window;
    uint32_t capacity;
    bool adapts;

    uint32_t most_in_flight; /* since the last reduction */
    uint32_t reduced_from;   /* 0 in slow start */
    uint64_t reduced_at;

    /* A round lasts until something that was sent in it is answered. */
    uint64_t round_at;
    uint32_t round_shortest;
    bool is_queueing; /* the last round found more delay than is allowed */

    /* The window and the round trip when the present series of reductions for delay began; the first is 0 if none. */
    uint32_t yielded_window, yielded_rtt;
    uint32_t foreign_delay; /* the queue that other traffic keeps */
    uint64_t foreign_until;

    struct rtt rtt;
};

void congestion_init(struct congestion *congestion, const struct path_traits *traits);

static inline uint32_t congestion_window(const struct congestion *congestion)
{
    return atomic_load_explicit(&congestion->window, memory_order_relaxed);
}

/* How many bytes to send or ask for at a time, so that at least `parts` such runs are under way. */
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

/* Call it while the bytes are still charged. `unit` is the least that the window grows in a round trip. */
void congestion_acknowledged(struct congestion *congestion, uint64_t bytes, uint32_t unit, uint64_t now);

/* As rtt_measure. `unit` is what the QP is charged for a packet. */
void congestion_measured(struct congestion *congestion, uint64_t sent_at, unsigned flaws, uint32_t unit, uint64_t now);

/* Loss may be random, so unless there is a queue it takes the window no lower than `floor`. */
void congestion_lost(struct congestion *congestion, uint32_t floor, uint64_t now);
/* The same for what may have been a loss or a pause. It does not make probes eager. */
void congestion_suspected_loss(struct congestion *congestion, uint32_t floor, uint64_t now);

/* A CNP, a BECN, or a mark on data that we asked for. */
void congestion_marked(struct congestion *congestion, uint64_t now);
