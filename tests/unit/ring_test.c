/* How much of a ring is touched, and how much it holds. tests/fuzz/ring_fuzz.c covers the records themselves. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "link/shm/ring.h"

enum { SALT = 12345, SMALL = 40, PER_RING = RING_SIZE / RING_ALIGNMENT };

static struct ring ring;
static struct ring_writer writer;
static struct ring_reader reader;
static uint32_t written, read_count;

static int open_ring(void **state)
{
    memset(&ring, 0, sizeof ring);
    writer = (struct ring_writer){.ring = &ring, .salt = SALT};
    reader = ring_reader_of(&ring, SALT);
    written = read_count = 0;
    return 0;
}

static bool put(uint32_t size)
{
    struct ring_record *record = ring_reserve(&writer, size);

    if (!record)
        return false;
    memset(record->bytes, 0xff, size);
    memcpy(record->bytes, &written, sizeof written);
    ring_commit(&writer, record, size);
    written++;
    return true;
}

static void read_until(uint32_t count)
{
    for (uint32_t size; read_count < count; read_count++) {
        const uint8_t *bytes = ring_peek(&reader, &size);
        assert_non_null(bytes);
        assert_memory_equal(bytes, &read_count, sizeof read_count);
        ring_consume(&reader);
    }
}

static size_t bytes_touched(void)
{
    size_t end = RING_SIZE;

    while (end && !ring.bytes[end - 1])
        end--;
    return end;
}

static void a_reader_that_keeps_up_keeps_the_ring_to_a_few_pages(void **state)
{
    for (unsigned i = 0; i < 4 * PER_RING; i++) {
        assert_true(put(SMALL));
        if (i % 50 == 0)
            read_until(written);
    }
    assert_in_range(bytes_touched(), RING_SHORT_LAP, RING_SHORT_LAP + 4096);
    assert_in_range(writer.touched, RING_SHORT_LAP, 2 * RING_SHORT_LAP);
}

static void a_ring_holds_as_much_wherever_its_reader_stops(void **state)
{
    const uint32_t least = PER_RING - (RING_HEADROOM + 1024) / RING_ALIGNMENT;

    for (uint32_t stop = 0; stop < 3 * RING_SHORT_LAP / RING_ALIGNMENT; stop++) {
        open_ring(state);
        while (written < stop) {
            assert_true(put(SMALL));
            read_until(written);
        }
        while (put(SMALL))
            continue;
        assert_in_range(written - stop, least, PER_RING);
        for (unsigned acks = 0; acks < RING_HEADROOM / RING_ALIGNMENT; acks++)
            assert_true(put(RING_URGENT_SIZE));
        read_until(written);
        assert_true(put(RING_MAX_RECORD));
        read_until(written);
    }
}

static void a_restart_brings_small_records_back_to_the_first_pages(void **state)
{
    for (unsigned records = 1; records < 16; records++) {
        open_ring(state);
        while (written < records) {
            assert_true(put(32 << 10));
            read_until(written);
        }
        memset(ring.bytes, 0, sizeof ring.bytes);
        ring_restart(&writer);
        for (unsigned i = 0; i < PER_RING; i++) {
            assert_true(put(SMALL));
            read_until(written);
        }
        size_t used = 0;
        for (size_t at = 0; at < RING_SIZE; at += RING_ALIGNMENT)
            used += ring.bytes[at] ? RING_ALIGNMENT : 0;
        assert_in_range(used, 1, 2 * RING_SHORT_LAP);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_reader_that_keeps_up_keeps_the_ring_to_a_few_pages, open_ring),
        cmocka_unit_test(a_ring_holds_as_much_wherever_its_reader_stops),
        cmocka_unit_test(a_restart_brings_small_records_back_to_the_first_pages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
