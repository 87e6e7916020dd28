/* The shared window, and the marks and notifications that steer it. */
#include "script.h"

#define WINDOW (&script.host.congestion)

enum { INITIAL = 256 << 10 };

static void the_window_grows_quickly_until_a_loss_and_slowly_after(void **state)
{
    congestion_acknowledged(WINDOW, INITIAL, MTU);
    assert_int_equal(congestion_window(WINDOW), 2 * INITIAL);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    uint32_t reduced = congestion_window(WINDOW);
    assert_in_range(reduced, INITIAL, 2 * INITIAL - 1);
    congestion_acknowledged(WINDOW, reduced, MTU);
    assert_int_equal(congestion_window(WINDOW), reduced + MTU);
    congestion_acknowledged(WINDOW, 1ULL << 40, MTU);
    assert_int_equal(congestion_window(WINDOW), WINDOW->max_window);
}

static void signals_within_a_round_trip_count_once_and_have_a_floor(void **state)
{
    congestion_measured(WINDOW, 1000, script.now);
    congestion_marked(WINDOW, script.now);
    congestion_marked(WINDOW, script.now + 999);
    assert_int_equal(congestion_window(WINDOW), INITIAL / 2);
    for (int i = 0; i < 50; i++)
        congestion_lost(WINDOW, 12 * MTU, script.now += 1000);
    assert_int_equal(congestion_window(WINDOW), 12 * MTU);
    for (int i = 0; i < 50; i++)
        congestion_marked(WINDOW, script.now += 1000);
    assert_int_equal(congestion_window(WINDOW), MAX_MTU);
}

static void a_fixed_window_ignores_signals(void **state)
{
    congestion_init(WINDOW, 1 << 20, false);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    congestion_marked(WINDOW, script.now);
    assert_int_equal(congestion_room(WINDOW), 1 << 20);
}

static void probes_are_eager_only_after_a_recent_loss(void **state)
{
    congestion_measured(WINDOW, 1000, script.now);
    uint64_t calm = congestion_probe_delay(WINDOW);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    assert_true(congestion_probe_delay(WINDOW) < calm / 10);
    congestion_measured(WINDOW, 1000, script.now + MILLISECONDS(1000));
    assert_int_equal(congestion_probe_delay(WINDOW), calm);
}

static void a_standing_queue_shrinks_the_window_and_one_late_sample_does_not(void **state)
{
    congestion_acknowledged(WINDOW, INITIAL, MTU);
    congestion_measured(WINDOW, 1000, script.now);
    congestion_measured(WINDOW, MILLISECONDS(50), script.now);
    assert_int_equal(congestion_window(WINDOW), 2 * INITIAL);
    congestion_measured(WINDOW, MILLISECONDS(50), script.now);
    assert_true(congestion_window(WINDOW) < 2 * INITIAL);
}

static void the_charge_limits_sending_and_moves_with_the_qp(void **state)
{
    struct congestion other;

    post(IBV_WR_RDMA_WRITE, MEMORY_SIZE);
    EXPECT_SOME(INITIAL / MTU);
    congestion_init(&other, INITIAL, false);
    qp_set_congestion(QP, &other);
    assert_true(congestion_room(&other) == 0 && congestion_room(WINDOW) == INITIAL);
    qp_set_congestion(QP, WINDOW);
}

static void a_small_buffer_is_filled_with_whole_batches_until_something_is_lost(void **state)
{
    congestion_init(WINDOW, 138 * MTU, true);
    post(IBV_WR_RDMA_WRITE, MEMORY_SIZE);
    EXPECT_SOME(2 * 60);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    assert_int_equal(congestion_share(WINDOW, 4), congestion_window(WINDOW) / 4);
}

static void each_message_leaves_room_for_its_ack(void **state)
{
    congestion_init(WINDOW, 11 * MTU, true);
    for (int i = 0; i < 11; i++)
        post(IBV_WR_RDMA_WRITE, MTU);
    EXPECT_SOME(8);
}

static void marks_on_roce_draw_cnps_at_a_limited_rate(void **state)
{
    script.arrival.traffic_class = ECN_CONGESTED;
    GIVE(OPCODE_WRITE_ONLY, 0);
    GIVE(OPCODE_WRITE_ONLY, 1);
    EXPECT_SOME(1);
    assert_true(SENT.opcode == OPCODE_CNP_ROCE && SENT.becn && SENT.psn == 0 && SENT.dest_qp == PEER_QP);
    wait_for(MILLISECONDS(1));
    GIVE_ACK(0, PLAIN_ACK);
    EXPECT_QUIET();
    GIVE(OPCODE_WRITE_ONLY, 2);
    EXPECT_SOME(1);
}

static void a_fecn_comes_back_as_a_becn_at_once(void **state)
{
    script.arrival.format = LINK_OPA;
    GIVE(OPCODE_WRITE_ONLY, 0, .fecn = true);
    EXPECT_ACK(0);
    assert_true(SENT.becn);
    GIVE(OPCODE_WRITE_ONLY, 1, .ack_request = true);
    EXPECT_ACK(1);
    assert_false(SENT.becn);
}

static void a_cnp_or_becn_halves_the_window(void **state)
{
    GIVE(OPCODE_CNP_ROCE, 0);
    assert_int_equal(congestion_window(WINDOW), INITIAL / 2);
    GIVE(OPCODE_WRITE_ONLY, 0, .becn = true);
    assert_int_equal(congestion_window(WINDOW), INITIAL / 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRIPTED(the_window_grows_quickly_until_a_loss_and_slowly_after),
        SCRIPTED(signals_within_a_round_trip_count_once_and_have_a_floor),
        SCRIPTED(a_fixed_window_ignores_signals),
        SCRIPTED(probes_are_eager_only_after_a_recent_loss),
        SCRIPTED(a_standing_queue_shrinks_the_window_and_one_late_sample_does_not),
        SCRIPTED(the_charge_limits_sending_and_moves_with_the_qp),
        SCRIPTED(a_small_buffer_is_filled_with_whole_batches_until_something_is_lost),
        SCRIPTED(each_message_leaves_room_for_its_ack),
        SCRIPTED(marks_on_roce_draw_cnps_at_a_limited_rate),
        SCRIPTED(a_fecn_comes_back_as_a_becn_at_once),
        SCRIPTED(a_cnp_or_becn_halves_the_window),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
