/* The reliable responder's checks, responses and errors. */
#include "script.h"

static void a_send_is_placed_and_acknowledged_only_on_request(void **state)
{
    for (int i = 0; i < 6; i++)
        post_receive(0, 2 * MTU);
    GIVE(OPCODE_SEND_FIRST, 0, .length = MTU);
    EXPECT_QUIET();
    GIVE(OPCODE_SEND_LAST_IMMEDIATE, 1, .length = 3, .payload = script.data + MTU, .immediate = 5, .ack_request = true);
    COMPLETES(0, SUCCESS);
    assert_true(COMPLETED.byte_len == MTU + 3 && COMPLETED.imm_data == 5 && COMPLETED.wc_flags == IBV_WC_WITH_IMM);
    assert_memory_equal(script.memory, script.data, MTU + 3);
    EXPECT_ACK(1);
    assert_true(SENT.msn == 1 && credits_decode(SENT.syndrome) == 4);
}

static void acks_merge_and_never_overtake_a_response(void **state)
{
    receive_packet((struct packet){.opcode = OPCODE_READ_REQUEST, .psn = 0, RETH(0, MTU + 1)});
    for (uint32_t psn = 2; psn < 5; psn++)
        receive_packet((struct packet){.opcode = OPCODE_WRITE_ONLY, .psn = psn, .ack_request = true});
    for (uint32_t room = 0; room < 2; room++) {
        script.link_room = room;
        assert_int_equal(qp_respond(QP, true), TRANSMIT_LINK_FULL);
    }
    script.link_room = 9;
    transmit();
    EXPECT(OPCODE_READ_RESPONSE_FIRST, 0);
    EXPECT(OPCODE_READ_RESPONSE_LAST, 1);
    EXPECT_ACK(4);
}

static void a_gap_gets_one_nak(void **state)
{
    GIVE(OPCODE_WRITE_ONLY, 1);
    EXPECT_NAK(0, NAK_PSN_SEQUENCE);
    GIVE(OPCODE_WRITE_ONLY, 2);
    EXPECT_DROPPED(PSN_MISMATCH);
    GIVE(OPCODE_WRITE_ONLY, 0);
    GIVE(OPCODE_WRITE_ONLY, 2);
    EXPECT_NAK(1, NAK_PSN_SEQUENCE);
}

static void an_rnr_nak_refuses_the_last_packet_of_a_write(void **state)
{
    GIVE(OPCODE_WRITE_FIRST, 0, RETH(0, MTU + 1), .length = MTU);
    GIVE(OPCODE_WRITE_LAST_IMMEDIATE, 1, .length = 1);
    EXPECT_NAK(1, SYNDROME_RNR | 12);
    GIVE(OPCODE_WRITE_ONLY, 2);
    EXPECT_DROPPED(NO_RECEIVE);
    assert_int_equal(script.memory[MTU], 0);
    post_receive(0, 0);
    GIVE(OPCODE_WRITE_LAST_IMMEDIATE, 1, .length = 1);
    COMPLETES(0, SUCCESS);
    assert_true(COMPLETED.opcode == IBV_WC_RECV_RDMA_WITH_IMM && COMPLETED.byte_len == MTU + 1);
}

static void an_rnr_nak_refuses_only_the_last_packet_of_a_run(void **state)
{
    GIVE(OPCODE_WRITE_ONLY_IMMEDIATE, 0, RETH(0, 3 * MTU), .length = 3 * MTU, .mtu = MTU);
    EXPECT_NAK(2, SYNDROME_RNR | 12);
    post_receive(0, 0);
    GIVE(OPCODE_WRITE_ONLY_IMMEDIATE, 0, RETH(0, 3 * MTU), .length = 3 * MTU, .mtu = MTU);
    COMPLETES(0, SUCCESS);
    assert_memory_equal(script.memory, script.data, (size_t)3 * MTU);
    GIVE(OPCODE_WRITE_ONLY_IMMEDIATE, 3, .dma_length = 3 * MTU, .length = 3 * MTU, .mtu = MTU);
    EXPECT_NAK(3, NAK_REMOTE_ACCESS);
}

static void a_duplicate_write_places_nothing_and_is_not_acknowledged_with_a_reads_psn(void **state)
{
    GIVE(OPCODE_WRITE_ONLY, 0);
    GIVE(OPCODE_READ_REQUEST, 1);
    EXPECT(OPCODE_READ_RESPONSE_ONLY, 1);
    GIVE(OPCODE_WRITE_ONLY, 0, RETH(0, 8), .length = 8);
    EXPECT_ACK(0);
    assert_true(SENT.msn == 2 && memory_is_untouched());
}

static void rxe_gets_no_ack_that_it_did_not_ask_for_while_it_resends_a_message(void **state)
{
    for (int round = 0; round < 2; round++) {
        GIVE(OPCODE_WRITE_FIRST, 0, RETH(0, 3 * MTU), .length = MTU);
        GIVE(OPCODE_WRITE_MIDDLE, 1, .length = MTU);
        EXPECT_QUIET();
        GIVE(OPCODE_WRITE_LAST, 2, .length = MTU, .ack_request = true);
        EXPECT_ACK(2);
    }
    GIVE(OPCODE_WRITE_MIDDLE, 1, .length = MTU, .ack_request = true);
    EXPECT_ACK(2);
    GIVE(OPCODE_WRITE_MIDDLE, 1, .length = MTU, .migrated = true);
    EXPECT_ACK(2);
}

static void a_duplicate_read_is_read_again_within_its_record(void **state)
{
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 3 * MTU));
    EXPECT_SOME(3);
    script.memory[2 * MTU] = 9;
    GIVE(OPCODE_READ_REQUEST, 1, RETH(MTU, 2 * MTU));
    EXPECT(OPCODE_READ_RESPONSE_FIRST, 1);
    EXPECT(OPCODE_READ_RESPONSE_LAST, 2);
    assert_true(script.last_payload[0] == 9 && SENT.msn == 1);
    GIVE(OPCODE_READ_REQUEST, 1, RETH(MTU, 2 * MTU + 1));
    GIVE(OPCODE_READ_REQUEST, 1, RETH(0, MTU));
    GIVE(OPCODE_READ_REQUEST, 0, .address = AT(0), .dma_length = 1);
    GIVE(OPCODE_READ_REQUEST, -1U, RETH(0, 1));
    GIVE(OPCODE_FETCH_ADD, 0, RETH(0, 0));
}

static void a_duplicate_read_that_asks_for_less_gets_only_that(void **state)
{
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 4 * MTU));
    EXPECT_SOME(4);
    GIVE(OPCODE_READ_REQUEST, 1, RETH(MTU, MTU + 8));
    EXPECT(OPCODE_READ_RESPONSE_FIRST, 1);
    EXPECT(OPCODE_READ_RESPONSE_LAST, 2);
    assert_int_equal(SENT.length, 8);
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 0));
    EXPECT(OPCODE_READ_RESPONSE_ONLY, 0);
    assert_int_equal(SENT.length, 0);
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 4 * MTU));
    EXPECT_SOME(4);
}

static void duplicates_for_two_parts_of_a_read_that_arrive_together_each_get_theirs(void **state)
{
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 4 * MTU));
    EXPECT_SOME(4);
    receive_packet((struct packet){.opcode = OPCODE_READ_REQUEST, .psn = 0, RETH(0, MTU)});
    GIVE(OPCODE_READ_REQUEST, 2, RETH(2 * MTU, MTU));
    EXPECT(OPCODE_READ_RESPONSE_ONLY, 0);
    EXPECT(OPCODE_READ_RESPONSE_ONLY, 2);
}

static void the_last_16_atomics_are_repeated_from_their_records(void **state)
{
    for (uint32_t psn = 0; psn <= MAX_RD_ATOMIC; psn++)
        GIVE(OPCODE_FETCH_ADD, psn, RETH(0, 0), .swap_add = 2);
    IGNORE_SENT();
    GIVE(OPCODE_FETCH_ADD, 0, RETH(0, 0), .swap_add = 2);
    GIVE(OPCODE_FETCH_ADD, 1, RETH(0, 0), .swap_add = 2);
    EXPECT(OPCODE_ATOMIC_ACKNOWLEDGE, 1);
    assert_int_equal(SENT.original, 2);
    assert_memory_equal(script.memory, &(uint64_t){34}, 8);
}

static void rxe_repeats_flush_and_atomic_write_with_address_0(void **state)
{
    host_persisted = 0;
    GIVE(OPCODE_ATOMIC_WRITE, 0, RETH(0, 8), .length = 8);
    assert_memory_equal(script.memory, script.data, 8);
    GIVE(OPCODE_FLUSH, 1, RETH(0, 100), .flush = FLUSH_PERSISTENT);
    GIVE(OPCODE_FLUSH, 2, RETH(MEMORY_SIZE, 100), .flush = FLUSH_PERSISTENT | FLUSH_WHOLE_REGION);
    EXPECT_SOME(3);
    GIVE(OPCODE_ATOMIC_WRITE, 0, .dma_length = 8, .length = 8);
    EXPECT(OPCODE_READ_RESPONSE_ONLY, 0);
    GIVE(OPCODE_FLUSH, 1, .flush = FLUSH_PERSISTENT);
    EXPECT(OPCODE_READ_RESPONSE_ONLY, 1);
    assert_true(SENT.length == 0 && host_persisted == 100 + MEMORY_SIZE);
}

/* Gives a request to a new QP, which must refuse it and change nothing. The address is an offset. */
static void refuses(struct packet request, uint8_t nak, enum cause cause, enum ibv_event_type event)
{
    request.address += AT(0);
    request.rkey ^= script.region->value;
    give_packet(request);
    EXPECT_NAK(request.psn, nak);
    assert_int_equal(script.endpoint.failure, cause);
    assert_true(QP->state == IBV_QPS_ERR && script.endpoint.events[event] == 1);
    assert_true(cause == CAUSE_MEMORY_FAULT || memory_is_untouched());
    give_packet(request);
    EXPECT_DROPPED(QP_STATE);
    script_start(IBV_QPT_RC);
}

#define INVALID(cause, ...)                                                                                            \
    refuses((struct packet){.opcode = __VA_ARGS__}, NAK_INVALID_REQUEST, CAUSE_##cause, IBV_EVENT_QP_REQ_ERR)
#define FORBIDDEN(cause, ...)                                                                                          \
    refuses((struct packet){.opcode = __VA_ARGS__}, NAK_REMOTE_ACCESS, CAUSE_##cause, IBV_EVENT_QP_ACCESS_ERR)

static void invalid_requests_are_refused(void **state)
{
    INVALID(OPCODE_UNKNOWN, 0x1f);
    INVALID(OPCODE_ORDER, OPCODE_SEND_MIDDLE, .length = MTU);
    INVALID(OPCODE_ORDER, OPCODE_WRITE_LAST, .length = 1);
    INVALID(PACKET_LENGTH, OPCODE_WRITE_FIRST, .dma_length = 2 * MTU, .length = MTU - 4);
    INVALID(PACKET_LENGTH, OPCODE_WRITE_ONLY, .dma_length = MTU + 4, .length = MTU + 4);
    INVALID(PACKET_LENGTH, OPCODE_WRITE_ONLY, .dma_length = MTU, .length = MTU, .mtu = MTU / 2);
    INVALID(MESSAGE_LENGTH, OPCODE_WRITE_ONLY, .dma_length = 8, .length = 9);
    INVALID(MESSAGE_LENGTH, OPCODE_WRITE_ONLY, .dma_length = 8, .length = 7);
    INVALID(MESSAGE_LENGTH, OPCODE_WRITE_FIRST, .dma_length = MTU, .length = MTU);
    INVALID(MESSAGE_LENGTH, OPCODE_WRITE_FIRST, .dma_length = MAX_MESSAGE_SIZE + 1, .length = MTU);
    INVALID(MESSAGE_LENGTH, OPCODE_READ_REQUEST, .dma_length = MAX_MESSAGE_SIZE + 1);
    INVALID(MESSAGE_LENGTH, OPCODE_READ_REQUEST, .length = 4);
    INVALID(MESSAGE_LENGTH, OPCODE_ATOMIC_WRITE, .dma_length = 8, .length = 4);
    INVALID(MESSAGE_LENGTH, OPCODE_ATOMIC_WRITE, .dma_length = 4, .length = 8);
    QP->attr.max_dest_rd_atomic = 0;
    INVALID(READ_RESOURCES, OPCODE_READ_REQUEST);
    refuses((struct packet){.opcode = OPCODE_FETCH_ADD, .address = 4, .swap_add = 1}, NAK_INVALID_REQUEST,
            CAUSE_MISALIGNED, IBV_EVENT_QP_ACCESS_ERR);
}

static void each_operation_needs_its_right_on_the_qp_and_the_key(void **state)
{
    static const struct {
        struct packet request;
        uint32_t right;
    } cases[] = {
        {{.opcode = OPCODE_WRITE_ONLY, .dma_length = 8, .length = 8}, IBV_ACCESS_REMOTE_WRITE},
        {{.opcode = OPCODE_ATOMIC_WRITE, .dma_length = 8, .length = 8}, IBV_ACCESS_REMOTE_WRITE},
        {{.opcode = OPCODE_READ_REQUEST, .dma_length = 8}, IBV_ACCESS_REMOTE_READ},
        {{.opcode = OPCODE_COMPARE_SWAP, .swap_add = 1}, IBV_ACCESS_REMOTE_ATOMIC},
        {{.opcode = OPCODE_FLUSH, .flush = FLUSH_GLOBAL}, ACCESS_FLUSH_GLOBAL},
        {{.opcode = OPCODE_FLUSH, .flush = FLUSH_GLOBAL | FLUSH_PERSISTENT}, ACCESS_FLUSH_PERSISTENT},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        QP->attr.qp_access_flags &= ~cases[i].right;
        refuses(cases[i].request, NAK_INVALID_REQUEST, CAUSE_QP_RIGHTS, IBV_EVENT_QP_REQ_ERR);
        script.region->grant.rights &= ~cases[i].right;
        refuses(cases[i].request, NAK_REMOTE_ACCESS, CAUSE_KEY_RIGHTS, IBV_EVENT_QP_ACCESS_ERR);
    }
}

static void bad_keys_ranges_and_memory_are_access_errors(void **state)
{
    FORBIDDEN(KEY_UNKNOWN, OPCODE_WRITE_ONLY, .rkey = 1, .dma_length = 1, .length = 1);
    FORBIDDEN(KEY_RANGE, OPCODE_WRITE_FIRST, .address = MEMORY_SIZE - MTU, .dma_length = MTU + 1, .length = MTU);
    FORBIDDEN(KEY_RANGE, OPCODE_READ_REQUEST, .address = -1ULL, .dma_length = 2);
    FORBIDDEN(KEY_RANGE, OPCODE_FETCH_ADD, .address = MEMORY_SIZE);
    script.region->grant.pd++;
    FORBIDDEN(KEY_DOMAIN, OPCODE_READ_REQUEST, .dma_length = 1);
    protect_memory();
    FORBIDDEN(MEMORY_FAULT, OPCODE_WRITE_ONLY, .dma_length = 99, .length = 99);
    protect_memory();
    FORBIDDEN(MEMORY_FAULT, OPCODE_READ_REQUEST, .dma_length = 99);
    protect_memory();
    FORBIDDEN(MEMORY_FAULT, OPCODE_FETCH_ADD);
    protect_memory();
    FORBIDDEN(MEMORY_FAULT, OPCODE_COMPARE_SWAP);
}

static void nothing_may_start_inside_a_message(void **state)
{
    post_receive(0, 2 * MTU);
    post_receive(0, 2 * MTU);
    GIVE(OPCODE_SEND_FIRST, 0, .length = MTU);
    GIVE(OPCODE_READ_REQUEST, 1);
    EXPECT_NAK(1, NAK_INVALID_REQUEST);
    COMPLETES(0, REM_INV_REQ_ERR);
    COMPLETES(1, WR_FLUSH_ERR);
    assert_int_equal(EVENTS(QP_REQ_ERR), 0);
}

static void a_receive_that_is_too_small_is_a_length_error(void **state)
{
    post_receive(0, 7);
    GIVE(OPCODE_SEND_ONLY, 0, .length = 8);
    EXPECT_NAK(0, NAK_INVALID_REQUEST);
    COMPLETES(0, LOC_LEN_ERR);
    assert_true(memory_is_untouched());
}

static void a_bad_receive_is_an_operational_error(void **state)
{
    for (int faults = 0; faults <= 1; faults++) {
        script_start(IBV_QPT_RC);
        protect_memory();
        post_receive(faults ? 0 : MEMORY_SIZE - 8, 9);
        GIVE(OPCODE_SEND_ONLY, 0, .length = 8);
        EXPECT_NAK(0, NAK_REMOTE_OPERATION);
        COMPLETES(0, LOC_PROT_ERR);
    }
}

static void a_region_cannot_be_invalidated(void **state)
{
    post_receive(0, 8);
    GIVE(OPCODE_SEND_ONLY_INVALIDATE, 0, .invalidate_rkey = script.region->value);
    EXPECT_NAK(0, NAK_REMOTE_ACCESS);
    COMPLETES(0, REM_INV_REQ_ERR);
}

static void a_message_whose_completion_is_lost_is_not_acknowledged(void **state)
{
    script.cq_room = 0;
    post_receive(0, 8);
    GIVE(OPCODE_SEND_ONLY, 0, .ack_request = true);
    EXPECT_FAILED(CQ_OVERRUN);
}

static void too_many_outstanding_reads_are_refused_after_the_others(void **state)
{
    script.link_room = 0;
    for (uint32_t psn = 0; psn <= MAX_RD_ATOMIC; psn++)
        GIVE(OPCODE_READ_REQUEST, psn, RETH(0, 1));
    script.link_room = SCRIPT_SLOTS;
    transmit();
    for (uint32_t psn = 0; psn < MAX_RD_ATOMIC; psn++)
        EXPECT(OPCODE_READ_RESPONSE_ONLY, psn);
    EXPECT_NAK(MAX_RD_ATOMIC, NAK_INVALID_REQUEST);
}

static void a_key_revoked_during_a_read_ends_it_even_if_the_qp_has_failed(void **state)
{
    for (int failed = 0; failed <= 1; failed++) {
        script_start(IBV_QPT_RC);
        script.link_room = 1;
        GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 3 * MTU));
        EXPECT(OPCODE_READ_RESPONSE_FIRST, 0);
        if (failed)
            GIVE(OPCODE_SEND_LAST, 3);
        assert_true(key_destroy(&script.host.keys, script.region));
        script.link_room = 9;
        transmit();
        EXPECT_NAK(1, NAK_REMOTE_ACCESS);
        assert_int_equal(EVENTS(QP_ACCESS_ERR) + EVENTS(QP_REQ_ERR), 1);
    }
}

static void a_late_duplicate_of_a_revoked_read_does_not_fail_the_qp(void **state)
{
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 1));
    EXPECT_SOME(1);
    assert_true(key_destroy(&script.host.keys, script.region));
    GIVE(OPCODE_READ_REQUEST, 0, RETH(0, 1));
    EXPECT_NAK(0, NAK_REMOTE_ACCESS);
    assert_int_equal(QP->state, IBV_QPS_RTS);
}

static void strangers_are_dropped_in_silence(void **state)
{
    GIVE(SERVICE_UC | OPCODE_WRITE_ONLY, 0);
    EXPECT_DROPPED(SERVICE);
    GIVE(OPCODE_READ_REQUEST, 0, .pkey = 0x8001);
    EXPECT_DROPPED(PKEY);
    GIVE(OPCODE_READ_REQUEST, 0, .pkey = 0x7fff);
    EXPECT_SOME(1);
    script.arrival.source.raw[15]++;
    GIVE(OPCODE_READ_REQUEST, 1);
    EXPECT_DROPPED(ADDRESS);
}

static void an_xrc_target_needs_a_known_srq_and_counts_no_credits(void **state)
{
    script_start(IBV_QPT_XRC_RECV);
    post_receive(0, 8);
    GIVE(SERVICE_XRC | OPCODE_SEND_ONLY, 0, .srq_number = HOST_SRQ_NUMBER, .length = 8, .ack_request = true);
    COMPLETES(0, SUCCESS);
    assert_int_equal(script.completions[0].srq_number, HOST_SRQ_NUMBER);
    EXPECT(SERVICE_XRC | OPCODE_ACKNOWLEDGE, 0);
    assert_int_equal(SENT.syndrome, CREDITS_NOT_COUNTED);
    GIVE(SERVICE_XRC | OPCODE_SEND_ONLY, 1, .srq_number = 1);
    EXPECT(SERVICE_XRC | OPCODE_ACKNOWLEDGE, 1);
    assert_int_equal(SENT.syndrome, NAK_INVALID_REQUEST);
    EXPECT_FAILED(XRC_SRQ);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRIPTED(a_send_is_placed_and_acknowledged_only_on_request),
        SCRIPTED(acks_merge_and_never_overtake_a_response),
        SCRIPTED(a_gap_gets_one_nak),
        SCRIPTED(an_rnr_nak_refuses_the_last_packet_of_a_write),
        SCRIPTED(an_rnr_nak_refuses_only_the_last_packet_of_a_run),
        SCRIPTED(a_duplicate_write_places_nothing_and_is_not_acknowledged_with_a_reads_psn),
        SCRIPTED(rxe_gets_no_ack_that_it_did_not_ask_for_while_it_resends_a_message),
        SCRIPTED(a_duplicate_read_is_read_again_within_its_record),
        SCRIPTED(a_duplicate_read_that_asks_for_less_gets_only_that),
        SCRIPTED(duplicates_for_two_parts_of_a_read_that_arrive_together_each_get_theirs),
        SCRIPTED(the_last_16_atomics_are_repeated_from_their_records),
        SCRIPTED(rxe_repeats_flush_and_atomic_write_with_address_0),
        SCRIPTED(invalid_requests_are_refused),
        SCRIPTED(each_operation_needs_its_right_on_the_qp_and_the_key),
        SCRIPTED(bad_keys_ranges_and_memory_are_access_errors),
        SCRIPTED(nothing_may_start_inside_a_message),
        SCRIPTED(a_receive_that_is_too_small_is_a_length_error),
        SCRIPTED(a_bad_receive_is_an_operational_error),
        SCRIPTED(a_region_cannot_be_invalidated),
        SCRIPTED(a_message_whose_completion_is_lost_is_not_acknowledged),
        SCRIPTED(too_many_outstanding_reads_are_refused_after_the_others),
        SCRIPTED(a_key_revoked_during_a_read_ends_it_even_if_the_qp_has_failed),
        SCRIPTED(a_late_duplicate_of_a_revoked_read_does_not_fail_the_qp),
        SCRIPTED(strangers_are_dropped_in_silence),
        SCRIPTED(an_xrc_target_needs_a_known_srq_and_counts_no_credits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
