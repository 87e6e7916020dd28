#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/heap.h"

enum { NODES = 50, STEPS = 5000 };

static uint64_t earliest_of(const struct heap_node *nodes)
{
    uint64_t earliest = NEVER;

    for (const struct heap_node *node = nodes; node < nodes + NODES; node++)
        if (node->position)
            earliest = MIN(earliest, node->due);
    return earliest;
}

static void the_first_node_is_the_earliest_after_any_change(void **state)
{
    struct heap heap = {0};
    struct heap_node nodes[NODES] = {0};
    uint64_t random = 1;

    assert_null(heap_first(&heap));
    assert_true(heap_reserve(&heap, NODES));
    for (int step = 0; step < STEPS; step++) {
        struct heap_node *node = &nodes[random_next(&random) % NODES];
        if (random_next(&random) % 3)
            heap_set(&heap, node, random_next(&random) % 100);
        else
            heap_remove(&heap, node);
        assert_int_equal(heap_first_due(&heap), earliest_of(nodes));
    }
    for (struct heap_node *first; (first = heap_first(&heap)); heap_remove(&heap, first))
        assert_int_equal(first->due, earliest_of(nodes));
    assert_int_equal(earliest_of(nodes), NEVER);
    assert_true(heap_reserve(&heap, 0));
    assert_null(heap.nodes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_first_node_is_the_earliest_after_any_change)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
