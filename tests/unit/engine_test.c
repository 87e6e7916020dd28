/* What the simulator leaves out of the engine: stray packets, multicast, migration, faults and fork. */
#include <errno.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/hold.h"
#include "engine/multicast.h"
#include "engine/peer.h"
#include "engine/write_turns.h"
#include "engine_fixture.h"
#include "os/clock.h"
#include "os/control.h"
#include "wire/aeth.h"

enum { UD_SEND = SERVICE_UD | OPCODE_SEND_ONLY };

static uint64_t virtual_time;

static uint64_t read_clock(struct worker *worker)
{
    return virtual_time;
}

/* There is no background thread: the test runs each round. */
static void wake_nobody(struct worker *worker)
{
}

static int set_up(void **state)
{
    static const struct worker_ops ops = {FIXTURE_OPS, .now = read_clock, .recent = read_clock, .wake = wake_nobody};

    virtual_time = MILLISECONDS(1000);
    fixture_open(&ops);
    return 0;
}

static int tear_down(void **state)
{
    fixture_close();
    return 0;
}

static struct round run_round(uint64_t ack_delay)
{
    worker_lock(WORKER);
    struct round round = worker_run(WORKER, virtual_time, ack_delay);
    worker_release(WORKER);
    return round;
}

static struct round deliver(struct arrival arrival)
{
    fixture_arrive(arrival);
    return run_round(0);
}

static void qp_numbers_carry_the_slot_and_skip_those_in_use(void **state)
{
    struct test_qp *first = test_qp_create(IBV_QPT_RC);

    /* As after all of them have had their turn. */
    WORKER->shards[0].next_serial = 0;
    struct test_qp *second = test_qp_create(IBV_QPT_RC);
    assert_int_not_equal(first->eqp.qp.number, second->eqp.qp.number);
    assert_int_equal(qpn_slot(second->eqp.qp.number), OWN_SLOT);
    assert_ptr_equal(worker_find_qp(WORKER, first->eqp.qp.number), &first->eqp);
    test_qp_destroy(first);
    test_qp_destroy(second);
}

static void packets_that_are_for_no_qp_are_counted_on_the_port(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    struct arrival unknown = arrival_for(qp, OPCODE_WRITE_ONLY, 0), other_format = unknown, other_port = unknown,
                   to_group = unknown;
    struct port second_port = {0};

    unknown.packet.dest_qp ^= 1;
    deliver(unknown);
    to_group.path.destination = gid_from_ipv4((uint8_t[]){239, 0, 0, 1});
    deliver(to_group);
    other_port.port = &second_port;
    deliver(other_port);
    other_format.path.format = LINK_IB;
    deliver(other_format);

    assert_int_equal(fixture.drops, 4);
    assert_int_equal(fixture.drop_cause, CAUSE_LINK_FORMAT);
    assert_int_equal(port_counter(&fixture.port, COUNTER_DROPPED_PACKETS), 3);
    assert_int_equal(port_counter(&second_port, COUNTER_DROPPED_PACKETS), 1);
    assert_int_equal(qp->eqp.counters[COUNTER_RECEIVED_PACKETS], 0);
    assert_int_equal(fixture.sent_count, 0);
    test_qp_destroy(qp);
}

static void a_bad_qkey_is_counted_on_the_port(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_UD, 2);
    struct arrival arrival = arrival_for(qp, UD_SEND, 0);

    test_qp_post_receive(qp);
    arrival.packet.qkey++;
    deliver(arrival);
    assert_int_equal(fixture.drop_cause, CAUSE_QKEY);
    assert_int_equal(port_counter(&fixture.port, COUNTER_BAD_QKEY), 1);
    assert_int_equal(qp->eqp.counters[COUNTER_DROPPED_PACKETS], 1);
    test_qp_destroy(qp);
}

static void a_port_that_is_down_neither_sends_nor_receives(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);

    fixture.port.down = true;
    test_qp_post_send(qp);
    deliver(arrival_for(qp, OPCODE_WRITE_ONLY, 0));
    assert_int_equal(fixture.sent_count, 0);
    assert_int_equal(qp->eqp.counters[COUNTER_RECEIVED_PACKETS], 0);

    fixture.port.down = false;
    virtual_time = WORKER->timers.earliest;
    run_round(0);
    assert_int_equal(fixture.sent_count, 1);
    assert_int_equal(LAST_SENT.packet.opcode, OPCODE_SEND_ONLY);
    test_qp_destroy(qp);
}

static void a_datagram_waits_for_a_receive_but_not_for_ever(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_UD, 2);

    fixture.supply = RECEIVE_EXPECTED;
    struct round round = deliver(arrival_for(qp, UD_SEND, 0));
    assert_int_equal(qp->completions + fixture.drops, 0);
    assert_in_range(round.again_at, virtual_time + 1, virtual_time + MILLISECONDS(1));
    test_qp_post_receive(qp);
    run_round(0);
    assert_int_equal(qp->completions, 1);

    deliver(arrival_for(qp, UD_SEND, 1));
    assert_int_equal(fixture.drops, 0);
    virtual_time += MILLISECONDS(20);
    assert_int_equal(run_round(0).packets, 1);
    assert_int_equal(fixture.drop_cause, CAUSE_NO_RECEIVE);
    test_qp_destroy(qp);
}

static void move(struct test_qp *qp, enum ibv_qp_state state)
{
    assert_int_equal(test_qp_modify(qp, (struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE, NULL, NULL), 0);
}

static void a_held_packet_delays_only_its_own_qp(void **state)
{
    struct test_qp *full = test_qp_connect(IBV_QPT_UC, 2), *other = test_qp_connect(IBV_QPT_UD, 2);

    fixture.supply = RECEIVE_EXPECTED;
    test_qp_post_receive(other);
    fixture_arrive(arrival_for(full, SERVICE_UC | OPCODE_SEND_ONLY, 0));
    fixture_arrive(arrival_for(full, SERVICE_UC | OPCODE_WRITE_ONLY, 1));
    deliver(arrival_for(other, UD_SEND, 0));
    assert_int_equal(other->completions, 1);
    assert_int_equal(full->eqp.counters[COUNTER_RECEIVED_PACKETS], 0);

    test_qp_post_receive(full);
    assert_int_equal(run_round(0).again_at, NEVER);
    assert_int_equal(full->completions, 1);
    assert_int_equal(full->eqp.qp.responder.expected_psn, 2);
    test_qp_destroy(full);
    test_qp_destroy(other);
}

static void held_packets_pause_the_sender_and_are_bounded(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_UD, 2);
    struct arrival arrival = arrival_for(qp, UD_SEND, 0);
    unsigned sent = 0;

    fixture.supply = RECEIVE_EXPECTED;
    arrival.packet.length = 1024;
    for (; !fixture.drops; sent++) {
        assert_int_equal(fixture.paused_qp, WORKER->held_bytes >= PAUSE_HELD_BYTES ? qp->eqp.qp.number : 0);
        assert_in_range(sent, 0, MAX_HELD_BYTES / arrival.packet.length);
        deliver(arrival);
    }
    assert_in_range(WORKER->held_bytes, MAX_HELD_BYTES - 2 * arrival.packet.length, MAX_HELD_BYTES);

    while (WORKER->held_bytes) {
        test_qp_post_receive(qp);
        assert_int_equal(run_round(0).packets, 1);
    }
    assert_int_equal(qp->completions, sent - 1);
    assert_int_equal(fixture.paused_qp, 0);
    test_qp_destroy(qp);
}

static void held_packets_go_with_the_connection(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_UD, 2);

    fixture.supply = RECEIVE_EXPECTED;
    deliver(arrival_for(qp, UD_SEND, 0));
    move(qp, IBV_QPS_RESET);
    assert_int_equal(WORKER->held_bytes, 0);
    deliver(arrival_for(qp, UD_SEND, 1));
    assert_int_equal(fixture.drop_cause, CAUSE_QP_STATE);
    test_qp_destroy(qp);

    qp = test_qp_connect(IBV_QPT_UD, 2);
    deliver(arrival_for(qp, UD_SEND, 0));
    test_qp_destroy(qp);
    assert_null(WORKER->holders.first);
}

static void a_response_that_came_before_rts_completes_nothing(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);

    test_qp_post_send(qp);
    move(qp, IBV_QPS_RESET);
    test_qp_raise(qp, 2, IBV_QPS_RTR);
    fixture_arrive(arrival_for(qp, OPCODE_ACKNOWLEDGE, 0));
    test_qp_raise(qp, 2, IBV_QPS_RTS);
    test_qp_post_send(qp);
    run_round(0);
    assert_int_equal(qp->completions, 0);
    test_qp_destroy(qp);
}

static void a_request_whose_ack_has_come_is_not_flushed(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);

    test_qp_post_send(qp);
    fixture_arrive(arrival_for(qp, OPCODE_ACKNOWLEDGE, 0));
    move(qp, IBV_QPS_ERR);
    assert_int_equal(qp->completions, 1);
    test_qp_destroy(qp);
}

/* The QP has sent one message, so the engine expects it to reply to the next that comes. */
static struct test_qp *qp_with_a_deferred_ack(void)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);

    test_qp_post_send(qp);
    test_qp_post_receive(qp);
    fixture_arrive(arrival_for(qp, OPCODE_SEND_ONLY, 0));
    run_round(MICROSECONDS(10));
    assert_int_equal(qp->completions, 1);
    assert_int_equal(fixture.sent_count, 1);
    return qp;
}

static void a_flush_sends_a_deferred_ack_unless_a_lock_stays_taken(void **state)
{
    struct test_qp *qp = qp_with_a_deferred_ack();
    struct timespec soon = clock_real_time_after(MILLISECONDS(5));

    worker_lock(WORKER);
    worker_flush(WORKER, &soon);
    worker_release(WORKER);
    lock_take(&qp->eqp.lock);
    soon = clock_real_time_after(MILLISECONDS(5));
    worker_flush(WORKER, &soon);
    lock_give(&qp->eqp.lock);
    assert_int_equal(fixture.sent_count, 1);

    worker_flush(WORKER, NULL);
    assert_int_equal(LAST_SENT.packet.opcode, OPCODE_ACKNOWLEDGE);
    test_qp_destroy(qp);
}

static void destroying_a_qp_sends_its_deferred_ack(void **state)
{
    test_qp_destroy(qp_with_a_deferred_ack());
    assert_int_equal(LAST_SENT.packet.opcode, OPCODE_ACKNOWLEDGE);
    assert_null(WORKER->shards[0].ready.first);
    assert_int_equal(WORKER->timers.earliest, NEVER);
}

/* Posts a request, takes its ACK alone, and polls while the reply is on its way. Returns whether the poll took that. */
static bool poll_takes_reply(struct test_qp *qp, uint32_t psn, struct caller *caller)
{
    DEFER_SIGNALS_SCOPE();
    test_qp_post_send(qp);
    deliver(arrival_for(qp, OPCODE_ACKNOWLEDGE, psn));
    fixture_arrive(arrival_for(qp, OPCODE_WRITE_ONLY, psn));
    assert_true(worker_poll(WORKER, 1, &qp->completions, caller));
    return run_round(0).packets == 0;
}

static void a_poll_waits_for_the_reply_only_of_a_peer_that_takes_turns(void **state)
{
    DEFER_SIGNALS_SCOPE();
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    struct caller caller = {0};
    uint32_t psn = 0;

    for (; psn < MIN_WRITE_TURNS; psn++) {
        assert_int_equal(poll_takes_reply(qp, psn, &caller), psn >= MIN_WRITE_TURNS / 2);
        qp->eqp.qp.sq.released++;
    }
    /* With no reply the poll still returns, and two posts in a row end the turns. */
    for (int i = 0; i < 2; i++, psn++) {
        test_qp_post_send(qp);
        deliver(arrival_for(qp, OPCODE_ACKNOWLEDGE, psn));
        assert_int_equal(write_turns_await_reply(WORKER, 1), i == 0);
        assert_true(worker_poll(WORKER, 1, &qp->completions, &caller));
        assert_false(write_turns_await_reply(WORKER, 1));
    }
    test_qp_destroy(qp);
}

static void qps_to_one_peer_share_it_until_they_are_reset(void **state)
{
    struct test_qp *qps[] = {test_qp_connect(IBV_QPT_RC, 2), test_qp_connect(IBV_QPT_RC, 2),
                             test_qp_connect(IBV_QPT_RC, 3)};
    static const size_t peers_left[] = {2, 1, 0};

    assert_ptr_equal(qps[0]->eqp.qp.congestion, qps[1]->eqp.qp.congestion);
    assert_ptr_not_equal(qps[0]->eqp.qp.congestion, qps[2]->eqp.qp.congestion);
    for (size_t i = 0; i < ARRAY_SIZE(qps); i++) {
        test_qp_post_send(qps[i]);
        test_qp_modify(qps[i], (struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE, NULL, NULL);
        assert_int_equal(WORKER->peers.count, peers_left[i]);
        test_qp_destroy(qps[i]);
    }
}

static int arm_alternate(struct test_qp *qp, struct path alternate)
{
    struct ibv_qp_attr attr = {.path_mig_state = IBV_MIG_REARM, .alt_port_num = 1, .alt_timeout = 14};

    return test_qp_modify(qp, attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE, NULL, &alternate);
}

static void a_path_from_a_foreign_address_changes_nothing(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    struct path path = path_to(3), foreign = path_from(4);

    worker_lock(WORKER);
    lock_take(&qp->eqp.lock);
    assert_int_equal(engine_qp_set_peers(&qp->eqp, &path, &foreign, PEER_QP), EADDRNOTAVAIL);
    lock_give(&qp->eqp.lock);
    worker_unlock(WORKER);
    assert_int_equal(WORKER->peers.count, 1);
    assert_int_equal(qp->eqp.peer->path.destination.raw[15], 2);
    assert_null(qp->eqp.alternate_peer);
    test_qp_destroy(qp);
}

static void a_qp_that_gets_no_answer_migrates_to_its_other_peer(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2), *staying = test_qp_connect(IBV_QPT_RC, 2);

    assert_int_equal(arm_alternate(qp, path_to(4)), 0);
    assert_int_equal(arm_alternate(qp, path_to(3)), 0);
    assert_int_equal(WORKER->peers.count, 2);
    test_qp_post_send(qp);
    while (!qp->events[IBV_EVENT_PATH_MIG]) {
        assert_int_equal(LAST_SENT.path.destination.raw[15], 2);
        assert_int_not_equal(WORKER->timers.earliest, NEVER);
        virtual_time = WORKER->timers.earliest;
        run_round(0);
    }
    assert_int_equal(LAST_SENT.path.destination.raw[15], 3);
    assert_ptr_equal(qp->eqp.qp.congestion, &qp->eqp.alternate_peer->congestion);

    struct arrival ack = arrival_for(qp, OPCODE_ACKNOWLEDGE, 0);
    ack.path = path_from(3);
    deliver(ack);
    assert_int_equal(qp->completions, 1);
    test_qp_destroy(qp);
    test_qp_destroy(staying);
}

static void migration_moves_the_charge_to_the_new_window(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2), *staying = test_qp_connect(IBV_QPT_RC, 2);

    assert_int_equal(arm_alternate(qp, path_to(3)), 0);
    test_qp_post_send(qp);
    int64_t charge = staying->eqp.peer->congestion.in_flight;
    assert_true(charge > 0);
    test_qp_modify(qp, (struct ibv_qp_attr){.path_mig_state = IBV_MIG_MIGRATED}, IBV_QP_PATH_MIG_STATE, NULL, NULL);
    assert_int_equal(staying->eqp.peer->congestion.in_flight, 0);
    assert_int_equal(qp->eqp.peer->congestion.in_flight, charge);
    test_qp_destroy(qp);
    test_qp_destroy(staying);
}

static struct gid ipv4_group(unsigned number)
{
    return gid_from_ipv4((uint8_t[]){239, 0, 0, (uint8_t)number});
}

static int attach(struct test_qp *qp, struct gid group)
{
    CONTROL_SCOPE();

    worker_lock(WORKER);
    int error = multicast_attach(&qp->eqp, &group, 0);
    worker_unlock(WORKER);
    return error;
}

static bool detach(struct test_qp *qp, struct gid group)
{
    CONTROL_SCOPE();

    worker_lock(WORKER);
    bool was_attached = multicast_detach(&qp->eqp, &group);
    worker_unlock(WORKER);
    return was_attached;
}

static void detach_and_destroy(struct test_qp *qp)
{
    CONTROL_SCOPE();

    worker_lock(WORKER);
    multicast_detach_all(&qp->eqp);
    worker_unlock(WORKER);
    test_qp_destroy(qp);
}

static void deliver_to_group(const struct test_qp *any, struct gid group)
{
    struct arrival arrival = arrival_for(any, UD_SEND, 0);

    arrival.packet.dest_qp = QPN_MULTICAST;
    arrival.path.destination = group;
    assert_int_equal(deliver(arrival).packets, 1);
}

static void each_member_of_a_group_gets_one_copy(void **state)
{
    struct test_qp *a = test_qp_connect(IBV_QPT_UD, 2), *b = test_qp_connect(IBV_QPT_UD, 2);
    struct gid both = ipv4_group(1), only_b = ipv4_group(2);

    for (unsigned i = 0; i < 4; i++) {
        test_qp_post_receive(a);
        test_qp_post_receive(b);
    }
    assert_int_equal(attach(a, both), 0);
    assert_int_equal(attach(a, both), 0);
    assert_int_equal(attach(b, both), 0);
    assert_int_equal(attach(b, only_b), 0);
    assert_int_equal(fixture.groups_joined, 2);
    deliver_to_group(a, both);
    deliver_to_group(a, only_b);
    deliver_to_group(a, ipv4_group(3));
    assert_int_equal(a->completions, 1);
    assert_int_equal(b->completions, 2);

    assert_false(detach(a, only_b));
    assert_true(detach(a, both));
    assert_int_equal(fixture.groups_joined, 2);
    deliver_to_group(a, both);
    assert_int_equal(a->completions, 1);
    assert_int_equal(b->completions, 3);
    test_qp_destroy(a);
    detach_and_destroy(b);
}

static void a_member_without_a_receive_does_not_hold_up_the_group(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_UD, 2);

    fixture.supply = RECEIVE_EXPECTED;
    assert_int_equal(attach(qp, ipv4_group(1)), 0);
    deliver_to_group(qp, ipv4_group(1));
    assert_int_equal(fixture.drop_cause, CAUSE_NO_RECEIVE);
    detach_and_destroy(qp);
}

static void an_ipv6_group_shares_its_ipv4_address_with_another(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_UD, 2);
    struct gid ipv6 = {{0xff, 0x0e, [15] = 1}}, ipv4 = gid_ipv4_group(&ipv6);

    assert_int_equal(attach(qp, ipv6), 0);
    assert_int_equal(attach(qp, ipv4), 0);
    assert_int_equal(fixture.groups_joined, 2);
    assert_true(detach(qp, ipv6));
    assert_int_equal(fixture.groups_joined, 1);
    assert_true(detach(qp, ipv4));
    test_qp_destroy(qp);
}

static void attaching_fails_at_the_limits_and_when_the_link_does(void **state)
{
    struct test_qp *qps[MAX_MULTICAST_QPS + 1];

    for (size_t i = 0; i < ARRAY_SIZE(qps); i++) {
        qps[i] = test_qp_create(IBV_QPT_UD);
        assert_int_equal(attach(qps[i], ipv4_group(0)), i < MAX_MULTICAST_QPS ? 0 : EUSERS);
    }
    fixture.join_error = ENOBUFS;
    assert_int_equal(attach(qps[0], ipv4_group(1)), ENOBUFS);
    fixture.join_error = 0;
    for (unsigned i = 1; i <= MAX_MULTICAST_GROUPS; i++)
        assert_int_equal(attach(qps[0], ipv4_group(i)), i < MAX_MULTICAST_GROUPS ? 0 : EUSERS);
    for (size_t i = 0; i < ARRAY_SIZE(qps); i++)
        detach_and_destroy(qps[i]);
}

static void set_faults(const char *text)
{
    CONTROL_SCOPE();
    struct fault_error error;

    assert_true(stage_set_faults(&WORKER->links, text, &error));
}

static void an_rnr_fault_refuses_a_send_that_has_a_receive(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);

    set_faults("rnr:nth=1");
    test_qp_post_receive(qp);
    deliver(arrival_for(qp, OPCODE_SEND_ONLY, 0));
    assert_int_equal(LAST_SENT.packet.syndrome, SYNDROME_RNR | qp->eqp.qp.attr.min_rnr_timer);
    assert_int_equal(qp->completions, 0);

    deliver(arrival_for(qp, OPCODE_SEND_ONLY, 0));
    assert_int_equal(LAST_SENT.packet.syndrome & SYNDROME_KIND_MASK, SYNDROME_ACK);
    assert_int_equal(qp->completions, 1);
    test_qp_destroy(qp);
    set_faults("off");
}

static void an_access_fault_strikes_only_a_request_in_sequence(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    struct arrival request = arrival_for(qp, OPCODE_READ_REQUEST, 0);

    request.packet.address = (uintptr_t)fixture.memory;
    request.packet.rkey = fixture.key;
    request.packet.dma_length = 8;
    deliver(request);
    set_faults("access=100%");
    deliver(request);
    assert_int_equal(fixture.sent_count, 2);
    assert_int_equal(LAST_SENT.packet.opcode, OPCODE_READ_RESPONSE_ONLY);

    request.packet.psn++;
    deliver(request);
    assert_int_equal(LAST_SENT.packet.syndrome, NAK_REMOTE_ACCESS);
    assert_int_equal(qp->events[IBV_EVENT_QP_ACCESS_ERR], 1);
    test_qp_destroy(qp);
    set_faults("off");
}

static void a_datagram_is_held_under_faults_too(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_UD, 2);

    set_faults("rnr=100%");
    fixture.supply = RECEIVE_EXPECTED;
    deliver(arrival_for(qp, UD_SEND, 0));
    test_qp_post_receive(qp);
    run_round(0);
    assert_int_equal(qp->completions, 1);
    test_qp_destroy(qp);
    set_faults("off");
}

/* Returns the child's exit status, which numbers the step that failed. */
static int use_worker_in_child(uint32_t parents_qp)
{
    if (worker_find_qp(WORKER, parents_qp) || WORKER->peers.count || WORKER->config.slot)
        return 1;
    virtual_time += MILLISECONDS(1000);
    run_round(0);
    if (fixture.sent_count != 1)
        return 2;
    fixture_configure();
    test_qp_post_send(test_qp_connect(IBV_QPT_RC, 2));
    return fixture.sent_count == 2 ? 0 : 3;
}

static void a_forked_child_starts_afresh_and_the_parent_goes_on(void **state)
{
    struct test_qp *qp = qp_with_a_deferred_ack();
    int status;

    worker_before_fork(WORKER);
    pid_t child = fork();
    worker_after_fork(WORKER, child == 0);
    if (child == 0)
        _exit(use_worker_in_child(qp->eqp.qp.number));
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);

    run_round(0);
    assert_int_equal(LAST_SENT.packet.opcode, OPCODE_ACKNOWLEDGE);
    test_qp_destroy(qp);
}

#define WITH_WORKER(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_WORKER(qp_numbers_carry_the_slot_and_skip_those_in_use),
        WITH_WORKER(packets_that_are_for_no_qp_are_counted_on_the_port),
        WITH_WORKER(a_bad_qkey_is_counted_on_the_port),
        WITH_WORKER(a_port_that_is_down_neither_sends_nor_receives),
        WITH_WORKER(a_datagram_waits_for_a_receive_but_not_for_ever),
        WITH_WORKER(a_held_packet_delays_only_its_own_qp),
        WITH_WORKER(held_packets_pause_the_sender_and_are_bounded),
        WITH_WORKER(held_packets_go_with_the_connection),
        WITH_WORKER(a_response_that_came_before_rts_completes_nothing),
        WITH_WORKER(a_request_whose_ack_has_come_is_not_flushed),
        WITH_WORKER(a_flush_sends_a_deferred_ack_unless_a_lock_stays_taken),
        WITH_WORKER(destroying_a_qp_sends_its_deferred_ack),
        WITH_WORKER(qps_to_one_peer_share_it_until_they_are_reset),
        WITH_WORKER(a_poll_waits_for_the_reply_only_of_a_peer_that_takes_turns),
        WITH_WORKER(a_path_from_a_foreign_address_changes_nothing),
        WITH_WORKER(a_qp_that_gets_no_answer_migrates_to_its_other_peer),
        WITH_WORKER(migration_moves_the_charge_to_the_new_window),
        WITH_WORKER(each_member_of_a_group_gets_one_copy),
        WITH_WORKER(a_member_without_a_receive_does_not_hold_up_the_group),
        WITH_WORKER(an_ipv6_group_shares_its_ipv4_address_with_another),
        WITH_WORKER(attaching_fails_at_the_limits_and_when_the_link_does),
        WITH_WORKER(an_rnr_fault_refuses_a_send_that_has_a_receive),
        WITH_WORKER(an_access_fault_strikes_only_a_request_in_sequence),
        WITH_WORKER(a_datagram_is_held_under_faults_too),
        WITH_WORKER(a_forked_child_starts_afresh_and_the_parent_goes_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
