/* One round of a worker: it receives, runs timers and sends, a bounded amount of each. */
#pragma once

#include "base/util.h"

/* What is left to send, from the least urgent to the most. */
enum unsent {
    UNSENT_NONE,      /* nothing, or only what an ACK or a timer will free */
    UNSENT_LINK_FULL, /* nothing will say when there is room, so look again soon */
    UNSENT_READY,
};

struct round {
    unsigned packets, small_writes;
    bool one_sided;    /* a request came that gives the program no completion */
    bool queues_moved; /* a QP that was waiting in the scheduler has sent something */
    enum unsent unsent;
    uint64_t again_at; /* when a deferred ACK or a held packet needs the next round, or NEVER */
};

#define EMPTY_ROUND ((struct round){.again_at = NEVER})

static inline void round_note_unsent(struct round *round, enum unsent unsent)
{
    round->unsent = MAX(round->unsent, unsent);
}

static inline void round_repeat_by(struct round *round, uint64_t time)
{
    round->again_at = MIN(round->again_at, time);
}

static inline bool round_leaves_work(const struct round *round)
{
    return round->unsent || round->again_at != NEVER;
}

static inline void round_note_write(struct round *round, uint32_t length)
{
    enum { SMALL_WRITE = 512 };

    round->one_sided = true;
    if (length <= SMALL_WRITE)
        round->small_writes++;
}

static inline void round_add(struct round *round, struct round other)
{
    round->packets += other.packets;
    round->small_writes += other.small_writes;
    round->one_sided |= other.one_sided;
    round->queues_moved |= other.queues_moved;
    round_note_unsent(round, other.unsent);
    round_repeat_by(round, other.again_at);
}
