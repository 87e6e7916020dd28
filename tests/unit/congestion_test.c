/* The shared window, and the marks and notifications that steer it. */
#include "script.h"

#define WINDOW (&script.host.congestion)

#define RTT (&script.host.congestion.rtt)

enum { INITIAL = HOST_WINDOW };

/* A round in which the whole window is used and acknowledged, and takes this long. */
static void run_round(uint64_t round_trip)
{
    uint32_t window = congestion_window(WINDOW);

    congestion_measured(WINDOW, script.now, 0, MTU, script.now + round_trip);
    script.now += round_trip;
    congestion_charge(WINDOW, window);
    congestion_acknowledged(WINDOW, window, MTU, script.now);
    congestion_charge(WINDOW, -(int64_t)window);
}

/* 100 Mbit/s, with a queue that also holds `foreign` bytes of other traffic. Returns our part of the rate. */
static double run_on_path(uint64_t delay, uint32_t foreign, unsigned rounds)
{
    double sent = 0;
    uint64_t start = script.now;

    for (unsigned i = 0; i < rounds; i++) {
        uint32_t window = congestion_window(WINDOW);
        sent += window;
        run_round(MAX(delay, (window + (uint64_t)foreign) * 80));
    }
    return sent * 80 / (double)(script.now - start);
}

static void the_window_doubles_until_a_loss_and_then_is_slowest_near_that_size(void **state)
{
    run_round(1000);
    assert_int_equal(congestion_window(WINDOW), 2 * INITIAL);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    uint32_t reduced = congestion_window(WINDOW);
    assert_in_range(reduced, INITIAL, 2 * INITIAL - 1);
    run_round(1000);
    assert_int_equal(congestion_window(WINDOW), reduced + (2 * INITIAL - reduced) / 4);
    for (int i = 0; i < 10; i++)
        run_round(1000);
    assert_in_range(congestion_window(WINDOW), 2 * INITIAL - INITIAL / 8, 2 * INITIAL + INITIAL / 8);
    for (int i = 0; i < 40; i++)
        run_round(1000);
    assert_int_equal(congestion_window(WINDOW), WINDOW->capacity);
}

static void a_window_that_is_not_used_does_not_grow(void **state)
{
    for (int i = 0; i < 100; i++) {
        post(IBV_WR_RDMA_WRITE, MTU);
        GIVE_ACK(i, PLAIN_ACK);
        COMPLETES(i, SUCCESS);
        QP->sq.released = QP->sq.posted;
    }
    IGNORE_SENT();
    assert_int_equal(congestion_window(WINDOW), INITIAL);
}

/* The rest of the run may still be in a queue. */
static void an_rnr_nak_grows_the_window_by_one_packet(void **state)
{
    post(IBV_WR_SEND, INITIAL);
    IGNORE_SENT();
    GIVE_ACK(0, SYNDROME_RNR | 1);
    assert_int_equal(congestion_window(WINDOW), INITIAL + MTU);
}

static void signals_within_a_round_trip_count_once_and_have_a_floor(void **state)
{
    congestion_measured(WINDOW, script.now - 1000, 0, MTU, script.now);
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
    host_set_window(&script.host, 1 << 20, false);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    congestion_marked(WINDOW, script.now);
    assert_int_equal(congestion_room(WINDOW), 1 << 20);
}

static void probes_are_eager_only_after_a_recent_loss(void **state)
{
    run_round(1000);
    uint64_t calm = rtt_probe_delay(RTT);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    assert_true(rtt_probe_delay(RTT) < calm / 10);
    script.now += MILLISECONDS(1000);
    run_round(1000);
    assert_int_equal(rtt_probe_delay(RTT), calm);
}

static void a_standing_queue_shrinks_the_window_and_one_late_round_does_not(void **state)
{
    run_round(1000);
    run_round(MILLISECONDS(50));
    assert_int_equal(congestion_window(WINDOW), 2 * INITIAL);
    run_round(MILLISECONDS(50));
    assert_int_equal(congestion_window(WINDOW), INITIAL);
}

static void a_long_path_is_filled_from_a_stock_buffer_with_a_short_queue(void **state)
{
    for (uint64_t delay = MILLISECONDS(1); delay <= MILLISECONDS(100); delay *= 10) {
        host_set_window(&script.host, 138 << 10, true);
        WINDOW->window = INITIAL_WINDOW / 2;
        run_on_path(delay, 0, 30);
        assert_true(run_on_path(delay, 0, 200) > 0.95);
        assert_true(rtt_smoothed(RTT) < delay + delay / 4 + MILLISECONDS(3));
    }
}

static void other_traffic_that_keeps_a_queue_gets_about_half(void **state)
{
    for (uint32_t foreign = 64 << 10; foreign <= 512 << 10; foreign *= 2) {
        host_set_window(&script.host, 2 << 20, true);
        WINDOW->window = INITIAL_WINDOW / 2;
        run_on_path(MILLISECONDS(1), 0, 50);
        run_on_path(MILLISECONDS(1), foreign, 50);
        double share = run_on_path(MILLISECONDS(1), foreign, 1000);
        assert_true(share > 0.25 && share < 0.75);
    }
}

/*
 * 100 Mbit/s and 200 ms, beside a nearby TCP stream that keeps `foreign` in the queue. The rest of the queue is what
 * we have sent while it stood. Returns our part of the rate.
 */
static double run_beside_near_stream(double foreign, unsigned rounds, unsigned rounds_per_loss)
{
    double delay = MILLISECONDS(200), queue = foreign, sent = 0, last = 0;
    uint64_t start = script.now;

    for (unsigned i = 1; i <= rounds; i++) {
        double window = 80.0 * congestion_window(WINDOW), round_trip = delay + queue;
        if (WINDOW->queue == QUEUE_HALVED)
            queue -= last / round_trip * MIN(queue, round_trip / 2);
        else
            for (int step = 0; step < 20; step++)
                queue = foreign + window * queue / (delay + queue);
        sent += last = window;
        run_round((uint64_t)(delay + queue));
        if (i % rounds_per_loss == 0)
            congestion_lost(WINDOW, 0, script.now);
    }
    return sent / (double)(script.now - start);
}

static void start_on_long_path(void)
{
    host_set_window(&script.host, 2 << 20, true);
    for (int i = 0; i < TRUSTED_ANSWERS; i++)
        rtt_measure(RTT, script.now - MILLISECONDS(200), 0, script.now);
}

static void the_share_is_measured_truly_where_the_queue_is_shorter_than_the_path(void **state)
{
    start_on_long_path();
    run_beside_near_stream(MILLISECONDS(120), 50, UINT32_MAX);
    double share = run_beside_near_stream(MILLISECONDS(120), 200, UINT32_MAX);
    assert_true(share > 0.4 && share < 0.6);
}

static void a_loss_every_few_seconds_does_not_keep_the_window_from_its_share(void **state)
{
    start_on_long_path();
    assert_true(run_beside_near_stream(MILLISECONDS(120), 80, 11) > 0.35);
}

/* The window grows freely below 50 ms of queue, and hardly at all just below it. */
static void other_traffic_that_keeps_a_queue_near_our_limit_does_not_starve_us(void **state)
{
    for (unsigned foreign = 10; foreign <= 60; foreign += 2) {
        start_on_long_path();
        assert_true(run_beside_near_stream(MILLISECONDS(foreign), 120, UINT32_MAX) > 0.25);
    }
}

static void the_charge_limits_sending_and_moves_with_the_qp(void **state)
{
    struct congestion other;

    post(IBV_WR_RDMA_WRITE, MEMORY_SIZE);
    EXPECT_SOME(INITIAL / MTU);
    congestion_init(&other, &(struct path_traits){.capacity = INITIAL, .is_lossless = true});
    qp_set_congestion(QP, &other);
    assert_true(congestion_room(&other) == 0 && congestion_room(WINDOW) == INITIAL);
    qp_set_congestion(QP, WINDOW);
}

static void a_small_buffer_is_filled_with_whole_batches_until_something_is_lost(void **state)
{
    host_set_window(&script.host, 138 * MTU, true);
    post(IBV_WR_RDMA_WRITE, MEMORY_SIZE);
    EXPECT_SOME(2 * 60);
    congestion_lost(WINDOW, 12 * MTU, script.now);
    assert_int_equal(congestion_share(WINDOW, 4), congestion_window(WINDOW) / 4);
}

static void each_message_leaves_room_for_its_ack(void **state)
{
    host_set_window(&script.host, 11 * MTU, true);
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
        SCRIPTED(the_window_doubles_until_a_loss_and_then_is_slowest_near_that_size),
        SCRIPTED(a_window_that_is_not_used_does_not_grow),
        SCRIPTED(an_rnr_nak_grows_the_window_by_one_packet),
        SCRIPTED(signals_within_a_round_trip_count_once_and_have_a_floor),
        SCRIPTED(a_fixed_window_ignores_signals),
        SCRIPTED(probes_are_eager_only_after_a_recent_loss),
        SCRIPTED(a_standing_queue_shrinks_the_window_and_one_late_round_does_not),
        SCRIPTED(a_long_path_is_filled_from_a_stock_buffer_with_a_short_queue),
        SCRIPTED(other_traffic_that_keeps_a_queue_gets_about_half),
        SCRIPTED(the_share_is_measured_truly_where_the_queue_is_shorter_than_the_path),
        SCRIPTED(a_loss_every_few_seconds_does_not_keep_the_window_from_its_share),
        SCRIPTED(other_traffic_that_keeps_a_queue_near_our_limit_does_not_starve_us),
        SCRIPTED(the_charge_limits_sending_and_moves_with_the_qp),
        SCRIPTED(a_small_buffer_is_filled_with_whole_batches_until_something_is_lost),
        SCRIPTED(each_message_leaves_room_for_its_ack),
        SCRIPTED(marks_on_roce_draw_cnps_at_a_limited_rate),
        SCRIPTED(a_fecn_comes_back_as_a_becn_at_once),
        SCRIPTED(a_cnp_or_becn_halves_the_window),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
