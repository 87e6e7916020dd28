/* Keys and memory windows. */
#include "script.h"

#define KEYS (&script.host.keys)
#define ENDS_IN(result, cause) assert_int_equal(result, CAUSE_##cause)

enum { READ = IBV_ACCESS_REMOTE_READ, WRITE = IBV_ACCESS_REMOTE_WRITE };

static uint8_t *reached;

static enum cause try_access(uint32_t key, uint32_t rights, uint32_t qp_number, uint64_t address, uint64_t length)
{
    struct key_request request = {key, rights, HOST_PD, qp_number, address, length, false};
    struct diagnosis why;
    struct key *entry = key_pin(KEYS, &request, &why);
    if (!entry)
        return why.cause;
    reached = key_memory(entry, address);
    key_unpin(entry);
    return CAUSE_NONE;
}

static enum cause bind_window(uint32_t rkey, uint32_t rights, uint64_t offset, uint64_t length)
{
    struct window_bind bind = {AT(offset), length, rkey, script.region->value, rights};
    return key_bind(KEYS, &bind, HOST_PD, OUR_QP, &(struct diagnosis){0});
}

static enum cause invalidate(uint32_t key, uint32_t qp_number, bool remote)
{
    struct key_request request = {.key = key, .pd = HOST_PD, .qp_number = qp_number};
    return key_invalidate(KEYS, &request, remote, &(struct diagnosis){0});
}

static void a_range_is_checked_without_overflow(void **state)
{
    uint32_t key = script.region->value;
    ENDS_IN(try_access(key, READ, 0, AT(0), MEMORY_SIZE), NONE);
    ENDS_IN(try_access(key, READ, 0, AT(1), MEMORY_SIZE), KEY_RANGE);
    ENDS_IN(try_access(key, READ, 0, AT(0) - 1, 1), KEY_RANGE);
    ENDS_IN(try_access(key, READ, 0, AT(8), UINT64_MAX), KEY_RANGE);
    ENDS_IN(try_access(key, READ, 0, UINT64_MAX, 2), KEY_RANGE);
}

static void a_full_table_refuses_and_a_reused_entry_has_a_new_key(void **state)
{
    struct key *last = NULL;
    unsigned count = 1;

    for (struct key *key; (key = host_register(&script.host, script.memory, 1, READ)); last = key)
        count += key->value != 0;
    assert_int_equal(count, HOST_KEYS);
    for (int i = 0; i < 1000; i++) {
        uint32_t stale = last->value;
        assert_true(key_destroy(KEYS, last));
        ENDS_IN(try_access(stale, READ, 0, AT(0), 1), KEY_REVOKED);
        assert_ptr_equal(host_register(&script.host, script.memory, 1, READ), last);
        ENDS_IN(try_access(stale, READ, 0, AT(0), 1), KEY_UNKNOWN);
    }
}

static struct key *make_key(struct key_table *table, uint64_t iova)
{
    return key_create(table, KEY_REGION, &(struct grant){.iova = iova, .length = 1});
}

static void a_table_grows_by_blocks_and_keeps_its_keys(void **state)
{
    enum { BLOCKS = 3, COUNT = BLOCKS * KEY_BLOCK_SIZE - 1 };
    static struct key blocks[BLOCKS][KEY_BLOCK_SIZE], *made[COUNT];
    static struct key_table table;
    unsigned used = 1;

    key_table_init(&table, blocks[0], KEY_BLOCK_SIZE, 1, NULL);
    for (unsigned i = 0; i < COUNT; i++) {
        if (key_table_wants_block(&table)) {
            /* With no memory for a block, a freed entry still serves. */
            assert_null(make_key(&table, i));
            assert_true(key_destroy(&table, made[i - 1]));
            assert_ptr_equal(make_key(&table, i - 1), made[i - 1]);
            assert_true(used < BLOCKS);
            key_table_add_block(&table, blocks[used++]);
        }
        made[i] = make_key(&table, i);
    }
    for (unsigned i = 0; i < COUNT; i++) {
        struct key_request request = {.key = made[i]->value, .address = i, .length = 1};
        assert_ptr_equal(key_pin(&table, &request, &(struct diagnosis){0}), made[i]);
        key_unpin(made[i]);
        assert_true(key_destroy(&table, made[i]));
    }
    /* Keys that come and go take no further room. */
    for (unsigned i = 0; i < 2 * COUNT; i++) {
        assert_false(key_table_wants_block(&table));
        assert_true(key_destroy(&table, make_key(&table, 0)));
    }
}

static void a_type_1_window_has_its_own_bounds_and_rebinds_freely(void **state)
{
    uint32_t key = host_window(&script.host, KEY_WINDOW_1)->value;

    ENDS_IN(try_access(key, READ, 0, AT(8), 8), KEY_REVOKED);
    ENDS_IN(bind_window(key, READ, 8, 8), NONE);
    ENDS_IN(try_access(key, READ, PEER_QP, AT(8), 8), NONE);
    ENDS_IN(try_access(key, READ, PEER_QP, AT(8), 9), KEY_RANGE);
    ENDS_IN(try_access(key, WRITE, PEER_QP, AT(8), 8), KEY_RIGHTS);
    ENDS_IN(try_access(key, 0, OUR_QP, AT(8), 8), KEY_KIND);
    ENDS_IN(invalidate(key, OUR_QP, false), KEY_KIND);
    ENDS_IN(bind_window(key, READ | IBV_ACCESS_ZERO_BASED, 8, 8), KEY_KIND);
    ENDS_IN(bind_window(key ^ 1, READ, 0, 8), NONE);
    ENDS_IN(try_access(key, READ, 0, AT(0), 8), KEY_UNKNOWN);
    ENDS_IN(bind_window(key, 0, 0, 0), NONE);
    ENDS_IN(try_access(key, READ, 0, AT(0), 8), KEY_REVOKED);
    assert_true(key_destroy(KEYS, script.region));
}

static void a_type_2_window_belongs_to_its_qp_until_invalidated(void **state)
{
    uint32_t key = host_window(&script.host, KEY_WINDOW_2)->value;

    ENDS_IN(bind_window(key, WRITE, 0, 0), KEY_KIND);
    ENDS_IN(bind_window(key, WRITE | IBV_ACCESS_ZERO_BASED, 64, 8), NONE);
    ENDS_IN(try_access(key, WRITE, OUR_QP, 2, 6), NONE);
    assert_ptr_equal(reached, script.memory + 66);
    ENDS_IN(try_access(key, WRITE, PEER_QP, 0, 8), KEY_OTHER_QP);
    ENDS_IN(bind_window(key, WRITE, 0, 8), KEY_KIND);
    ENDS_IN(invalidate(key, PEER_QP, true), KEY_OTHER_QP);
    ENDS_IN(invalidate(key ^ 1, OUR_QP, true), KEY_UNKNOWN);
    ENDS_IN(invalidate(~key, OUR_QP, true), KEY_UNKNOWN);
    ENDS_IN(invalidate(key, OUR_QP, true), NONE);
    ENDS_IN(try_access(key, WRITE, OUR_QP, 0, 8), KEY_REVOKED);
    ENDS_IN(bind_window(key, WRITE, 0, 8), NONE);
}

static void a_bind_needs_a_suitable_region_and_window(void **state)
{
    struct key *window = host_window(&script.host, KEY_WINDOW_1);
    uint32_t *rights = &script.region->grant.rights;

    ENDS_IN(bind_window(window->value, READ, 1, MEMORY_SIZE), KEY_RANGE);
    ENDS_IN(bind_window(script.region->value, READ, 0, 8), KEY_KIND);
    ENDS_IN(bind_window(~window->value, READ, 0, 8), KEY_UNKNOWN);
    *rights = IBV_ACCESS_LOCAL_WRITE;
    ENDS_IN(bind_window(window->value, READ, 0, 8), KEY_RIGHTS);
    *rights = IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED;
    ENDS_IN(bind_window(window->value, READ, 0, 8), KEY_KIND);
    *rights = IBV_ACCESS_MW_BIND;
    ENDS_IN(bind_window(window->value, WRITE, 0, 8), KEY_RIGHTS);
    window->grant.pd++;
    ENDS_IN(bind_window(window->value, READ, 0, 8), KEY_DOMAIN);
    assert_true(key_destroy(KEYS, window));
    ENDS_IN(bind_window(window->value, READ, 0, 8), KEY_REVOKED);
    assert_true(key_destroy(KEYS, script.region));
}

static void a_window_keeps_its_region_from_changing(void **state)
{
    struct key *window = host_window(&script.host, KEY_WINDOW_2);
    struct grant moved = {0x1000, 8, AT(16), HOST_PD, READ};

    ENDS_IN(bind_window(window->value, READ, 0, 8), NONE);
    assert_false(key_destroy(KEYS, script.region) || key_regrant(KEYS, script.region, &moved));
    assert_true(key_destroy(KEYS, window) && key_regrant(KEYS, script.region, &moved));
    ENDS_IN(try_access(script.region->value, READ, 0, 0x1001, 7), NONE);
    assert_ptr_equal(reached, script.memory + 17);
}

static void act_as_the_pinning_thread(void)
{
    ENDS_IN(try_access(script.region->value, READ, 0, AT(0), 1), KEY_REVOKED);
    key_unpin(script.region);
}

static void pin_region(void)
{
    struct key_request request = {.key = script.region->value, .pd = HOST_PD, .any_range = true};
    assert_non_null(key_pin(KEYS, &request, &(struct diagnosis){0}));
}

static void revoking_shuts_new_users_out_and_waits_for_old_ones(void **state)
{
    pin_region();
    KEYS->relax = act_as_the_pinning_thread;
    assert_true(key_destroy(KEYS, script.region));
    assert_int_equal(script.region->pins, 0);
}

static void a_forked_child_forgets_pins(void **state)
{
    pin_region();
    key_table_unpin_all(KEYS);
    assert_true(key_destroy(KEYS, script.region));
}

static void reading_a_span_checksums_it_and_survives_a_fault(void **state)
{
    struct span span;
    uint32_t crc = 0;
    uint8_t copy[9];

    memcpy(script.memory, "0123456789", 11);
    span_of_own(&span, script.memory, 10);
    assert_true(span_read(&span, 1, copy, 9, &crc));
    assert_int_equal(crc, 0xcbf43926);
    memory_recover();
    protect_memory();
    assert_false(span_read(&span, 1, copy, 9, &crc));
    assert_false(span_read(&span, 1, copy, 9, NULL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRIPTED(a_range_is_checked_without_overflow),
        SCRIPTED(a_full_table_refuses_and_a_reused_entry_has_a_new_key),
        cmocka_unit_test(a_table_grows_by_blocks_and_keeps_its_keys),
        SCRIPTED(a_type_1_window_has_its_own_bounds_and_rebinds_freely),
        SCRIPTED(a_type_2_window_belongs_to_its_qp_until_invalidated),
        SCRIPTED(a_bind_needs_a_suitable_region_and_window),
        SCRIPTED(a_window_keeps_its_region_from_changing),
        SCRIPTED(revoking_shuts_new_users_out_and_waits_for_old_ones),
        SCRIPTED(a_forked_child_forgets_pins),
        SCRIPTED(reading_a_span_checksums_it_and_survives_a_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
