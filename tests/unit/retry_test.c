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

static void expect_to_give_up_after(uint64_t nanoseconds)
{
    wait_for(nanoseconds - 1);
    assert_int_equal(QP->state, IBV_QPS_RTS);
    wait_for(1);
    assert_int_equal(script.completions[script.completions_seen++].wc.status, IBV_WC_RETRY_EXC_ERR);
    IGNORE_SENT();
}

static void a_probe_is_one_packet_and_its_ack_brings_the_rest(void **state)
{
    post(IBV_WR_SEND, 3 * MTU);
    EXPECT_SOME(3);
    wait_for(qp_deadline(QP) - script.now);
    EXPECT(OPCODE_SEND_FIRST, 0);
    assert_true(SENT.ack_request && COUNTED(TIMEOUTS) == 0);
    EXPECT_QUIET();
    GIVE_ACK(0, PLAIN_ACK);
    EXPECT(OPCODE_SEND_MIDDLE, 1);
    EXPECT(OPCODE_SEND_LAST, 2);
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
        SCRIPTED(a_probe_is_one_packet_and_its_ack_brings_the_rest),
        SCRIPTED(retry_cnt_allows_one_timeout_more_than_its_value),
        SCRIPTED(a_short_timeout_still_waits_half_a_second),
        SCRIPTED(timeout_0_never_gives_up),
        SCRIPTED(progress_refills_the_retries),
        SCRIPTED(a_peer_that_is_behind_costs_nothing),
        SCRIPTED(a_socket_that_overflows_costs_resends_but_no_retry),
        SCRIPTED(a_peer_at_another_psn_is_named_as_the_cause),
        SCRIPTED(an_rnr_nak_waits_its_coded_time_whatever_rxe_sends_next),
        SCRIPTED(rnr_retry_counts_and_7_is_forever),
        SCRIPTED(exhausted_retries_migrate_first),
        SCRIPTED(the_peer_migrates_us),
        SCRIPTED(the_program_migrates_us),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
