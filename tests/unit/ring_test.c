/* What a ring's two ends tell each other beside the records. tests/fuzz/ring_fuzz.c covers those. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "link/shm/ring.h"

enum { SALT = 12345, QP = 0x10203, SIZE = 8 };

static struct ring ring;
static struct ring_writer writer;

static void wake(struct ring_writer *unused)
{
}

static void a_pause_is_for_one_qp(void **state)
{
    ring_set_paused(&ring, QP, true);
    assert_true(ring_is_paused(&writer, QP));
    assert_false(ring_is_paused(&writer, QP + 1));
    assert_false(ring_is_paused(&writer, QP + RING_PAUSED_QPS));

    ring_set_paused(&ring, QP + RING_PAUSED_QPS, false);
    assert_true(ring_is_paused(&writer, QP));
    ring_set_paused(&ring, QP, false);
    assert_false(ring_is_paused(&writer, QP));
}

static void a_record_is_unpublished_until_those_before_it_are_committed(void **state)
{
    struct ring_reader reader = {.ring = &ring, .salt = SALT};
    struct ring_reservation slow, quick, later;
    uint32_t size;

    assert_int_equal(ring_reserve(&writer, SIZE, &slow), RING_OK);
    assert_int_equal(ring_reserve(&writer, SIZE, &quick), RING_OK);
    ring_commit(&writer, &quick, true, wake);
    assert_null(ring_peek(&reader, &size));
    assert_true(ring_may_be_unpublished(&writer, quick.end));
    ring_commit(&writer, &slow, true, wake);
    assert_false(ring_may_be_unpublished(&writer, quick.end));

    /* Other threads may never all be outside at once, but then the reader passes. */
    assert_int_equal(ring_reserve(&writer, SIZE, &later), RING_OK);
    while (ring_peek(&reader, &size))
        ring_consume(&reader);
    assert_false(ring_may_be_unpublished(&writer, quick.end));
    ring_commit(&writer, &later, true, wake);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pause_is_for_one_qp),
        cmocka_unit_test(a_record_is_unpublished_until_those_before_it_are_committed),
    };
    ring_writer_open(&writer, &ring, SALT);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
