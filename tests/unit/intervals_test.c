#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/util.h"
#include "diag/check/intervals.h"

enum { NODES = 64, STEPS = 5000, SPACE = 200 };

static struct interval nodes[NODES];

struct visits {
    uint64_t seen, last_start;
};

static bool note(struct interval *interval, void *data)
{
    struct visits *visits = data;

    assert_true(interval->start <= visits->last_start);
    assert_false(visits->seen >> (interval - nodes) & 1);
    visits->last_start = interval->start;
    visits->seen |= 1ULL << (interval - nodes);
    return false;
}

static void a_search_visits_each_overlap_once_from_the_top(void **state)
{
    struct intervals tree = {0};
    uint64_t random = 1, present = 0;

    for (int step = 0; step < STEPS; step++) {
        unsigned index = random_next(&random) % NODES;
        intervals_remove(&tree, &nodes[index]);
        present &= ~(1ULL << index);
        if (random_next(&random) % 3) {
            nodes[index].start = random_next(&random) % SPACE;
            nodes[index].end = nodes[index].start + 1 + random_next(&random) % 20;
            intervals_add(&tree, &nodes[index]);
            present |= 1ULL << index;
        }

        uint64_t start = random_next(&random) % SPACE, end = start + random_next(&random) % 10, expected = 0;
        for (unsigned i = 0; i < NODES; i++)
            if (present >> i & 1 && MAX(start, nodes[i].start) < MIN(end, nodes[i].end))
                expected |= 1ULL << i;
        struct visits visits = {.last_start = UINT64_MAX};
        assert_null(intervals_find(&tree, start, end, note, &visits));
        assert_int_equal(visits.seen, expected);
        assert_int_equal(intervals_find(&tree, start, end, NULL, NULL) != NULL, expected != 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_search_visits_each_overlap_once_from_the_top)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
