#include "link/shm/ring.h"

#include <assert.h>

/* How often a writer of small records looks whether the lap may end. */
enum { CHECK_INTERVAL = 4096 };

static uint64_t end_of_lap(uint64_t position)
{
    return position - position % RING_SIZE + RING_SIZE;
}

static void leave_gap(struct ring_writer *writer, uint64_t end)
{
    assert(writer->position < end && end <= end_of_lap(writer->position));
    ring_commit_with(writer, ring_record_at(writer->ring, writer->position),
                     (uint32_t)(end - writer->position - offsetof(struct ring_record, bytes)), RING_GAP);
}

static void end_lap_early(struct ring_writer *writer)
{
    writer->left_out = writer->position + RING_ALIGNMENT + RING_SIZE;
    leave_gap(writer, end_of_lap(writer->position));
}

/* Half of what has been used must be free, and what is left out must be large enough to go on in. */
static bool may_end_lap_early(const struct ring_writer *writer)
{
    uint64_t offset = writer->position % RING_SIZE;

    return offset >= RING_SHORT_LAP && offset < RING_SIZE / 2 && writer->position - writer->consumed <= offset / 2;
}

/* Whether the reader is still in the last lap, which ended early. */
static bool reader_is_before_gap(const struct ring_writer *writer)
{
    return writer->left_out && writer->consumed + RING_SIZE < end_of_lap(writer->left_out);
}

/* Where a record must end at the latest. There is always room for a gap's header behind it. */
static uint64_t limit_for(const struct ring_writer *writer, uint32_t size)
{
    uint64_t kept = RING_ALIGNMENT + (size > RING_URGENT_SIZE ? RING_HEADROOM : 0);

    if (!reader_is_before_gap(writer))
        return writer->consumed + RING_SIZE - kept;
    if (writer->position < writer->left_out)
        return writer->consumed + RING_SIZE - RING_ALIGNMENT;
    return end_of_lap(writer->left_out) - kept;
}

/* A record does not wrap: a gap fills the rest of the lap. */
static uint64_t start_for(const struct ring_writer *writer, uint32_t size)
{
    uint64_t end = end_of_lap(writer->position);
    return writer->position + ring_footprint(size) > end ? end : writer->position;
}

static bool fits(const struct ring_writer *writer, uint32_t size)
{
    return start_for(writer, size) + ring_footprint(size) <= limit_for(writer, size);
}

static uint64_t read_consumed(const struct ring_writer *writer)
{
    return atomic_load_explicit(&writer->ring->consumed, memory_order_acquire);
}

bool ring_make_room(struct ring_writer *writer, uint32_t size)
{
    bool is_small = size <= RING_SMALL_RECORD;

    assert(size <= RING_MAX_RECORD);
    writer->stop = 0;
    if (is_small || !fits(writer, size))
        writer->consumed = read_consumed(writer);
    if (is_small && may_end_lap_early(writer))
        end_lap_early(writer);
    if (!fits(writer, size) && reader_is_before_gap(writer) && writer->position < writer->left_out)
        leave_gap(writer, writer->left_out);
    if (!fits(writer, size))
        return false;
    if (start_for(writer, size) != writer->position)
        leave_gap(writer, start_for(writer, size));

    uint64_t lap = end_of_lap(writer->position) - RING_SIZE, end = writer->position + ring_footprint(size);
    uint64_t check = MIN(MAX(end + CHECK_INTERVAL, lap + RING_SHORT_LAP + RING_ALIGNMENT), lap + RING_SIZE);
    writer->stop = MIN(limit_for(writer, RING_MAX_RECORD), check);
    writer->touched = MAX(writer->touched, (uint32_t)(check - lap) + RING_ALIGNMENT);
    return true;
}

bool ring_is_unread(const struct ring_writer *writer, uint64_t position)
{
    /* A position that has not been written yet is one of an earlier ring, whose reader has gone. */
    return writer->ring && position <= writer->position && read_consumed(writer) < position;
}

void ring_restart(struct ring_writer *writer)
{
    writer->consumed = writer->position;
    writer->touched = 0;
    writer->stop = 0;
    if (writer->position % RING_SIZE >= RING_SIZE / 2)
        leave_gap(writer, end_of_lap(writer->position));
}

const uint8_t *ring_peek_past_gaps(struct ring_reader *reader, uint32_t *size)
{
    /* A correct writer leaves few gaps in a row. Bounding them bounds the time that any writer can cost us. */
    for (unsigned gaps = 0; gaps < RING_SIZE / RING_ALIGNMENT && !reader->broken && ring_has_next(reader); gaps++) {
        const struct ring_record *record = reader->record;
        uint32_t word = atomic_load_explicit(&record->size, memory_order_relaxed);
        *size = word & ~RING_GAP;
        ring_note_peek(reader, *size);
        reader->broken = reader->next_position > end_of_lap(reader->position);
        if (reader->broken)
            break;
        if (!(word & RING_GAP))
            return record->bytes;
        ring_consume(reader);
    }
    return NULL;
}
