/* OPFN and TID RDMA, packet by packet. */
#include "script.h"

enum { LARGE = 3 * MTU + 13, PEER_JOB_KEY = 0x2b, PEER_FLOW_PSN = 0xabcde << 11, PEER_TOKEN = 0x123 };

#define HFI1_PARAMETERS (0x80ULL << 48 | 63ULL << 37 | 14ULL << 32 | 32 << 16 | 6 << 10 | 4 << 4 | 1)
#define PEER_PARAMETERS (14ULL << 32 | 7 << 26 | PEER_JOB_KEY << 16 | 1)
#define TIMEOUT (4096ULL << 14)

#define KDETH(...) .kdeth = {.version = 1, .job_key = OUR_QP & 0x3f, .verbs_qp = OUR_QP, __VA_ARGS__}
#define GRANTED (script.grants[script.sent_seen - 1])
#define EXPECT_TID(code)                                                                                               \
    (assert_true(script.sent_seen++ < script.sent_count), assert_int_equal(SENT.opcode, OPCODE_TID_##code),            \
     assert_int_equal(SENT.kdeth.verbs_qp, PEER_QP), assert_int_equal(SENT.kdeth.job_key, PEER_JOB_KEY))
#define EXPECT_GRANT(code, packets) (EXPECT_TID(code), assert_int_equal(GRANTED.wanted, packets))
#define EXPECT_DATA(code, index) (EXPECT_TID(code), assert_int_equal(SENT.psn, PEER_FLOW_PSN + (index)))
#define GIVE_WRITE_REQUEST(number, ...) GIVE(OPCODE_TID_WRITE_REQUEST, PSN(number), KDETH(), __VA_ARGS__)

static void start(void)
{
    script_open(IBV_QPT_RC, false);
    tid_attach(QP, &script.host.tid, &script.host.tid_peer);
    script.host.tid.min_length = LARGE;
    script.attr.rnr_retry = 0;
    script_connect();
}

static void give_opfn_request(uint64_t parameters)
{
    GIVE(OPCODE_COMPARE_SWAP, 0, .opfn = true, .address = UINT64_MAX, .compare = parameters);
}

/* The peer negotiates, so its requests go on from PSN 1 and ours start at 0. */
static int agreed(void **state)
{
    start();
    give_opfn_request(PEER_PARAMETERS);
    EXPECT(OPCODE_ATOMIC_ACKNOWLEDGE, 0);
    return 0;
}
#define AGREED(test) cmocka_unit_test_setup_teardown(test, agreed, script_teardown)

static void give_first_ack(bool announces)
{
    post(IBV_WR_SEND, 1);
    EXPECT(OPCODE_SEND_ONLY, 0);
    GIVE(OPCODE_ACKNOWLEDGE, 0, .syndrome = PLAIN_ACK, .opfn = announces);
    COMPLETES(0, SUCCESS);
}

static struct tid_grant peer_grant(uint32_t number, uint32_t serial, uint64_t wanted)
{
    return (struct tid_grant){.psn = PSN(number),
                              .serial = serial,
                              .wanted = wanted,
                              .length = LARGE,
                              .token = PEER_TOKEN,
                              .flow_psn = PEER_FLOW_PSN,
                              .finished_psn = PSN(-1)};
}

static void give_grant(uint8_t opcode, struct tid_grant grant)
{
    uint8_t bytes[TID_GRANT_SIZE];

    tid_grant_build(bytes, &grant);
    GIVE(opcode, opcode == OPCODE_TID_ACK ? grant.flow_psn : grant.psn, RETH(0, LARGE), .payload = bytes,
         .length = TID_GRANT_SIZE, KDETH(.verbs_psn = grant.psn, .flow_psn = grant.flow_psn));
}

static struct packet data_for(uint8_t opcode, const struct tid_grant *grant, uint32_t index)
{
    return (struct packet){.opcode = opcode,
                           .psn = grant->flow_psn + index,
                           .payload = script.data + grant->offset + index * MTU,
                           .length = MIN(MTU, grant->length - index * MTU),
                           KDETH(.token = grant->token, .offset = index * MTU, .flow_psn = grant->serial,
                                 .verbs_psn = grant->psn, .suppress_header = grant->wanted >> index > 1)};
}

static void give_data(uint8_t opcode, const struct tid_grant *grant, uint64_t packets)
{
    for (uint32_t i = 0; packets >> i; i++)
        if (packets >> i & 1)
            give_packet(data_for(opcode, grant, i));
}

static struct tid_grant accept_write(uint32_t rkey)
{
    GIVE_WRITE_REQUEST(1, .address = AT(0), .rkey = rkey, .dma_length = LARGE);
    EXPECT_GRANT(WRITE_RESPONSE, 0xf);
    return GRANTED;
}

static void the_opfn_request_follows_the_bit_and_has_no_completion(void **state)
{
    start();
    give_first_ack(true);
    assert_true(SENT.opfn);
    post(IBV_WR_RDMA_WRITE, LARGE);
    EXPECT(OPCODE_COMPARE_SWAP, 1);
    assert_true(SENT.address == UINT64_MAX && SENT.rkey == 0 && SENT.swap_add == 0);
    assert_int_equal(SENT.compare,
                     1ULL << 48 | 63ULL << 37 | 14ULL << 32 | 7 << 26 | 0x11 << 16 | 16 << 10 | 16 << 4 | 1);
    EXPECT_QUIET();
    GIVE(OPCODE_ATOMIC_ACKNOWLEDGE, 1, .syndrome = PLAIN_ACK, .original = PEER_PARAMETERS);
    EXPECT_TID(WRITE_REQUEST);
    assert_true(SENT.psn == PSN(2) && SENT.dma_length == LARGE && SENT.dest_qp == (PEER_QP & 0xff0000));
    assert_true(memory_is_untouched());
}

static void negotiation_and_tid_leave_a_full_send_queue_as_it_was_posted(void **state)
{
    start();
    script.link_room = 0;
    while (send_queue_vacancy(&QP->sq, 0))
        post(IBV_WR_RDMA_WRITE, LARGE);
    uint32_t depth = QP->sq.posted;
    script.link_room = UINT32_MAX;
    transmit();
    EXPECT(OPCODE_WRITE_ONLY, 0);
    GIVE(OPCODE_ACKNOWLEDGE, 0, .opfn = true, .syndrome = PLAIN_ACK);
    EXPECT(OPCODE_COMPARE_SWAP, 1);
    assert_true(QP->sq.oldest == 0 && QP->sq.cursor == 0 && QP->sq.fresh == 0);
    GIVE(OPCODE_ATOMIC_ACKNOWLEDGE, 1, .syndrome = PLAIN_ACK, .original = PEER_PARAMETERS);
    EXPECT_SOME(TID_MAX_WRITES);
    for (uint32_t i = 0; i < depth; i++)
        assert_int_equal(send_queue_at(&QP->sq, i)->opcode, IBV_WR_RDMA_WRITE);
    move_to(IBV_QPS_ERR);
    for (uint32_t i = 0; i < depth; i++)
        COMPLETES(i, WR_FLUSH_ERR);
}

static void a_peer_that_has_not_shown_the_bit_gets_no_opfn_request(void **state)
{
    start();
    give_first_ack(false);
    post(IBV_WR_RDMA_READ, LARGE);
    EXPECT(OPCODE_READ_REQUEST, 1);
    GIVE(OPCODE_TID_WRITE_DATA, 0, KDETH());
    EXPECT_DROPPED(SERVICE);
}

static void without_extensions_the_bit_is_neither_sent_nor_heeded(void **state)
{
    give_first_ack(true);
    assert_false(SENT.opfn);
    post(IBV_WR_RDMA_READ, TID_MIN_LENGTH);
    EXPECT(OPCODE_READ_REQUEST, 1);
    IGNORE_SENT();
    give_opfn_request(PEER_PARAMETERS);
    EXPECT_NAK(0, NAK_REMOTE_ACCESS);
    COMPLETES(1, WR_FLUSH_ERR);
}

static void a_refusal_or_the_parameters_of_hfi1_leave_requests_plain(void **state)
{
    const uint64_t replies[] = {0, 1, HFI1_PARAMETERS, PEER_PARAMETERS & ~(1 << 27)};

    for (size_t i = 0; i < ARRAY_SIZE(replies); i++) {
        start();
        give_first_ack(true);
        post(IBV_WR_RDMA_READ, LARGE);
        EXPECT(OPCODE_COMPARE_SWAP, 1);
        GIVE(OPCODE_ATOMIC_ACKNOWLEDGE, 1, .opfn = true, .syndrome = PLAIN_ACK, .original = replies[i]);
        EXPECT(OPCODE_READ_REQUEST, 2);
        EXPECT_QUIET();
    }
    start();
    give_opfn_request(HFI1_PARAMETERS);
    EXPECT(OPCODE_ATOMIC_ACKNOWLEDGE, 0);
    assert_int_equal(SENT.original, 1);
}

static void an_opfn_request_that_times_out_fails_the_wqe_behind_it(void **state)
{
    start();
    give_first_ack(true);
    post(IBV_WR_RDMA_WRITE, LARGE);
    wait_for(8 * TIMEOUT);
    COMPLETES(1, RETRY_EXC_ERR);
    IGNORE_SENT();
}

static void a_write_sends_what_is_granted_and_ends_on_its_tid_ack(void **state)
{
    post(IBV_WR_RDMA_WRITE, LARGE);
    post(IBV_WR_SEND, 1);
    EXPECT_TID(WRITE_REQUEST);
    EXPECT_QUIET();
    give_grant(OPCODE_TID_WRITE_RESPONSE, peer_grant(0, 1, 0xf));
    for (uint32_t i = 0; i < 3; i++) {
        EXPECT_DATA(WRITE_DATA, i);
        assert_true(SENT.kdeth.token == PEER_TOKEN && SENT.kdeth.offset == i * MTU && SENT.kdeth.suppress_header);
    }
    EXPECT_DATA(WRITE_DATA_LAST, 3);
    assert_true(SENT.length == 13 && !SENT.kdeth.suppress_header && SENT.kdeth.flow_psn == 1);

    give_grant(OPCODE_TID_ACK, peer_grant(0, 2, 0x5));
    EXPECT_DATA(WRITE_DATA, 0);
    EXPECT_DATA(WRITE_DATA, 2);
    give_grant(OPCODE_TID_ACK, peer_grant(0, 2, 0x5));
    GIVE_ACK(0, PLAIN_ACK);
    EXPECT_TID(WRITE_REQUEST);
    EXPECT_QUIET();

    GIVE(OPCODE_TID_ACK, 0, KDETH(.verbs_psn = PSN(0), .resync_psn = PSN(0)));
    COMPLETES(0, SUCCESS);
    assert_true(COMPLETED.opcode == IBV_WC_RDMA_WRITE && COMPLETED.byte_len == LARGE);
    EXPECT(OPCODE_SEND_ONLY, 1);
}

static void an_outage_between_two_grants_does_not_delay_later_probes(void **state)
{
    post(IBV_WR_RDMA_WRITE, LARGE);
    give_grant(OPCODE_TID_WRITE_RESPONSE, peer_grant(0, 1, 0x3));
    wait_for(MILLISECONDS(200));
    give_grant(OPCODE_TID_WRITE_RESPONSE, peer_grant(0, 2, 0xc));
    IGNORE_SENT();
    wait_for(TIMEOUT);
    EXPECT_TID(WRITE_REQUEST);
    IGNORE_SENT();
}

static void a_refusal_stands_for_a_lost_tid_ack(void **state)
{
    post(IBV_WR_RDMA_WRITE, LARGE);
    post(IBV_WR_RDMA_WRITE, LARGE);
    EXPECT_SOME(2);
    GIVE_ACK(1, NAK_REMOTE_ACCESS);
    COMPLETES(0, SUCCESS);
    COMPLETES(1, REM_ACCESS_ERR);
}

static void a_read_that_finds_the_link_full_owes_no_grant(void **state)
{
    script.link_room = 0;
    post(IBV_WR_RDMA_READ, LARGE);
    assert_int_equal(qp_request(QP, script.now), TRANSMIT_LINK_FULL);
    assert_false(qp_has_grants(QP));

    script.link_room = UINT32_MAX;
    transmit();
    EXPECT_GRANT(READ_REQUEST, 0);
    EXPECT_GRANT(READ_REQUEST, 0xf);
}

static void grants_for_what_is_not_in_the_request_get_nothing(void **state)
{
    const uint32_t ranges[][2] = {{1, LARGE}, {0, LARGE + 1}, {UINT32_MAX, 2}, {2, UINT32_MAX}};

    post(IBV_WR_RDMA_WRITE, LARGE);
    EXPECT_TID(WRITE_REQUEST);
    for (size_t i = 0; i < ARRAY_SIZE(ranges); i++) {
        struct tid_grant grant = peer_grant(0, 100, UINT64_MAX);
        grant.offset = ranges[i][0];
        grant.length = ranges[i][1];
        give_grant(OPCODE_TID_WRITE_RESPONSE, grant);
        give_grant(OPCODE_TID_READ_REQUEST, grant);
    }
    give_grant(OPCODE_TID_WRITE_RESPONSE, peer_grant(5, 100, 0xf));
    EXPECT_QUIET();
    give_grant(OPCODE_TID_WRITE_RESPONSE, peer_grant(0, 1, UINT64_MAX));
    EXPECT_SOME(4);
}

static void only_the_missing_packet_is_granted_again_and_the_last_byte_waits(void **state)
{
    struct tid_grant grant = accept_write(script.region->value);

    give_data(OPCODE_TID_WRITE_DATA, &grant, 0xd);
    EXPECT_GRANT(ACK, 0x2);
    assert_true(SENT.syndrome == NAK_PSN_SEQUENCE && GRANTED.repeated);
    grant = GRANTED;
    EXPECT_GRANT(ACK, 0);
    assert_true(script.memory[3 * MTU] && !script.memory[MTU] && !script.memory[LARGE - 1]);
    give_data(OPCODE_TID_WRITE_DATA, &grant, 0x2);
    EXPECT_TID(ACK);
    assert_true(SENT.kdeth.verbs_psn == PSN(1) && SENT.length == 0);
    assert_memory_equal(script.memory, script.data, LARGE);

    memset(script.memory, 0, LARGE);
    give_data(OPCODE_TID_WRITE_DATA, &grant, 0xf);
    GIVE_WRITE_REQUEST(1, RETH(0, LARGE));
    EXPECT_TID(ACK);
    assert_true(SENT.kdeth.verbs_psn == PSN(1) && memory_is_untouched());
}

static void a_later_write_waits_for_the_hole_before_it_and_is_not_sent_again(void **state)
{
    struct tid_grant first = accept_write(script.region->value);

    GIVE_WRITE_REQUEST(2, RETH(0, LARGE));
    EXPECT_GRANT(WRITE_RESPONSE, 0xf);
    struct tid_grant second = GRANTED;
    give_data(OPCODE_TID_WRITE_DATA, &first, 0xd);
    EXPECT_GRANT(ACK, 0x2);
    first = GRANTED;
    IGNORE_SENT();
    second.offset = 1; /* other bytes for the same place */
    give_data(OPCODE_TID_WRITE_DATA, &second, 0xf);
    assert_memory_equal(script.memory, script.data, MTU);
    assert_int_equal(script.memory[MTU], 0);

    give_data(OPCODE_TID_WRITE_DATA, &first, 0x2);
    EXPECT_TID(ACK);
    EXPECT_TID(ACK);
    assert_true(SENT.kdeth.verbs_psn == PSN(2) && SENT.length == 0);
    assert_memory_equal(script.memory, script.data + 1, LARGE);
}

static void a_read_grants_with_its_own_psn(void **state)
{
    post(IBV_WR_RDMA_READ, LARGE);
    post(IBV_WR_RDMA_WRITE, 1);
    EXPECT_GRANT(READ_REQUEST, 0);
    EXPECT_GRANT(READ_REQUEST, 0xf);
    assert_true(SENT.psn == PSN(0) && SENT.address == PEER_ADDRESS && SENT.dma_length == LARGE);
    struct tid_grant grant = GRANTED;
    give_data(OPCODE_TID_READ_RESPONSE, &grant, 0xe);
    EXPECT_GRANT(READ_REQUEST, 0x1);
    grant = GRANTED;
    EXPECT_GRANT(READ_REQUEST, 0);
    EXPECT_QUIET();
    assert_false(script.memory[LARGE - 1]);
    give_data(OPCODE_TID_READ_RESPONSE, &grant, 0x1);
    COMPLETES(0, SUCCESS);
    assert_memory_equal(script.memory, script.data, LARGE);
    EXPECT(OPCODE_WRITE_ONLY, 1);
}

static void a_read_is_served_and_a_probe_echoed(void **state)
{
    give_grant(OPCODE_TID_READ_REQUEST, peer_grant(1, 1, 0));
    EXPECT_TID(READ_RESPONSE);
    assert_true(SENT.length == 0 && SENT.kdeth.flow_psn == 1 && SENT.kdeth.verbs_psn == PSN(1));
    give_grant(OPCODE_TID_READ_REQUEST, peer_grant(1, 2, 0x9));
    EXPECT_DATA(READ_RESPONSE, 0);
    EXPECT_DATA(READ_RESPONSE, 3);
    assert_int_equal(QP->responder.expected_psn, PSN(2));
}

static void data_must_match_its_token_generation_and_job_key(void **state)
{
    struct tid_grant grant = accept_write(script.region->value);
    struct packet good = data_for(OPCODE_TID_WRITE_DATA, &grant, 0), bad[] = {good, good, good, good, good};

    bad[0].kdeth.token ^= 0x100;
    bad[1].psn += 1 << 11;
    bad[2].psn += 4;
    bad[3].kdeth.job_key++;
    bad[4].opcode = OPCODE_TID_READ_RESPONSE;
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        give_packet(bad[i]);
    assert_true(memory_is_untouched() && QP->state == IBV_QPS_RTS);
    good.kdeth.offset = 64;
    give_packet(good);
    EXPECT_NAK(1, NAK_INVALID_REQUEST);
    assert_true(memory_is_untouched());
}

static void a_token_dies_with_its_window(void **state)
{
    struct key *window = host_window(&script.host, KEY_WINDOW_2);
    struct window_bind bind = {AT(0), LARGE, window->value, script.region->value, IBV_ACCESS_REMOTE_WRITE};
    struct diagnosis why;

    assert_int_equal(key_bind(&script.host.keys, &bind, HOST_PD, OUR_QP, &why), CAUSE_NONE);
    struct tid_grant grant = accept_write(bind.rkey);
    assert_false(
        key_invalidate(&script.host.keys, &(struct key_request){.key = bind.rkey, .pd = HOST_PD}, false, &why));
    give_data(OPCODE_TID_WRITE_DATA, &grant, 0xf);
    EXPECT_NAK(1, NAK_REMOTE_ACCESS);
    EXPECT_FAILED(KEY_REVOKED);
    assert_true(memory_is_untouched() && EVENTS(QP_ACCESS_ERR) == 1);
}

static void a_token_dies_with_its_qp(void **state)
{
    for (int reset = 0; reset < 2; reset++) {
        agreed(state);
        struct tid_grant grant = accept_write(script.region->value);
        assert_true(move_to(reset ? IBV_QPS_RESET : IBV_QPS_ERR));
        assert_true(host_is_idle(&script.host));
        if (reset) {
            script_connect();
            give_opfn_request(PEER_PARAMETERS);
            EXPECT(OPCODE_ATOMIC_ACKNOWLEDGE, 0);
            accept_write(script.region->value);
        }
        give_data(OPCODE_TID_WRITE_DATA, &grant, 0x7);
        assert_true(memory_is_untouched());
    }
}

static void malformed_and_misplaced_requests_are_invalid(void **state)
{
    for (int kind = 0; kind < 5; kind++) {
        agreed(state);
        if (kind < 2)
            accept_write(script.region->value);
        else
            GIVE(kind == 2 ? OPCODE_WRITE_FIRST : OPCODE_WRITE_ONLY, 1, RETH(0, kind == 2 ? LARGE : MTU),
                 .length = MTU);
        if (kind == 0)
            GIVE(OPCODE_READ_REQUEST, 2, RETH(0, 1));
        else if (kind == 1 || kind == 2)
            give_grant(OPCODE_TID_READ_REQUEST, peer_grant(2, 1, 0xf));
        else
            GIVE(kind == 3 ? OPCODE_TID_READ_REQUEST : OPCODE_TID_WRITE_REQUEST, PSN(2), KDETH(), RETH(0, 0));
        EXPECT_NAK(2, NAK_INVALID_REQUEST);
        EXPECT_QUIET();
    }
}

/* The sinks of earlier releases send these when they have no flow. */
static void an_rnr_nak_does_not_spend_rnr_retry(void **state)
{
    post(IBV_WR_RDMA_WRITE, LARGE);
    for (int i = 0; i < 20; i++) {
        EXPECT_TID(WRITE_REQUEST);
        GIVE_ACK(0, SYNDROME_RNR | 14);
        EXPECT_QUIET();
        wait_for(rnr_timer_decode(14));
    }
    EXPECT_TID(WRITE_REQUEST);
}

static void a_read_behind_an_rnr_nak_is_not_probed_for(void **state)
{
    QP->attr.rnr_retry = 7;
    post(IBV_WR_SEND, 1);
    post(IBV_WR_RDMA_READ, LARGE);
    EXPECT_SOME(3);
    GIVE_ACK(0, SYNDROME_RNR | 21);
    wait_for(rnr_timer_decode(21) - 1);
    EXPECT_QUIET();
    wait_for(1);
    EXPECT(OPCODE_SEND_ONLY, 0);
    GIVE_ACK(0, PLAIN_ACK);
    COMPLETES(0, SUCCESS);
    EXPECT_GRANT(READ_REQUEST, 0);
}

static void without_a_flow_a_request_is_plain_and_the_peers_is_still_granted(void **state)
{
    script.host.tid.max_flows = 0;
    post(IBV_WR_RDMA_READ, LARGE);
    EXPECT(OPCODE_READ_REQUEST, 0);
    assert_int_equal(COUNTED(TID_FLOWS_EXHAUSTED), 1);
    accept_write(script.region->value);
}

static void a_long_path_is_left_to_plain_rc_unless_it_loses_often(void **state)
{
    struct rtt *rtt = &script.host.congestion.rtt;

    for (int i = 0; i < 2; i++)
        rtt_measure(rtt, script.now - MILLISECONDS(20), 0, script.now);
    post(IBV_WR_RDMA_WRITE, LARGE);
    EXPECT(OPCODE_WRITE_FIRST, 0);
    IGNORE_SENT();
    rtt_note_loss(rtt, script.now - MILLISECONDS(200));
    rtt_note_loss(rtt, script.now);
    post(IBV_WR_RDMA_WRITE, LARGE);
    EXPECT_TID(WRITE_REQUEST);
}

static void a_peer_that_loses_packets_does_not_wait_for_the_budget_or_hold_it(void **state)
{
    struct rtt *rtt = &script.host.tid_peer.inbound.rtt;

    rtt_measure(rtt, script.now, 0, script.now);
    script.host.tid.granted = script.host.tid.budget;
    GIVE_WRITE_REQUEST(1, RETH(0, LARGE));
    EXPECT_QUIET();
    rtt_note_loss(rtt, script.now);
    transmit();
    EXPECT_GRANT(WRITE_RESPONSE, 0xf);
    script.host.tid.granted -= script.host.tid.budget;
    assert_int_equal(script.host.tid.granted, 0);
}

static void a_request_after_our_reset_resumes_the_agreement(void **state)
{
    start();
    GIVE_WRITE_REQUEST(0, RETH(0, LARGE));
    EXPECT(OPCODE_TID_WRITE_RESPONSE, 0);
    assert_true(SENT.kdeth.job_key == (PEER_QP & 0x3f) && GRANTED.wanted == 0xf);
}

static void a_write_that_a_reset_has_lost_is_never_said_to_be_finished(void **state)
{
    start();
    GIVE(OPCODE_TID_WRITE_REQUEST, PSN(0), KDETH(.flow_psn = 1), RETH(0, LARGE));
    GIVE_WRITE_REQUEST(-1, RETH(0, LARGE));
    GIVE(OPCODE_TID_RESYNC, 2047, KDETH());
    EXPECT_QUIET();
}

static void the_grants_of_a_peer_that_was_reset_may_start_again_at_1(void **state)
{
    for (uint32_t i = 0; i < 2; i++) {
        post(IBV_WR_RDMA_WRITE, LARGE);
        give_grant(OPCODE_TID_WRITE_RESPONSE, peer_grant(i, i ? 1 : 500, 0xf));
        EXPECT_SOME(1 + 4);
        GIVE(OPCODE_TID_ACK, 0, KDETH(.verbs_psn = PSN(i), .resync_psn = PSN(i)));
        COMPLETES(i, SUCCESS);
        give_grant(OPCODE_TID_READ_REQUEST, peer_grant(1 + i, i ? 1 : 500, 0xf));
        EXPECT_SOME(4);
    }
}

static void a_read_whose_data_trickles_in_spends_no_retry(void **state)
{
    post(IBV_WR_RDMA_READ, LARGE);
    EXPECT_SOME(2);
    struct tid_grant grant = GRANTED;
    for (uint32_t i = 0; i < 4; i++) {
        wait_for(6 * TIMEOUT);
        give_data(OPCODE_TID_READ_RESPONSE, &grant, 1U << i);
    }
    COMPLETES(0, SUCCESS);
    IGNORE_SENT();
}

static void a_timeout_sends_resync(void **state)
{
    post(IBV_WR_RDMA_WRITE, LARGE);
    give_grant(OPCODE_TID_WRITE_RESPONSE, peer_grant(0, 1, 0xf));
    wait_for(TIMEOUT);
    IGNORE_SENT();
    wait_for(qp_deadline(QP) - script.now);
    EXPECT_TID(RESYNC);
    assert_int_equal(SENT.psn, PEER_FLOW_PSN + 2047);
    EXPECT_TID(WRITE_REQUEST);
}

static void resync_renumbers_what_is_missing(void **state)
{
    struct tid_grant old = accept_write(script.region->value);

    give_data(OPCODE_TID_WRITE_DATA, &old, 0x1);
    GIVE(OPCODE_TID_RESYNC, old.flow_psn | 2047, KDETH());
    EXPECT_TID(ACK);
    assert_int_equal(SENT.psn, old.flow_psn | 2047);
    EXPECT_GRANT(ACK, 0xe);
    struct tid_grant grant = GRANTED;
    assert_int_equal(grant.flow_psn, (old.flow_psn | 2047) + 1);
    GIVE(OPCODE_TID_RESYNC, old.flow_psn | 2047, KDETH());
    assert_int_equal(COUNTED(TID_RESYNCS), 1);
    give_data(OPCODE_TID_WRITE_DATA, &old, 0xe);
    assert_false(script.memory[MTU]);
    give_data(OPCODE_TID_WRITE_DATA, &grant, 0xe);
    assert_memory_equal(script.memory, script.data, LARGE);
    IGNORE_SENT();
}

static void an_abandoned_write_holds_nothing_and_goes_on_when_the_peer_does(void **state)
{
    accept_write(script.region->value);
    assert_false(host_is_idle(&script.host));
    wait_for(MILLISECONDS(30));
    assert_true(host_is_idle(&script.host) && qp_deadline(QP) == NEVER);
    wait_for(1000 * TIMEOUT);
    assert_true(QP->state == IBV_QPS_RTS && EVENTS(QP_FATAL) == 0);
    IGNORE_SENT();
    GIVE_WRITE_REQUEST(1, RETH(0, LARGE));
    EXPECT_TID(ACK);
    EXPECT_GRANT(ACK, 0);
}

static void data_that_comes_after_a_stall_lets_the_next_write_be_granted(void **state)
{
    struct tid_grant grant = accept_write(script.region->value);

    give_data(OPCODE_TID_WRITE_DATA, &grant, 0x8);
    wait_for(2 * TIMEOUT);
    give_data(OPCODE_TID_WRITE_DATA, &grant, 0x7);
    IGNORE_SENT();
    GIVE_WRITE_REQUEST(2, RETH(0, LARGE));
    EXPECT_GRANT(WRITE_RESPONSE, 0xf);
}

static void one_packet_after_a_stall_starts_the_timer_again(void **state)
{
    struct tid_grant grant = accept_write(script.region->value);

    wait_for(2 * TIMEOUT);
    assert_true(qp_deadline(QP) == NEVER);
    give_data(OPCODE_TID_WRITE_DATA, &grant, 0x1);
    assert_true(qp_deadline(QP) != NEVER);
    IGNORE_SENT();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRIPTED(the_opfn_request_follows_the_bit_and_has_no_completion),
        SCRIPTED(negotiation_and_tid_leave_a_full_send_queue_as_it_was_posted),
        SCRIPTED(a_peer_that_has_not_shown_the_bit_gets_no_opfn_request),
        SCRIPTED(without_extensions_the_bit_is_neither_sent_nor_heeded),
        SCRIPTED(a_refusal_or_the_parameters_of_hfi1_leave_requests_plain),
        SCRIPTED(an_opfn_request_that_times_out_fails_the_wqe_behind_it),
        AGREED(a_write_sends_what_is_granted_and_ends_on_its_tid_ack),
        AGREED(an_outage_between_two_grants_does_not_delay_later_probes),
        AGREED(a_refusal_stands_for_a_lost_tid_ack),
        AGREED(a_read_that_finds_the_link_full_owes_no_grant),
        AGREED(grants_for_what_is_not_in_the_request_get_nothing),
        AGREED(only_the_missing_packet_is_granted_again_and_the_last_byte_waits),
        AGREED(a_later_write_waits_for_the_hole_before_it_and_is_not_sent_again),
        AGREED(a_read_grants_with_its_own_psn),
        AGREED(a_read_is_served_and_a_probe_echoed),
        AGREED(data_must_match_its_token_generation_and_job_key),
        AGREED(a_token_dies_with_its_window),
        AGREED(a_token_dies_with_its_qp),
        AGREED(malformed_and_misplaced_requests_are_invalid),
        AGREED(an_rnr_nak_does_not_spend_rnr_retry),
        AGREED(a_read_behind_an_rnr_nak_is_not_probed_for),
        AGREED(without_a_flow_a_request_is_plain_and_the_peers_is_still_granted),
        AGREED(a_long_path_is_left_to_plain_rc_unless_it_loses_often),
        AGREED(a_peer_that_loses_packets_does_not_wait_for_the_budget_or_hold_it),
        SCRIPTED(a_request_after_our_reset_resumes_the_agreement),
        SCRIPTED(a_write_that_a_reset_has_lost_is_never_said_to_be_finished),
        AGREED(the_grants_of_a_peer_that_was_reset_may_start_again_at_1),
        AGREED(a_read_whose_data_trickles_in_spends_no_retry),
        AGREED(a_timeout_sends_resync),
        AGREED(resync_renumbers_what_is_missing),
        AGREED(an_abandoned_write_holds_nothing_and_goes_on_when_the_peer_does),
        AGREED(data_that_comes_after_a_stall_lets_the_next_write_be_granted),
        AGREED(one_packet_after_a_stall_starts_the_timer_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
