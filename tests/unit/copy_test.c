/* Every style of copy, at the sizes and alignments where its loops begin and end. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "base/util.h"
#include "transport/copy.h"

enum { ROOM = 40000, MARGIN = 64 };

static void each_style_copies_exactly_its_bytes(void **state)
{
    static const size_t sizes[] = {0, 1, 2047, 2048, 2111, 4096, 16383, 16384, 16447, 32768, 33001};
    static uint8_t from[ROOM], to[ROOM], expected[ROOM];
    uint64_t seed = 1;

    for (size_t i = 0; i < ROOM; i++)
        from[i] = (uint8_t)random_next(&seed);
    for (enum copy_style style = COPY_ASCENDING; style <= COPY_PAST_CACHE; style++) {
        for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
            for (size_t shift = 0; shift < MARGIN; shift++) {
                memset(to, 0, ROOM);
                memset(expected, 0, ROOM);
                memcpy(expected + MARGIN + shift, from + shift / 3, sizes[i]);
                copy_bytes(style, to + MARGIN + shift, from + shift / 3, sizes[i]);
                assert_int_equal(memcmp(to, expected, ROOM), 0);
            }
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_style_copies_exactly_its_bytes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
