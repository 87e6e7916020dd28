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
    _Atomic uint64_t paced_until; /* when what has been sent would have gone, at an even pace */

    uint32_t most_in_flight; /* since the last reduction */
    uint32_t lost_from;  /* the window before the last loss or mark; 0 if there is none, or a queue has come since */
    uint64_t reduced_at; /* 0 in slow start */
    uint32_t latest_rtt;

    /* A round is long enough for its shortest sample to show a standing queue. `round_at` is 0 before its first. */
    uint64_t round_at;
    uint64_t changed_at; /* what was sent earlier met another window, and is left out */
    uint32_t round_shortest;

    /* What is being done about a standing queue. */
    enum { QUEUE_NONE, QUEUE_TRIMMED, QUEUE_HALVED, QUEUE_SHARED } queue;
    uint32_t halved_window, halved_rtt; /* as they were before */
    uint32_t shared_window;             /* our part of a queue that other traffic keeps, until `shared_until` */
    uint64_t shared_until;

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

/* Whether the path is long, and a run must wait so that the window is spread over its round trip. */
static inline bool congestion_is_ahead_of_pace(const struct congestion *congestion, uint64_t now)
{
    return atomic_load_explicit(&congestion->paced_until, memory_order_relaxed) > now;
}

void congestion_pace(struct congestion *congestion, uint32_t sent, uint64_t now);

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
