/*
 * A ring of records in memory that two processes share: many threads of one write, one thread of the other reads.
 * Neither trusts what the other has stored. Whatever is in the memory, each stays inside it and never waits on it.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { RING_SIZE = 512 << 10, RING_ALIGNMENT = 64, RING_MAX_RECORD = RING_SIZE / 8 };

/* The last of the ring is kept for records no larger than an ACK, so that a process can send those before it exits. */
enum { RING_URGENT_SIZE = 20, RING_HEADROOM = 16 << 10 };

enum { RING_PAUSED_QPS = 512, RING_WRITER_QPS = 1 << 16 };

struct ring {
    /* The reader's: everything before this position may be overwritten. */
    _Alignas(128) _Atomic uint64_t consumed;
    /* Set by the reader before it sleeps, and cleared by the writer that takes on waking it. */
    _Alignas(128) _Atomic uint32_t reader_asleep;
    /* The reader's: the numbers of its QPs that want no unreliable packets for now, each at its remainder. */
    _Alignas(128) _Atomic uint32_t paused[RING_PAUSED_QPS];
    _Alignas(4096) uint8_t bytes[RING_SIZE];
    /*
     * For each QP of the writer, at its number's remainder: 0, or the newest message that the reader has put in place.
     * The writer looks only when an ACK may never come, so the reader keeps these cache lines.
     */
    _Atomic uint32_t delivered[RING_WRITER_QPS];
};

/* Each record starts with this. */
struct ring_record {
    /* The record's position plus the ring's salt, stored last and with release. Stale bytes cannot imitate it. */
    _Atomic uint64_t stamp;
    _Atomic uint32_t size; /* of what follows, with RING_SKIP if it is to be ignored */
    uint8_t bytes[];
};

struct ring_writer {
    /* The next position, the number of threads inside, and whether the ring is open: one word, so one atomic. */
    _Atomic uint64_t state;
    _Atomic uint64_t limit; /* a position that is known to be free; saves reading `consumed` */
    struct ring *ring;
    uint64_t salt;
};

struct ring_reservation {
    struct ring_record *record;
    uint64_t position, end;
    uint32_t size;
};

enum ring_result { RING_OK, RING_FULL, RING_CLOSED };

/* `ring` must be zeroed, and `salt` unpredictable. */
void ring_writer_open(struct ring_writer *writer, struct ring *ring, uint64_t salt);
/* Shuts new writers out. Repeat until it returns true; the memory may then go. */
bool ring_writer_close(struct ring_writer *writer);
bool ring_writer_is_open(const struct ring_writer *writer);

/* `size` is at most RING_MAX_RECORD. Every reservation must be committed. With RING_FULL, `end` is the ring's. */
enum ring_result ring_reserve(struct ring_writer *writer, uint32_t size, struct ring_reservation *reservation);

/* Whether a reservation would succeed now, even if it had to skip the end of a lap. */
bool ring_has_room(struct ring_writer *writer, uint32_t size);

/* Publishes the record, or a gap if it is not `valid`. Calls `wake` if the reader sleeps, while the ring is still
 * mapped. */
void ring_commit(struct ring_writer *writer, const struct ring_reservation *reservation, bool valid,
                 void (*wake)(struct ring_writer *writer));

/* Whether the ring is open and the reader has yet to reach `position`. */
bool ring_is_unread(struct ring_writer *writer, uint64_t position);

/* Whether a record before `position` may be out of the reader's reach, behind one that another thread is writing. */
bool ring_may_be_unpublished(struct ring_writer *writer, uint64_t position);

/* The first needs a reservation. A stale answer costs only time or memory, so there is no ordering. */
static inline bool ring_shows_pause(const struct ring *ring, uint32_t qp_number)
{
    return atomic_load_explicit(&ring->paused[qp_number % RING_PAUSED_QPS], memory_order_relaxed) == qp_number;
}

bool ring_is_paused(struct ring_writer *writer, uint32_t qp_number);

/* Gives a QP's entry of `delivered` and clears it. 0 if the ring is closed. */
uint32_t ring_take_delivered(struct ring_writer *writer, uint32_t qp_number);

struct ring_reader {
    struct ring *ring;
    uint64_t salt, position, next_position;
    bool broken; /* the writer has stored an impossible size; nothing more is read */
};

/* The next record's bytes, or NULL. The writer could still change them. */
const uint8_t *ring_peek(struct ring_reader *reader, uint32_t *size);

static inline void ring_consume(struct ring_reader *reader)
{
    reader->position = reader->next_position;
    /* Release: our reads of the record come before its reuse. */
    atomic_store_explicit(&reader->ring->consumed, reader->position, memory_order_release);
}

/* Of two QPs with one remainder, only the later is paused. */
void ring_set_paused(struct ring *ring, uint32_t qp_number, bool paused);

/* Says whether the reader wants waking. After `true`, look at the ring once more before sleeping. */
void ring_set_asleep(struct ring_reader *reader, bool asleep);
