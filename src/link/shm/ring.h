/*
 * A ring of records in memory that two processes share: one thread at a time writes, and one of the other process
 * reads. Neither trusts what the other has stored. Whatever is in the memory, each stays inside it and never waits on
 * it.
 *
 * Pages cost memory once they are touched. So while the reader keeps up, the writer leaves a gap for the rest of the
 * lap and starts the next one early. If the reader then stops short of that gap, the writer goes on in the part that it
 * had left out, so the ring holds as much as ever.
 */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

enum { RING_SIZE = 512 << 10, RING_ALIGNMENT = 64, RING_MAX_RECORD = RING_SIZE / 8 };

/* The last of the ring is kept for records no larger than an ACK, so that a process can send those before it exits. */
enum { RING_URGENT_SIZE = 20, RING_HEADROOM = 16 << 10 };

/* A lap is no shorter than the first. Only a record of one packet ends it early. */
enum { RING_SHORT_LAP = 16 << 10, RING_SMALL_RECORD = 4096 + 128 };

struct ring {
    /* The reader's: everything before this position may be overwritten. */
    _Alignas(128) _Atomic uint64_t consumed;
    /* Also the reader's: the end of the record that it has last peeked at, stored before it acts on that. */
    _Atomic uint64_t peeked;
    _Alignas(128) uint8_t bytes[RING_SIZE];
};

/* Each record starts with this. */
struct ring_record {
    /* The record's position plus the ring's salt, stored last and with release. Stale bytes cannot imitate it. */
    _Atomic uint64_t stamp;
    _Atomic uint32_t size; /* of what follows, with RING_GAP if it is to be ignored */
    uint8_t bytes[];
};

#define RING_GAP 0x80000000U

static inline uint64_t ring_footprint(uint32_t size)
{
    return (offsetof(struct ring_record, bytes) + (uint64_t)size + RING_ALIGNMENT - 1) &
           ~(uint64_t)(RING_ALIGNMENT - 1);
}

static inline struct ring_record *ring_record_at(struct ring *ring, uint64_t position)
{
    return (struct ring_record *)(void *)(ring->bytes + position % RING_SIZE);
}

/* `ring` must be zeroed, and `salt` odd and unpredictable. The rest starts as 0. */
struct ring_writer {
    struct ring *ring;
    uint64_t salt, position;
    uint64_t stop;     /* a record that ends by here needs no further look */
    uint64_t consumed; /* as last read */
    uint64_t left_out; /* where, in this lap, the part begins that the last lap left out; or 0 */
    uint32_t touched;  /* how many of the ring's bytes may have been, from its start */
};

/* The slow part of ring_reserve. */
NOINLINE bool ring_make_room(struct ring_writer *writer, uint32_t size);

static inline bool ring_fits_at_once(const struct ring_writer *writer, uint32_t size)
{
    return likely(writer->position + ring_footprint(size) <= writer->stop);
}

/* The next record, for `size` bytes up to RING_MAX_RECORD; or NULL if the ring is full. It need not be committed. */
static inline struct ring_record *ring_reserve(struct ring_writer *writer, uint32_t size)
{
    if (!ring_fits_at_once(writer, size) && !ring_make_room(writer, size))
        return NULL;
    return ring_record_at(writer->ring, writer->position);
}

/* `flags` is 0 or RING_GAP. */
static inline void ring_commit_with(struct ring_writer *writer, struct ring_record *record, uint32_t size,
                                    uint32_t flags)
{
    enum { PREFETCH_DISTANCE = 4 * RING_ALIGNMENT };
    uint64_t position = writer->position;

    writer->position = position + ring_footprint(size);
    atomic_store_explicit(&record->size, size | flags, memory_order_relaxed);
    atomic_store_explicit(&record->stamp, position + writer->salt, memory_order_release);
    /* The reader has had these lines since the last lap. Getting them back early spares a later record a wait. */
    __builtin_prefetch((uint8_t *)record + ring_footprint(size) + PREFETCH_DISTANCE, 1);
}

static inline void ring_commit(struct ring_writer *writer, struct ring_record *record, uint32_t size)
{
    ring_commit_with(writer, record, size, 0);
}

/* Whether the reader has yet to reach `position`. */
bool ring_is_unread(const struct ring_writer *writer, uint64_t position);

/* Whether the reader has not even begun on the newest record. */
static inline bool ring_is_newest_unseen(const struct ring_writer *writer)
{
    return atomic_load(&writer->ring->peeked) < writer->position;
}

/* For a ring that has been read to its end, and whose pages are about to be given back: keeps small records to a few.
 */
void ring_restart(struct ring_writer *writer);

struct ring_reader {
    struct ring *ring;
    uint64_t salt, position, next_position;
    /* These two follow from the position. Every empty poll needs them. */
    const struct ring_record *record;
    uint64_t stamp;
    bool broken; /* the writer has stored an impossible size; nothing more is read */
};

static inline struct ring_reader ring_reader_of(struct ring *ring, uint64_t salt)
{
    return (struct ring_reader){.ring = ring, .salt = salt, .record = ring_record_at(ring, 0), .stamp = salt};
}

/* Whether there is a record or a gap. */
static inline bool ring_has_next(const struct ring_reader *reader)
{
    return atomic_load_explicit(&reader->record->stamp, memory_order_acquire) == reader->stamp;
}

static inline void ring_note_peek(struct ring_reader *reader, uint32_t size)
{
    reader->next_position = reader->position + ring_footprint(size);
    atomic_store_explicit(&reader->ring->peeked, reader->next_position, memory_order_relaxed);
}

/* The slow part of ring_peek. */
NOINLINE const uint8_t *ring_peek_past_gaps(struct ring_reader *reader, uint32_t *size);

/* The next record's bytes, or NULL. The writer could still change them. */
static ALWAYS_INLINE const uint8_t *ring_peek(struct ring_reader *reader, uint32_t *size)
{
    if (!ring_has_next(reader))
        return NULL;
    *size = atomic_load_explicit(&reader->record->size, memory_order_relaxed);
    if (unlikely(reader->position % RING_SIZE + ring_footprint(*size) > RING_SIZE)) {
        uint32_t found_size = 0;
        const uint8_t *bytes = ring_peek_past_gaps(reader, &found_size);
        *size = found_size;
        return bytes;
    }
    ring_note_peek(reader, *size);
    return reader->record->bytes;
}

static inline void ring_consume(struct ring_reader *reader)
{
    uint64_t position = reader->position = reader->next_position;

    reader->record = ring_record_at(reader->ring, position);
    reader->stamp = position + reader->salt;
    /* Release: our reads of the record come before its reuse. */
    atomic_store_explicit(&reader->ring->consumed, position, memory_order_release);
}
