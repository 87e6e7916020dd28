/* Our vector CRC against libdeflate's. */
#include <libdeflate.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "base/util.h"
#include "wire/crc32.h"

static void every_size_and_alignment_agrees_and_copies_exactly(void **state)
{
    static uint8_t from[4400], to[4400];
    uint64_t random = 1;

    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (uint8_t)random_next(&random);
    for (size_t size = 0; size < 4300; size++) {
        uint32_t start = (uint32_t)random_next(&random);
        const uint8_t *source = from + random_next(&random) % 64;
        uint8_t *target = to + 1 + random_next(&random) % 64;
        uint32_t expected = libdeflate_crc32(start, source, size);

        memset(to, 0xaa, sizeof to);
        assert_int_equal(crc32_update(start, source, size), expected);
        assert_int_equal(crc32_copy(start, target, source, size), expected);
        assert_true(memcmp(target, source, size) == 0 && target[-1] == 0xaa && target[size] == 0xaa);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_size_and_alignment_agrees_and_copies_exactly)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
