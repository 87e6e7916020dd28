#include "link/shm/ring.h"

#include <assert.h>
#include <stddef.h>

#define RING_SKIP 0x80000000U

/* Positions are multiples of the alignment, which leaves their low bits to the rest of a writer's state. */
enum { STATE_OPEN = 1, STATE_USER = 2, STATE_POSITION_SHIFT = 6, HEADER_SIZE = offsetof(struct ring_record, bytes) };
enum { PREFETCH_DISTANCE = 4 * RING_ALIGNMENT };
#define STATE_LOW_MASK (((uint64_t)RING_ALIGNMENT << STATE_POSITION_SHIFT) - 1)

static uint64_t position_of(uint64_t state)
{
    return (state & ~STATE_LOW_MASK) >> STATE_POSITION_SHIFT;
}

static uint64_t footprint(uint32_t size)
{
    return (HEADER_SIZE + (uint64_t)size + RING_ALIGNMENT - 1) & ~(uint64_t)(RING_ALIGNMENT - 1);
}

static uint64_t headroom(uint32_t size)
{
    return size > RING_URGENT_SIZE ? RING_HEADROOM : 0;
}

static struct ring_record *record_at(struct ring *ring, uint64_t position)
{
    return (struct ring_record *)(void *)(ring->bytes + position % RING_SIZE);
}

void ring_writer_open(struct ring_writer *writer, struct ring *ring, uint64_t salt)
{
    assert(!(writer->state & STATE_LOW_MASK)); /* closed, and with nobody inside */
    writer->ring = ring;
    writer->salt = salt;
    writer->limit = RING_SIZE;
    atomic_store_explicit(&writer->state, STATE_OPEN, memory_order_release);
}

bool ring_writer_close(struct ring_writer *writer)
{
    return (atomic_fetch_and(&writer->state, ~(uint64_t)STATE_OPEN) & STATE_LOW_MASK) <= STATE_OPEN;
}

bool ring_writer_is_open(const struct ring_writer *writer)
{
    return atomic_load_explicit(&writer->state, memory_order_relaxed) & STATE_OPEN;
}

/* Keeps the ring mapped until leave(). */
static bool enter(struct ring_writer *writer)
{
    uint64_t state = atomic_load_explicit(&writer->state, memory_order_relaxed);
    while (state & STATE_OPEN)
        if (atomic_compare_exchange_weak(&writer->state, &state, state + STATE_USER))
            return true;
    return false;
}

static void leave(struct ring_writer *writer)
{
    assert((atomic_load_explicit(&writer->state, memory_order_relaxed) & STATE_LOW_MASK) >= STATE_USER);
    atomic_fetch_sub(&writer->state, STATE_USER);
}

static uint64_t read_consumed(struct ring_writer *writer)
{
    uint64_t consumed = UINT64_MAX;
    if (enter(writer)) {
        consumed = atomic_load_explicit(&writer->ring->consumed, memory_order_acquire);
        atomic_store_explicit(&writer->limit, consumed + RING_SIZE, memory_order_release);
        leave(writer);
    }
    return consumed;
}

static void publish(const struct ring_writer *writer, uint64_t position, uint32_t size)
{
    struct ring_record *record = record_at(writer->ring, position);
    atomic_store_explicit(&record->size, size, memory_order_relaxed);
    atomic_store_explicit(&record->stamp, position + writer->salt, memory_order_release);
}

enum ring_result ring_reserve(struct ring_writer *writer, uint32_t size, struct ring_reservation *reservation)
{
    uint64_t state = atomic_load_explicit(&writer->state, memory_order_relaxed), start, gap, end;

    assert(size <= RING_MAX_RECORD);
    do {
        if (!(state & STATE_OPEN))
            return RING_CLOSED;
        /* A record does not wrap: a gap fills the rest of the lap. */
        start = position_of(state);
        uint64_t left_in_lap = RING_SIZE - start % RING_SIZE;
        gap = left_in_lap < footprint(size) ? left_in_lap : 0;
        end = start + gap + footprint(size);
        reservation->end = start;
        uint64_t needed = end + headroom(size);
        if (needed > atomic_load_explicit(&writer->limit, memory_order_acquire) &&
            needed > read_consumed(writer) + RING_SIZE)
            return ring_writer_is_open(writer) ? RING_FULL : RING_CLOSED;
    } while (!atomic_compare_exchange_weak(&writer->state, &state,
                                           state + ((end - start) << STATE_POSITION_SHIFT) + STATE_USER));

    /* The reader has had these lines since the last lap. Getting them back early spares the next commit a wait. */
    __builtin_prefetch(record_at(writer->ring, end + PREFETCH_DISTANCE), 1);
    if (gap)
        publish(writer, start, RING_SKIP | (uint32_t)(gap - HEADER_SIZE));
    *reservation = (struct ring_reservation){record_at(writer->ring, start + gap), start + gap, end, size};
    return RING_OK;
}

bool ring_has_room(struct ring_writer *writer, uint32_t size)
{
    return position_of(writer->state) + 2 * footprint(size) + headroom(size) <= read_consumed(writer) + RING_SIZE;
}

void ring_commit(struct ring_writer *writer, const struct ring_reservation *reservation, bool valid,
                 void (*wake)(struct ring_writer *writer))
{
    _Atomic uint32_t *asleep = &writer->ring->reader_asleep;

    assert(reservation->position % RING_ALIGNMENT == 0);
    assert(reservation->position % RING_SIZE + footprint(reservation->size) <= RING_SIZE);
    publish(writer, reservation->position, reservation->size | (valid ? 0 : RING_SKIP));
    /* Pairs with the fence in ring_set_asleep: either the reader sees the stamp or we see its flag. */
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(asleep, memory_order_relaxed) && atomic_exchange(asleep, 0))
        wake(writer);
    leave(writer);
}

bool ring_is_unread(struct ring_writer *writer, uint64_t position)
{
    /* A position that has not been written yet is one of an earlier ring, whose reader has gone. */
    return position <= position_of(writer->state) && read_consumed(writer) < position;
}

bool ring_may_be_unpublished(struct ring_writer *writer, uint64_t position)
{
    return (writer->state & STATE_LOW_MASK) >= STATE_USER && ring_is_unread(writer, position);
}

bool ring_is_paused(struct ring_writer *writer, uint32_t qp_number)
{
    if (!enter(writer))
        return false;
    bool paused = ring_shows_pause(writer->ring, qp_number);
    leave(writer);
    return paused;
}

uint32_t ring_take_delivered(struct ring_writer *writer, uint32_t qp_number)
{
    if (!enter(writer))
        return 0;
    uint32_t entry = atomic_exchange(&writer->ring->delivered[qp_number % RING_WRITER_QPS], 0);
    leave(writer);
    return entry;
}

const uint8_t *ring_peek(struct ring_reader *reader, uint32_t *size)
{
    /* A correct writer leaves few gaps in a row. Bounding them bounds the time that any writer can cost us. */
    for (unsigned gaps = 0; gaps < RING_SIZE / RING_ALIGNMENT && !reader->broken; gaps++) {
        struct ring_record *record = record_at(reader->ring, reader->position);
        if (atomic_load_explicit(&record->stamp, memory_order_acquire) != reader->position + reader->salt)
            break;
        uint32_t word = atomic_load_explicit(&record->size, memory_order_relaxed);
        *size = word & ~RING_SKIP;
        reader->next_position = reader->position + footprint(*size);
        reader->broken = footprint(*size) > RING_SIZE - reader->position % RING_SIZE;
        if (reader->broken)
            break;
        if (!(word & RING_SKIP))
            return record->bytes;
        ring_consume(reader);
    }
    return NULL;
}

void ring_set_paused(struct ring *ring, uint32_t qp_number, bool paused)
{
    if (paused || ring_shows_pause(ring, qp_number))
        atomic_store_explicit(&ring->paused[qp_number % RING_PAUSED_QPS], paused ? qp_number : 0, memory_order_relaxed);
}

void ring_set_asleep(struct ring_reader *reader, bool asleep)
{
    if (atomic_load_explicit(&reader->ring->reader_asleep, memory_order_relaxed) != asleep)
        atomic_store_explicit(&reader->ring->reader_asleep, asleep, memory_order_relaxed);
    if (asleep)
        atomic_thread_fence(memory_order_seq_cst);
}
