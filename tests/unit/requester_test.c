/* What the RC requester sends, and what it makes of responses. */
#include "script.h"

static void a_message_is_cut_at_the_mtu(void **state)
{
    struct send_wqe request = {.opcode = IBV_WR_SEND_WITH_IMM, .flags = IBV_SEND_SOLICITED, .immediate = 9};
    post_request(request, 2 * MTU + 1, script.region->value);
    EXPECT(OPCODE_SEND_FIRST, 0);
    assert_true(SENT.length == MTU && !SENT.solicited && !SENT.ack_request && SENT.dest_qp == PEER_QP);
    EXPECT(OPCODE_SEND_MIDDLE, 1);
    EXPECT(OPCODE_SEND_LAST_IMMEDIATE, 2);
    assert_true(SENT.length == 1 && SENT.solicited && SENT.ack_request && SENT.immediate == 9);
}

static void an_ack_completes_all_before_it_and_no_more(void **state)
{
    post_request((struct send_wqe){.opcode = IBV_WR_SEND}, 0, 0);
    post(IBV_WR_RDMA_WRITE, 1);
    post(IBV_WR_RDMA_WRITE, 2 * MTU);
    EXPECT_SOME(4);
    GIVE_ACK(2, PLAIN_ACK);
    COMPLETES(1, SUCCESS);
    GIVE_ACK(1, PLAIN_ACK);
    GIVE_ACK(4, PLAIN_ACK);
    GIVE_ACK(3, 0x65);
    GIVE_ACK(3, 0x40);
    EXPECT_QUIET();
    GIVE_ACK(3, PLAIN_ACK);
    COMPLETES(2, SUCCESS);
    assert_true(qp_deadline(QP) == NEVER);
}

static void an_empty_read_goes_alone_unless_the_peer_is_an_adapter(void **state)
{
    for (int is_adapter = 0; is_adapter <= 1; is_adapter++) {
        script_start(IBV_QPT_RC);
        post(IBV_WR_SEND, 1);
        EXPECT_SOME(1);
        GIVE(OPCODE_ACKNOWLEDGE, 0, .syndrome = PLAIN_ACK, .migrated = is_adapter);
        COMPLETES(0, SUCCESS);
        post(IBV_WR_RDMA_READ, 0);
        post(IBV_WR_RDMA_READ, 1);
        post(IBV_WR_RDMA_WRITE, 0);
        EXPECT_SOME(is_adapter ? 3 : 1);
        GIVE(OPCODE_READ_RESPONSE_ONLY, 1, .syndrome = PLAIN_ACK);
        COMPLETES(1, SUCCESS);
        EXPECT_SOME(is_adapter ? 0 : 1);
    }
}

static void a_sequence_nak_restarts_in_mid_message_once(void **state)
{
    post(IBV_WR_SEND, 1);
    post(IBV_WR_RDMA_WRITE, 3 * MTU);
    EXPECT_SOME(4);
    GIVE_ACK(2, NAK_PSN_SEQUENCE);
    COMPLETES(0, SUCCESS);
    EXPECT(OPCODE_WRITE_MIDDLE, 2);
    EXPECT(OPCODE_WRITE_LAST, 3);
    GIVE_ACK(2, NAK_PSN_SEQUENCE);
}

static void an_ack_at_or_past_an_outstanding_read_is_a_nak(void **state)
{
    for (uint32_t psn = 1; psn <= 2; psn++) {
        script_start(IBV_QPT_RC);
        post(IBV_WR_SEND, 1);
        post(IBV_WR_RDMA_READ, 1);
        post(IBV_WR_SEND, 1);
        EXPECT_SOME(3);
        GIVE_ACK(psn, PLAIN_ACK);
        COMPLETES(0, SUCCESS);
        EXPECT(OPCODE_READ_REQUEST, 1);
        EXPECT(OPCODE_SEND_ONLY, 2);
        GIVE_ACK(psn, PLAIN_ACK);
        EXPECT_QUIET();
        assert_int_equal(COUNTED(IMPLIED_NAKS), 1);
    }
}

static void resume_read_with(uint8_t opcode)
{
    post(IBV_WR_RDMA_READ, 2 * MTU + 5);
    EXPECT(OPCODE_READ_REQUEST, 0);
    GIVE(OPCODE_READ_RESPONSE_FIRST, 0, .length = MTU);
    GIVE(OPCODE_READ_RESPONSE_LAST, 2, .length = 5);
    EXPECT(OPCODE_READ_REQUEST, 1);
    assert_true(SENT.address == PEER_ADDRESS + MTU && SENT.dma_length == MTU + 5 && SENT.rkey == PEER_KEY);
    GIVE(opcode, 1, .length = MTU, .payload = script.data + MTU);
    GIVE(OPCODE_READ_RESPONSE_LAST, 2, .length = 5, .payload = &script.data[2 * MTU]);
    COMPLETES(0, SUCCESS);
    assert_memory_equal(script.memory, script.data, 2 * MTU + 5);
}

static void a_read_resumes_with_first_as_on_hfi1(void **state)
{
    resume_read_with(OPCODE_READ_RESPONSE_FIRST);
}

static void a_read_resumes_with_middle_as_on_rxe(void **state)
{
    resume_read_with(OPCODE_READ_RESPONSE_MIDDLE);
}

static void give_read_packets(uint32_t first, uint32_t end)
{
    for (uint32_t i = first; i < end; i++)
        GIVE(OPCODE_READ_RESPONSE_MIDDLE, i, .payload = script.data + i * MTU, .length = MTU);
}

static void a_gap_in_a_large_read_repeats_only_the_request_that_has_it(void **state)
{
    host_set_window(&script.host, 16 * MTU, false);
    post(IBV_WR_RDMA_READ, 16 * MTU);
    EXPECT_SOME(4);
    give_read_packets(0, 1);
    give_read_packets(2, 9);
    give_read_packets(10, 15);
    EXPECT(OPCODE_READ_REQUEST, 1);
    assert_int_equal(SENT.dma_length, 3 * MTU);
    EXPECT_QUIET();

    give_read_packets(1, 4);
    EXPECT(OPCODE_READ_REQUEST, 9);
    give_read_packets(9, 12);
    EXPECT_QUIET();
    give_read_packets(15, 16);
    COMPLETES(0, SUCCESS);
    assert_memory_equal(script.memory, script.data, 16 * MTU);
}

static void nothing_beyond_a_gap_is_kept_of_a_later_read(void **state)
{
    post(IBV_WR_RDMA_READ, 1);
    post(IBV_WR_RDMA_READ, 2 * MTU);
    EXPECT_SOME(2);
    give_read_packets(1, 2);
    EXPECT(OPCODE_READ_REQUEST, 0);
    EXPECT(OPCODE_READ_REQUEST, 1);
    assert_int_equal(script.memory[0] | script.memory[MTU], 0);
}

static void an_empty_read_has_key_0(void **state)
{
    post(IBV_WR_RDMA_READ, 0);
    EXPECT(OPCODE_READ_REQUEST, 0);
    assert_int_equal(SENT.rkey, 0);
    GIVE(OPCODE_READ_RESPONSE_ONLY, 0);
    COMPLETES(0, SUCCESS);
}

static void an_empty_response_leaves_inline_data_alone(void **state)
{
    post_request((struct send_wqe){.opcode = WR_FLUSH, .flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED}, 0, 0);
    EXPECT(OPCODE_FLUSH, 0);
    GIVE(OPCODE_READ_RESPONSE_ONLY, 0);
    COMPLETES(0, SUCCESS);
}

static void max_rd_atomic_is_exact_and_at_least_1(void **state)
{
    for (uint8_t limit = 0; limit <= 3; limit++) {
        script_open(IBV_QPT_RC, false);
        script.attr.max_rd_atomic = limit;
        script_connect();
        for (int i = 0; i < 5; i++)
            post(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
        EXPECT_SOME(MAX(limit, 1));
        GIVE(OPCODE_ATOMIC_ACKNOWLEDGE, 0, .original = 77);
        COMPLETES(0, SUCCESS);
        assert_memory_equal(script.memory, &(uint64_t){77}, 8);
        EXPECT_SOME(1);
    }
}

static void a_fence_waits_for_reads(void **state)
{
    post(IBV_WR_RDMA_READ, 1);
    post_request((struct send_wqe){.opcode = IBV_WR_SEND, .flags = IBV_SEND_FENCE}, 0, 0);
    EXPECT_SOME(1);
    GIVE(OPCODE_READ_RESPONSE_ONLY, 0, .length = 1);
    COMPLETES(0, SUCCESS);
    EXPECT(OPCODE_SEND_ONLY, 1);
}

static void credits_hold_back_sends_until_a_ghost_ack(void **state)
{
    post(IBV_WR_SEND, 1);
    GIVE_ACK(0, SYNDROME_ACK | 0);
    COMPLETES(0, SUCCESS);
    post(IBV_WR_SEND, 1);
    post(IBV_WR_RDMA_WRITE, 1);
    for (int i = 0; i < 4; i++)
        post(IBV_WR_SEND, 1);
    EXPECT_SOME(3);
    GIVE_ACK(0, SYNDROME_ACK | 2);
    EXPECT_SOME(2);
    GIVE_ACK(0, SYNDROME_ACK | 1);
    EXPECT_QUIET();
    GIVE_ACK(0, CREDITS_NOT_COUNTED);
    EXPECT_SOME(2);
}

static void the_rest_of_a_cut_run_does_not_wait_for_the_window(void **state)
{
    script.link_room = 1;
    post(IBV_WR_SEND, 2 * MTU);
    EXPECT(OPCODE_SEND_FIRST, 0);
    assert_int_equal(qp_request(QP, script.now), TRANSMIT_LINK_FULL);
    congestion_charge(&script.host.congestion, 1 << 20);
    script.link_room = 9;
    post(IBV_WR_SEND, 1);
    EXPECT(OPCODE_SEND_LAST, 1);
    assert_true(SENT.ack_request);
    assert_int_equal(qp_request(QP, script.now), TRANSMIT_WINDOW_FULL);
    congestion_charge(&script.host.congestion, -(1 << 20));
}

static void a_fatal_nak_fails_its_request_and_flushes_the_rest(void **state)
{
    static const enum ibv_wc_status statuses[] = {IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR};

    for (size_t i = 0; i < ARRAY_SIZE(statuses); i++) {
        script_start(IBV_QPT_RC);
        post(IBV_WR_SEND, 1);
        post_request((struct send_wqe){.opcode = IBV_WR_SEND}, 0, 0);
        post_request((struct send_wqe){.opcode = IBV_WR_SEND}, 0, 0);
        post_receive(0, 1);
        EXPECT_SOME(3);
        GIVE_ACK(1, NAK_INVALID_REQUEST + i);
        COMPLETES(0, SUCCESS);
        assert_int_equal(script.completions[script.completions_seen++].wc.status, statuses[i]);
        COMPLETES(2, WR_FLUSH_ERR);
        COMPLETES(3, WR_FLUSH_ERR);
        EXPECT_FAILED(REMOTE_NAK);
        assert_true(qp_deadline(QP) == NEVER && script.host.congestion.in_flight == 0);
    }
}

static void rxe_fails_a_read_half_way_with_the_requests_psn(void **state)
{
    post(IBV_WR_RDMA_READ, 3 * MTU);
    EXPECT_SOME(1);
    GIVE(OPCODE_READ_RESPONSE_FIRST, 0, .length = MTU);
    GIVE_ACK(0, NAK_REMOTE_ACCESS);
    COMPLETES(0, REM_ACCESS_ERR);
}

static void a_response_of_the_wrong_kind_fails(void **state)
{
    static const uint8_t pairs[][2] = {{IBV_WR_SEND, OPCODE_READ_RESPONSE_ONLY},
                                       {IBV_WR_RDMA_READ, OPCODE_ATOMIC_ACKNOWLEDGE},
                                       {IBV_WR_ATOMIC_CMP_AND_SWP, OPCODE_READ_RESPONSE_ONLY}};

    for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
        script_start(IBV_QPT_RC);
        post(pairs[i][0], 8);
        EXPECT_SOME(1);
        GIVE(pairs[i][1], 0, .length = 8);
        COMPLETES(0, BAD_RESP_ERR);
        assert_true(memory_is_untouched());
    }
}

static void a_response_of_the_wrong_length_fails(void **state)
{
    post(IBV_WR_RDMA_READ, 8);
    EXPECT_SOME(1);
    GIVE(OPCODE_READ_RESPONSE_ONLY, 0, .length = 12);
    COMPLETES(0, LOC_LEN_ERR);
    assert_true(memory_is_untouched());
}

static void a_bad_lkey_waits_for_the_work_before_it(void **state)
{
    post(IBV_WR_SEND, 1);
    post_request((struct send_wqe){.opcode = IBV_WR_SEND}, 1, 0);
    post(IBV_WR_SEND, 1);
    EXPECT_SOME(1);
    EXPECT_QUIET();
    GIVE_ACK(0, PLAIN_ACK);
    COMPLETES(0, SUCCESS);
    COMPLETES(1, LOC_PROT_ERR);
    COMPLETES(2, WR_FLUSH_ERR);
    EXPECT_FAILED(KEY_UNKNOWN);
}

static void a_bad_later_element_sends_nothing(void **state)
{
    struct ibv_sge sges[] = {{AT(0), MEMORY_SIZE, script.region->value}, {AT(1), MEMORY_SIZE, script.region->value}};
    assert_true(endpoint_post(&script.endpoint, &(struct send_wqe){.opcode = IBV_WR_SEND}, sges, 2));
    transmit();
    COMPLETES(0, LOC_PROT_ERR);
    EXPECT_FAILED(KEY_RANGE);
}

static void a_read_needs_local_write(void **state)
{
    script.region = host_register(&script.host, script.memory, 8, 0);
    post(IBV_WR_RDMA_READ, 8);
    EXPECT_SOME(1);
    GIVE(OPCODE_READ_RESPONSE_ONLY, 0, .length = 8);
    COMPLETES(0, LOC_PROT_ERR);
    EXPECT_FAILED(KEY_RIGHTS);
}

static void impossible_lengths_fail_locally(void **state)
{
    post(IBV_WR_ATOMIC_FETCH_AND_ADD, 4);
    COMPLETES(0, LOC_LEN_ERR);
    script_start(IBV_QPT_RC);
    post(IBV_WR_RDMA_WRITE, MAX_MESSAGE_SIZE + 1);
    COMPLETES(0, LOC_LEN_ERR);
}

static void a_local_operation_waits_its_turn_and_may_fail(void **state)
{
    post(IBV_WR_SEND, 1);
    post_request((struct send_wqe){.opcode = IBV_WR_LOCAL_INV, .immediate = script.region->value}, 0, 0);
    EXPECT_SOME(1);
    EXPECT_QUIET();
    GIVE_ACK(0, PLAIN_ACK);
    COMPLETES(0, SUCCESS);
    COMPLETES(1, MW_BIND_ERR);
}

static void faults_in_local_memory_fail_the_request(void **state)
{
    protect_memory();
    post(IBV_WR_SEND, 8);
    COMPLETES(0, LOC_PROT_ERR);
    EXPECT_FAILED(MEMORY_FAULT);

    script_start(IBV_QPT_RC);
    post(IBV_WR_RDMA_READ, 8);
    protect_memory();
    GIVE(OPCODE_READ_RESPONSE_ONLY, 0, .length = 8);
    COMPLETES(0, LOC_PROT_ERR);

    script_start(IBV_QPT_RC);
    post(IBV_WR_SEND, 8);
    protect_memory();
    wait_for(MILLISECONDS(10));
    COMPLETES(0, LOC_PROT_ERR);
    EXPECT_SOME(1);
}

static void a_full_completion_queue_is_fatal(void **state)
{
    script.cq_room = 0;
    post(IBV_WR_SEND, 1);
    post(IBV_WR_SEND, 1);
    EXPECT_SOME(2);
    GIVE_ACK(1, PLAIN_ACK);
    EXPECT_FAILED(CQ_OVERRUN);
    assert_int_equal(EVENTS(QP_FATAL), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRIPTED(a_message_is_cut_at_the_mtu),
        SCRIPTED(an_ack_completes_all_before_it_and_no_more),
        SCRIPTED(an_empty_read_goes_alone_unless_the_peer_is_an_adapter),
        SCRIPTED(a_sequence_nak_restarts_in_mid_message_once),
        SCRIPTED(an_ack_at_or_past_an_outstanding_read_is_a_nak),
        SCRIPTED(a_read_resumes_with_first_as_on_hfi1),
        SCRIPTED(a_read_resumes_with_middle_as_on_rxe),
        SCRIPTED(a_gap_in_a_large_read_repeats_only_the_request_that_has_it),
        SCRIPTED(nothing_beyond_a_gap_is_kept_of_a_later_read),
        SCRIPTED(an_empty_read_has_key_0),
        SCRIPTED(an_empty_response_leaves_inline_data_alone),
        SCRIPTED(max_rd_atomic_is_exact_and_at_least_1),
        SCRIPTED(a_fence_waits_for_reads),
        SCRIPTED(credits_hold_back_sends_until_a_ghost_ack),
        SCRIPTED(the_rest_of_a_cut_run_does_not_wait_for_the_window),
        SCRIPTED(a_fatal_nak_fails_its_request_and_flushes_the_rest),
        SCRIPTED(rxe_fails_a_read_half_way_with_the_requests_psn),
        SCRIPTED(a_response_of_the_wrong_kind_fails),
        SCRIPTED(a_response_of_the_wrong_length_fails),
        SCRIPTED(a_bad_lkey_waits_for_the_work_before_it),
        SCRIPTED(a_bad_later_element_sends_nothing),
        SCRIPTED(a_read_needs_local_write),
        SCRIPTED(impossible_lengths_fail_locally),
        SCRIPTED(a_local_operation_waits_its_turn_and_may_fail),
        SCRIPTED(faults_in_local_memory_fail_the_request),
        SCRIPTED(a_full_completion_queue_is_fatal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
