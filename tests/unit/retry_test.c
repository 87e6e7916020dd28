/* The requester's timers: probes, timeouts, RNR waits and migration. */
#include "script.h"

#define TIMEOUT (4096ULL << 14)

static void start_with(uint8_t timeout, uint8_t retry_cnt, uint8_t rnr_retry)
{
    script_open(IBV_QPT_RC, false);
    script.attr.timeout = timeout;
    script.attr.retry_cnt = retry_cnt;
    script.attr.rnr_retry = rnr_retry;
    script_connect();
}

static void start_on_short_path(void)
{
    start_with(14, 7, 7);
    for (int i = 0; i < TRUSTED_ANSWERS; i++)
        rtt_measure(&QP->congestion->rtt, script.now - MICROSECONDS(100), 0, script.now);
}

static void expect_to_give_up_after(uint64_t nanoseconds)
{
    wait_for(nanoseconds - 1);
    assert_int_equal(QP->state, IBV_QPS_RTS);
    wait_for(1);
    assert_int_equal(script.completions[script.completions_seen++].wc.status, IBV_WC_RETRY_EXC_ERR);
    IGNORE_SENT();
}

static void a_probe_is_one_packet_and_the_peer_says_whether_the_rest_was_lost(void **state)
{
    post(IBV_WR_SEND, 3 * MTU);
    EXPECT_SOME(3);
    wait_for(qp_deadline(QP) - script.now);
    EXPECT(OPCODE_SEND_FIRST, 0);
    assert_true(SENT.ack_request && COUNTED(TIMEOUTS) == 0);
    EXPECT_QUIET();
    GIVE_ACK(0, PLAIN_ACK);
    EXPECT(OPCODE_SEND_LAST, 2);
    GIVE_ACK(1, NAK_PSN_SEQUENCE);
    EXPECT(OPCODE_SEND_MIDDLE, 1);
    EXPECT(OPCODE_SEND_LAST, 2);
}

static void a_long_round_trip_is_learnt_from_a_request_that_was_probed(void **state)
{
    for (int i = 0; i < 10; i++) {
        post(IBV_WR_SEND, 1);
        wait_for(MILLISECONDS(200));
        if (i > 0)
            EXPECT_SOME(1);
        IGNORE_SENT();
        GIVE_ACK(i, PLAIN_ACK);
        COMPLETES(i, SUCCESS);
    }
    assert_int_equal(rtt_smoothed(&QP->congestion->rtt), MILLISECONDS(200));
}

static void time_behind_earlier_requests_of_other_qps_costs_nothing(void **state)
{
    struct congestion *congestion = QP->congestion;
    uint64_t posted_at = script.now;

    post(IBV_WR_SEND, 1);
    for (int i = 0; i < 1000; i++) {
        wait_for(MILLISECONDS(5));
        congestion_acknowledged(congestion, 0, MTU, script.now);
    }
    EXPECT_SOME(1);
    congestion->rtt.answered_sent_at = posted_at + 1;
    wait_for(11 * TIMEOUT);
    COMPLETES(0, RETRY_EXC_ERR);
    IGNORE_SENT();
}

static void no_retry_is_spent_while_no_probe_can_leave(void **state)
{
    start_on_short_path();
    post(IBV_WR_SEND, 1);
    script.link_room = 0;
    wait_for(100 * TIMEOUT);
    assert_int_equal(QP->requester.retries, 1);
    script.link_room = SCRIPT_SLOTS;
    wait_for(8 * TIMEOUT);
    COMPLETES(0, RETRY_EXC_ERR);
    IGNORE_SENT();
}

static void post_in_doubt(void)
{
    rtt_doubt(&QP->congestion->rtt, script.now - MILLISECONDS(20), script.now);
    post(IBV_WR_SEND, 3 * MTU);
    wait_for(0);
    EXPECT(OPCODE_WRITE_ONLY, -1);
    assert_true(SENT.ack_request && SENT.dma_length == 0 && script.host.congestion.in_flight == 0);
    EXPECT_QUIET();
}

static void beside_a_silent_qp_another_shows_a_sign_of_life_before_it_takes_the_window(void **state)
{
    post_in_doubt();
    GIVE_ACK(-1, PLAIN_ACK);
    EXPECT_SOME(3);
}

static void without_one_it_fails_in_the_usual_time(void **state)
{
    start_on_short_path();
    post_in_doubt();
    expect_to_give_up_after(8 * TIMEOUT);
    assert_int_equal(COUNTED(RESENT_PACKETS), 0);
}

static void the_probe_for_a_sign_of_life_is_answered_and_changes_nothing(void **state)
{
    GIVE(OPCODE_WRITE_ONLY, -1, .ack_request = true);
    EXPECT_ACK(-1);
    assert_true(script.endpoint.drop == CAUSE_NONE && QP->responder.expected_psn == PSN(0));
}

static void a_run_that_arrives_slowly_is_acknowledged_on_the_way(void **state)
{
    GIVE(OPCODE_WRITE_FIRST, 0, RETH(0, 4 * MTU), .length = MTU, .migrated = true);
    GIVE(OPCODE_WRITE_MIDDLE, 1, .length = MTU, .migrated = true);
    EXPECT_QUIET();
    wait_for(MILLISECONDS(8));
    GIVE(OPCODE_WRITE_MIDDLE, 2, .length = MTU, .migrated = true);
    EXPECT_ACK(2);
}

static void retry_cnt_allows_one_timeout_more_than_its_value(void **state)
{
    for (uint8_t count = 0; count <= 7; count++) {
        start_with(17, count, 7);
        post(IBV_WR_SEND, 1);
        expect_to_give_up_after((count + 1) * (4096ULL << 17));
        EXPECT_FAILED(NO_ANSWER);
        assert_int_equal(COUNTED(TIMEOUTS), count + 1);
    }
}

static void a_short_timeout_still_waits_half_a_second(void **state)
{
    start_with(1, 3, 7);
    post(IBV_WR_SEND, 1);
    expect_to_give_up_after(MILLISECONDS(500));
}

static void timeout_0_never_gives_up(void **state)
{
    start_with(0, 0, 7);
    post(IBV_WR_SEND, 1);
    wait_for(MILLISECONDS(60000));
    IGNORE_SENT();
    assert_int_equal(script.host.congestion.in_flight, 0);
    GIVE_ACK(0, PLAIN_ACK);
    COMPLETES(0, SUCCESS);
}

static void progress_refills_the_retries(void **state)
{
    rtt_measure(&QP->congestion->rtt, script.now - 1000, 0, script.now);
    post(IBV_WR_SEND, 2 * MTU);
    wait_for(7 * TIMEOUT);
    GIVE_ACK(0, PLAIN_ACK);
    expect_to_give_up_after(8 * TIMEOUT);
}

static void a_peer_that_is_behind_costs_nothing(void **state)
{
    script.endpoint.silence = SILENCE_UNREAD;
    post(IBV_WR_SEND, 1);
    wait_for(100 * TIMEOUT);
    EXPECT_SOME(1);
}

static void a_socket_that_overflows_costs_resends_but_no_retry(void **state)
{
    script.endpoint.silence = SILENCE_OVERFLOW;
    post(IBV_WR_SEND, 1);
    wait_for(20 * TIMEOUT);
    assert_int_equal(QP->state, IBV_QPS_RTS);
    assert_int_equal(QP->requester.retries, 0);
    assert_true(script.sent_count > 1);
    IGNORE_SENT();
}

static void start_on_unknown_path(void)
{
    start_with(8, 7, 7);
    rtt_init(&QP->congestion->rtt, &script.host.queue_delay, true);
}

static void expect_a_late_answer_to_count(uint64_t nanoseconds)
{
    wait_for(nanoseconds);
    IGNORE_SENT();
    GIVE_ACK(0, PLAIN_ACK);
    COMPLETES(0, SUCCESS);
}

static void expect_failure_within(uint64_t nanoseconds)
{
    wait_for(nanoseconds);
    IGNORE_SENT();
    COMPLETES(0, RETRY_EXC_ERR);
    assert_int_equal(COUNTED(TIMEOUTS), 8);
}

static void a_short_path_that_falls_silent_fails_in_the_usual_time(void **state)
{
    start_on_short_path();
    post(IBV_WR_SEND, 1);
    expect_to_give_up_after(8 * TIMEOUT);
}

static void the_first_answer_of_a_far_peer_may_wait_in_a_queue(void **state)
{
    start_on_unknown_path();
    post(IBV_WR_SEND, 1);
    expect_a_late_answer_to_count(MILLISECONDS(850));
}

static void nothing_is_sent_after_the_last_retry(void **state)
{
    start_on_unknown_path();
    post(IBV_WR_SEND, 1);
    wait_for(MILLISECONDS(500));
    IGNORE_SENT();
    wait_for(MILLISECONDS(300));
    EXPECT_QUIET();
    expect_failure_within(MILLISECONDS(300));
}

static void the_first_answer_of_a_near_peer_may_wait_in_a_queue(void **state)
{
    post(IBV_WR_SEND, 1);
    expect_a_late_answer_to_count(MILLISECONDS(600));
}

static void responses_to_a_peer_may_fill_the_queue_ahead_of_our_first_request(void **state)
{
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 16 * MTU));
    post(IBV_WR_SEND, 1);
    expect_a_late_answer_to_count(MILLISECONDS(900));
}

static void a_long_queue_is_remembered_through_many_short_samples(void **state)
{
    struct rtt *rtt = &QP->congestion->rtt;

    start_on_short_path();
    for (int i = 0; i < 50; i++)
        rtt_measure(rtt, script.now - MILLISECONDS(300), 0, script.now);
    post(IBV_WR_SEND, 1);
    for (int i = 0; i < 50; i++)
        rtt_measure(rtt, script.now - MILLISECONDS(1), 0, script.now);
    expect_a_late_answer_to_count(MILLISECONDS(1900));
}

static void post_beside_probes_of_other_qps(void)
{
    start_on_short_path();
    post(IBV_WR_SEND, 1);
    wait_for(MILLISECONDS(10));
    for (int i = 0; i < 500; i++)
        rtt_note_probe(&QP->congestion->rtt, script.now);
}

static void the_probes_of_many_qps_may_fill_a_queue_each_way(void **state)
{
    post_beside_probes_of_other_qps();
    expect_a_late_answer_to_count(MILLISECONDS(750));
    post_beside_probes_of_other_qps();
    expect_failure_within(MILLISECONDS(900));
}

static void an_answer_to_a_later_request_shows_that_ours_is_in_no_queue(void **state)
{
    post_beside_probes_of_other_qps();
    wait_for(MILLISECONDS(290));
    rtt_measure(&QP->congestion->rtt, script.now - MICROSECONDS(100), 0, script.now);
    expect_to_give_up_after(8 * TIMEOUT - MILLISECONDS(300));
}

static void a_late_duplicate_shows_that_the_path_delivers(void **state)
{
    start_on_short_path();
    post(IBV_WR_SEND, 1);
    wait_for(MILLISECONDS(400));
    GIVE_ACK(-1, PLAIN_ACK);
    expect_a_late_answer_to_count(MILLISECONDS(400));
}

static void duplicates_do_not_keep_a_request_alive_for_ever(void **state)
{
    start_on_short_path();
    post(IBV_WR_SEND, 1);
    for (int i = 0; i < 200; i++) {
        wait_for(MILLISECONDS(10));
        GIVE_ACK(-1, PLAIN_ACK);
    }
    expect_failure_within(MILLISECONDS(200));
}

static void a_peer_at_another_psn_is_named_as_the_cause(void **state)
{
    post(IBV_WR_SEND, 1);
    GIVE_ACK(500, NAK_PSN_SEQUENCE);
    expect_to_give_up_after(8 * TIMEOUT);
    EXPECT_FAILED(PEER_PSN);
    assert_int_equal(QP->why.actual, (FIRST_PSN + 500) & PSN_MASK);
}

static void an_rnr_nak_waits_its_coded_time_whatever_rxe_sends_next(void **state)
{
    for (uint8_t code = 0; code < 32; code++) {
        start_with(14, 0, 1);
        for (int i = 0; i < 3; i++)
            post(IBV_WR_SEND, 1);
        EXPECT_SOME(3);
        GIVE_ACK(1, SYNDROME_RNR | code);
        COMPLETES(0, SUCCESS);
        GIVE_ACK(1, NAK_PSN_SEQUENCE);
        GIVE_ACK(1, SYNDROME_RNR | code);
        wait_for(rnr_timer_decode(code) - 1);
        EXPECT_QUIET();
        wait_for(1);
        EXPECT(OPCODE_SEND_ONLY, 1);
        EXPECT_QUIET();
        GIVE_ACK(1, PLAIN_ACK);
        COMPLETES(1, SUCCESS);
        EXPECT(OPCODE_SEND_ONLY, 2);
    }
}

static void rnr_retry_counts_and_7_is_forever(void **state)
{
    for (uint8_t count = 0; count <= 7; count++) {
        start_with(14, 7, count);
        post(IBV_WR_SEND, 1);
        for (int i = 0; i < 300; i++) {
            GIVE_ACK(0, SYNDROME_RNR | 1);
            wait_for(MICROSECONDS(10));
        }
        EXPECT_SOME(count == 7 ? 301 : count + 1);
        if (count < 7)
            COMPLETES(0, RNR_RETRY_EXC_ERR);
    }
}

static void arm_alternate_path(void)
{
    struct path alternate = host_path(LINK_ROCE, false, 3, 4);
    struct ibv_qp_attr attr = {.path_mig_state = IBV_MIG_REARM, .alt_port_num = 1, .alt_timeout = 15};
    int mask = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;

    assert_true(qp_may_modify(QP, &attr, mask, &(struct modify_refusal){0}));
    qp_modify(QP, &attr, mask, NULL, &alternate);
}

static void exhausted_retries_migrate_first(void **state)
{
    start_on_short_path();
    arm_alternate_path();
    post(IBV_WR_SEND, 1);
    assert_false(script.sent[0].migrated);
    wait_for(8 * TIMEOUT);
    IGNORE_SENT();
    assert_true(SENT.migrated && EVENTS(PATH_MIG) == 1 && script.host.path.destination.raw[15] == 4);
    expect_to_give_up_after(16 * TIMEOUT);
}

static void the_peer_migrates_us(void **state)
{
    arm_alternate_path();
    script.arrival = host_path(LINK_ROCE, false, 4, 3);
    GIVE(OPCODE_WRITE_ONLY, 0, .ack_request = true);
    EXPECT_DROPPED(ADDRESS);
    GIVE(OPCODE_WRITE_ONLY, 0, .ack_request = true, .migrated = true);
    EXPECT_ACK(0);
    assert_int_equal(EVENTS(PATH_MIG), 1);
}

static void the_program_migrates_us(void **state)
{
    arm_alternate_path();
    assert_true(endpoint_modify(&script.endpoint, &(struct ibv_qp_attr){0}, IBV_QP_PATH_MIG_STATE));
    assert_int_equal(QP->path.destination.raw[15], 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRIPTED(a_probe_is_one_packet_and_the_peer_says_whether_the_rest_was_lost),
        SCRIPTED(a_long_round_trip_is_learnt_from_a_request_that_was_probed),
        SCRIPTED(time_behind_earlier_requests_of_other_qps_costs_nothing),
        SCRIPTED(no_retry_is_spent_while_no_probe_can_leave),
        SCRIPTED(beside_a_silent_qp_another_shows_a_sign_of_life_before_it_takes_the_window),
        SCRIPTED(without_one_it_fails_in_the_usual_time),
        SCRIPTED(the_probe_for_a_sign_of_life_is_answered_and_changes_nothing),
        SCRIPTED(a_run_that_arrives_slowly_is_acknowledged_on_the_way),
        SCRIPTED(retry_cnt_allows_one_timeout_more_than_its_value),
        SCRIPTED(a_short_timeout_still_waits_half_a_second),
        SCRIPTED(timeout_0_never_gives_up),
        SCRIPTED(progress_refills_the_retries),
        SCRIPTED(a_peer_that_is_behind_costs_nothing),
        SCRIPTED(a_socket_that_overflows_costs_resends_but_no_retry),
        SCRIPTED(a_short_path_that_falls_silent_fails_in_the_usual_time),
        SCRIPTED(the_first_answer_of_a_far_peer_may_wait_in_a_queue),
        SCRIPTED(nothing_is_sent_after_the_last_retry),
        SCRIPTED(the_first_answer_of_a_near_peer_may_wait_in_a_queue),
        SCRIPTED(responses_to_a_peer_may_fill_the_queue_ahead_of_our_first_request),
        SCRIPTED(a_long_queue_is_remembered_through_many_short_samples),
        SCRIPTED(the_probes_of_many_qps_may_fill_a_queue_each_way),
        SCRIPTED(an_answer_to_a_later_request_shows_that_ours_is_in_no_queue),
        SCRIPTED(a_late_duplicate_shows_that_the_path_delivers),
        SCRIPTED(duplicates_do_not_keep_a_request_alive_for_ever),
        SCRIPTED(a_peer_at_another_psn_is_named_as_the_cause),
        SCRIPTED(an_rnr_nak_waits_its_coded_time_whatever_rxe_sends_next),
        SCRIPTED(rnr_retry_counts_and_7_is_forever),
        SCRIPTED(exhausted_retries_migrate_first),
        SCRIPTED(the_peer_migrates_us),
        SCRIPTED(the_program_migrates_us),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
