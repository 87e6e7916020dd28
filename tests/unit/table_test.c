#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/heap.h"
#include "base/table.h"

enum { COUNT = 3000, COPIES = 3 };

struct item {
    unsigned number;
    struct table_node node;
};

static unsigned count_with_key(struct table *table, uint64_t key)
{
    unsigned count = 0;
    TABLE_EACH (struct item, item, table, key, node) {
        assert_int_equal(item->number / COPIES, key);
        count++;
    }
    return count;
}

static void table_finds_every_copy_of_a_key_as_it_grows_and_empties(void **state)
{
    static struct item items[COUNT];
    struct table table = {.seed = 7};

    for (unsigned i = 0; i < COUNT; i++) {
        items[i].number = i;
        table_insert(&table, &items[i].node, i / COPIES);
    }
    assert_true(table.bucket_count >= COUNT);
    for (unsigned i = 0; i < COUNT; i++) {
        assert_int_equal(count_with_key(&table, i / COPIES), COPIES - i % COPIES);
        table_remove(&table, &items[i].node);
        table_remove(&table, &items[i].node);
    }
    assert_null(table_find(&table, 0));
    assert_null(table.buckets);
}

static void timers_come_out_in_order_after_moves_and_stops(void **state)
{
    static struct heap_node each[COUNT];
    struct heap timers = {0};
    uint64_t random = 1, last = 0;
    unsigned running = 0;

    assert_true(heap_reserve(&timers, COUNT));
    for (unsigned i = 0; i < 10 * COUNT; i++) {
        struct heap_node *timer = &each[random_next(&random) % COUNT];
        if (i % 3)
            heap_set(&timers, timer, random_next(&random) % 1000);
        else
            heap_remove(&timers, timer);
    }
    for (unsigned i = 0; i < COUNT; i++)
        running += each[i].position != 0;
    for (struct heap_node *timer; (timer = heap_first(&timers)); running--) {
        assert_true(timer->due >= last);
        last = timer->due;
        heap_remove(&timers, timer);
    }
    assert_int_equal(running, 0);
    heap_reserve(&timers, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(table_finds_every_copy_of_a_key_as_it_grows_and_empties),
        cmocka_unit_test(timers_come_out_in_order_after_moves_and_stops),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
