#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/util.h"

static uint64_t readings;

static uint64_t next_reading(void)
{
    return ++readings;
}

static void a_bound_holds_for_a_value_that_changes(void **state)
{
    assert_int_equal(MIN(next_reading(), 2), 1);
    assert_int_equal(MAX(1, next_reading()), 2);
    assert_int_equal(MIN(MAX(next_reading(), 1), NEVER), 3);
    assert_int_equal(readings, 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_bound_holds_for_a_value_that_changes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
