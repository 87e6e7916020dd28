/* The state machine's rules, one message at a time. */
#include "cm_network.h"

#include <errno.h>

#include "cm/ports.h"

#define SECONDS(count) MILLISECONDS((count)*1000)

static struct user client, server;

/* Takes the next message off the link, which must be of this type. */
static struct cm_message lose(enum cm_type type)
{
    struct path path;
    struct cm_message message = net_take(0, &path);
    assert_string_equal(cm_type_name(message.type), cm_type_name(type));
    return message;
}

static struct cm_message pass(enum cm_type type)
{
    struct path path = net.flights[0].path;
    struct cm_message message = lose(type);
    if (net_deliver(&path, &message))
        user_admit(&server, &message);
    return message;
}

static void run_timer(struct cm *cm)
{
    net.now = cm_deadline(cm);
    assert_true(net.now != NEVER);
    cm_expire(cm, net.now);
}

static void lose_everything_until(struct cm *cm, const struct user *user, enum cm_event event)
{
    for (; !user_count(user, event); net.flight_count = 0)
        run_timer(cm);
}

static void expect_last(const struct user *user, enum cm_event event)
{
    assert_true(user->event_count > 0);
    assert_int_equal(user->events[user->event_count - 1], event);
}

static void reach_request(void)
{
    user_connect(&client, CM_REQ, 100);
    pass(CM_REQ);
}

static void reach_reply(void)
{
    reach_request();
    assert_true(user_accept(&server, 200));
    pass(CM_REP);
    expect_last(&client, CM_EVENT_REPLY);
}

static void reach_established(void)
{
    reach_reply();
    assert_true(cm_confirm(client.connection));
    pass(CM_RTU);
    expect_last(&server, CM_EVENT_ESTABLISHED);
}

static void connects_disconnects_and_leaves_time_wait(void **state)
{
    reach_established();
    assert_int_equal(cm_remote_qpn(client.connection), 200);
    assert_int_equal(cm_remote_qpn(server.connection), 100);
    assert_int_equal(cm_deadline(&net.active), NEVER);
    assert_int_equal(cm_deadline(&net.passive), NEVER);

    cm_disconnect(client.connection, net.now);
    struct cm_message dreq = pass(CM_DREQ);
    assert_int_equal(dreq.qpn, 200);
    expect_last(&server, CM_EVENT_DISCONNECTED);
    net_deliver(&forward, &dreq);
    assert_int_equal(net.flight_count, 0);

    cm_disconnect(server.connection, net.now);
    assert_int_equal(pass(CM_DREP).transaction_id, dreq.transaction_id);
    expect_last(&client, CM_EVENT_DISCONNECTED);
    net_deliver(&forward, &dreq);
    lose(CM_DREP);
    run_timer(&net.passive);
    assert_in_range(net.now, MILLISECONDS(512), MILLISECONDS(540));
    expect_last(&server, CM_EVENT_TIME_WAIT_OVER);
    assert_int_equal(server.event_count, 3);
}

static void calls_in_the_wrong_state_do_nothing(void **state)
{
    reach_request();
    assert_false(cm_confirm(client.connection));
    assert_false(user_accept(&client, 1));
    assert_false(cm_notify_established(server.connection, net.now));
    cm_disconnect(client.connection, net.now);
    assert_int_equal(net.flight_count, 0);
}

static void request_is_resent_early_and_given_up_late(void **state)
{
    user_connect(&client, CM_REQ, 100);
    assert_true(cm_deadline(&net.active) <= MILLISECONDS(25));
    lose_everything_until(&net.active, &client, CM_EVENT_UNREACHABLE);
    assert_in_range(net.now, SECONDS(74), SECONDS(80));
}

static void time_spent_stopped_is_not_held_against_the_peer(void **state)
{
    user_connect(&client, CM_REQ, 100);
    cm_expire(&net.active, SECONDS(600));
    assert_int_equal(client.event_count, 0);
    assert_int_equal(net.flight_count, 2);
}

static void slow_listener_buys_time_with_an_mra(void **state)
{
    reach_request();
    for (int i = 0; i < 2; i++) {
        run_timer(&net.active);
        pass(CM_REQ);
        assert_int_equal(pass(CM_MRA).subject, SUBJECT_REQ);
    }
    lose_everything_until(&net.active, &client, CM_EVENT_UNREACHABLE);
    assert_in_range(net.now, SECONDS(16 * 66), SECONDS(16 * 70));
}

static void slow_client_buys_time_with_an_mra(void **state)
{
    reach_reply();
    run_timer(&net.passive);
    pass(CM_REP);
    assert_int_equal(pass(CM_MRA).subject, SUBJECT_REP);
    assert_int_equal(client.event_count, 1);
    lose_everything_until(&net.passive, &server, CM_EVENT_UNREACHABLE);
    assert_true(net.now > SECONDS(16 * 66));
}

static void lost_rtu_is_repeated_and_a_disconnect_waits_for_it(void **state)
{
    reach_reply();
    cm_confirm(client.connection);
    lose(CM_RTU);
    cm_disconnect(server.connection, net.now);
    run_timer(&net.passive);
    pass(CM_REP);
    pass(CM_RTU);
    expect_last(&server, CM_EVENT_ESTABLISHED);
    pass(CM_DREQ);
    expect_last(&client, CM_EVENT_DISCONNECTED);
}

static void dreq_stands_in_for_a_lost_rtu(void **state)
{
    reach_reply();
    cm_confirm(client.connection);
    lose(CM_RTU);
    cm_disconnect(client.connection, net.now);
    pass(CM_DREQ);
    assert_int_equal(server.events[0], CM_EVENT_ESTABLISHED);
    assert_int_equal(server.events[1], CM_EVENT_DISCONNECTED);
}

static void first_packet_stands_in_for_a_lost_rtu(void **state)
{
    reach_reply();
    assert_true(cm_notify_established(server.connection, net.now));
    cm_confirm(client.connection);
    pass(CM_RTU);
    assert_int_equal(server.event_count, 1);
}

static void lost_rej_is_repeated_without_a_second_request(void **state)
{
    reach_request();
    assert_true(cm_reject(server.connection, REJECT_CONSUMER, "no", 3, net.now));
    user_release(&server);
    lose(CM_REJ);
    run_timer(&net.active);
    struct cm_message request = pass(CM_REQ);
    assert_null(server.connection);
    pass(CM_REJ);
    expect_last(&client, CM_EVENT_REJECTED);
    assert_int_equal(client.message.status, REJECT_CONSUMER);
    assert_string_equal(client.message.private_data, "no");

    request.transaction_id++;
    assert_true(net_deliver(&forward, &request));
}

static void abandoned_request_is_withdrawn(void **state)
{
    reach_request();
    user_release(&client);
    struct cm_message rej = lose(CM_REJ);
    assert_int_equal(rej.status, REJECT_TIMEOUT);
    assert_int_equal(rej.guid, 1);
    user_accept(&server, 200);
    pass(CM_REP);
    pass(CM_REJ);
    expect_last(&server, CM_EVENT_REJECTED);
}

static void abandoned_reply_ends_a_peer_that_is_established(void **state)
{
    reach_reply();
    cm_confirm(client.connection);
    lose(CM_RTU);
    user_release(&server);
    pass(CM_DREQ);
    pass(CM_REJ);
    expect_last(&client, CM_EVENT_DISCONNECTED);
}

static void abandoned_reply_ends_a_peer_that_never_had_it(void **state)
{
    reach_request();
    user_accept(&server, 200);
    lose(CM_REP);
    user_release(&server);
    pass(CM_DREQ);
    pass(CM_REJ);
    assert_int_equal(net.flight_count, 0);
    expect_last(&client, CM_EVENT_REJECTED);
    run_timer(&net.passive);
    pass(CM_DREQ);
    pass(CM_DREP);
}

static void crossing_disconnects_are_reported_once(void **state)
{
    reach_established();
    cm_disconnect(client.connection, net.now);
    cm_disconnect(server.connection, net.now);
    pass(CM_DREQ);
    pass(CM_DREQ);
    pass(CM_DREP);
    pass(CM_DREP);
    assert_int_equal(user_count(&client, CM_EVENT_DISCONNECTED), 1);
    assert_int_equal(user_count(&server, CM_EVENT_DISCONNECTED), 1);
}

static void unanswered_disconnect_ends_by_itself(void **state)
{
    reach_established();
    cm_disconnect(server.connection, net.now);
    lose_everything_until(&net.passive, &server, CM_EVENT_TIME_WAIT_OVER);
    assert_int_equal(server.events[1], CM_EVENT_DISCONNECT_UNANSWERED);
    assert_true(net.now > SECONDS(16 * 4));
}

static void dreq_needs_the_right_address_ids_and_qp(void **state)
{
    reach_established();
    cm_disconnect(client.connection, net.now);
    struct cm_message dreq = lose(CM_DREQ), wrong_qp = dreq, wrong_id = dreq;
    struct path stranger = forward;
    wrong_qp.qpn++;
    wrong_id.local_id++;
    stranger.source.raw[15] = 9;

    net_deliver(&forward, &wrong_qp);
    assert_int_equal(net.flight_count, 0);
    net_deliver(&forward, &wrong_id);
    assert_int_equal(lose(CM_DREP).remote_id, wrong_id.local_id);
    net_deliver(&stranger, &dreq);
    assert_int_equal(server.connection->state, CM_ESTABLISHED);
}

static void qp_offered_again_in_a_req_ends_the_old_connection(void **state)
{
    struct user again;
    reach_established();
    user_connect(&again, CM_REQ, 100);
    pass(CM_REQ);
    assert_int_equal(lose(CM_DREQ).remote_id, client.connection->local_id);
    pass(CM_REJ);
    assert_int_equal(again.message.status, REJECT_STALE);
}

static void qp_offered_again_in_a_rep_ends_the_old_connection(void **state)
{
    struct user again;
    reach_established();
    user_connect(&again, CM_REQ, 101);
    pass(CM_REQ);
    user_accept(&server, 200);
    pass(CM_REP);
    assert_int_equal(lose(CM_DREQ).local_id, client.connection->local_id);
    assert_int_equal(lose(CM_REJ).status, REJECT_STALE);
    expect_last(&again, CM_EVENT_REJECTED);
}

static void sidr_is_admitted_once_and_its_answer_repeated(void **state)
{
    user_connect(&client, CM_SIDR_REQ, 0);
    struct cm_message request = pass(CM_SIDR_REQ);
    assert_false(net_deliver(&forward, &request));
    user_accept(&server, 200);
    lose(CM_SIDR_REP);
    assert_false(net_deliver(&forward, &request));
    pass(CM_SIDR_REP);
    expect_last(&client, CM_EVENT_REPLY);
    assert_int_equal(client.message.qpn, 200);
    assert_int_equal(cm_refusal(&request, REJECT_BAD_SERVICE_ID).status, SIDR_UNSUPPORTED);
}

static void abandoned_sidr_request_is_refused(void **state)
{
    user_connect(&client, CM_SIDR_REQ, 0);
    pass(CM_SIDR_REQ);
    user_release(&server);
    pass(CM_SIDR_REP);
    assert_int_equal(client.message.status, SIDR_REJECTED);
}

static void flood_of_refused_requests_takes_bounded_memory(void **state)
{
    for (uint32_t i = 1; i <= 10 * CM_MAX_REMEMBERED; i++) {
        user_admit(&server, &(struct cm_message){.type = CM_REQ, .local_id = i, .qpn = i});
        user_release(&server);
        lose(CM_REJ);
    }
    assert_int_equal(net.passive.connection_count, CM_MAX_REMEMBERED);
    run_timer(&net.passive);
    assert_int_equal(net.passive.connection_count, 0);
}

static void send_messages(struct cm_record record)
{
    for (enum record_flag flag = RECORD_DISCONNECT; flag <= RECORD_REJECT; flag <<= 1) {
        struct cm_message message = cm_record_message(&record, flag);
        if (record.flags & flag)
            net_deliver(&record.path, &message);
    }
}

static void record_ends_the_peer_at_every_stage(void **state)
{
    void (*const stages[])(void) = {reach_request, reach_reply, reach_established};

    for (unsigned i = 0; i < 2 * ARRAY_SIZE(stages); i++) {
        bool client_dies = i % 2;
        cm_destroy(&net.active);
        cm_destroy(&net.passive);
        net_start(i);
        stages[i / 2]();
        cm_repeat_records(client_dies ? &net.active : &net.passive);
        send_messages(net.last_record);
        expect_last(client_dies ? &server : &client, i / 2 == 2 ? CM_EVENT_DISCONNECTED : CM_EVENT_REJECTED);
    }
}

static void survivors_record_gives_that_of_its_peer(void **state)
{
    reach_established();
    cm_repeat_records(&net.passive);
    send_messages(cm_record_of_peer(&net.last_record));
    expect_last(&server, CM_EVENT_DISCONNECTED);
    cm_disconnect(server.connection, net.now);
    assert_int_equal(net.last_record.flags & (RECORD_DISCONNECT | RECORD_REJECT), 0);
}

static void ack_timeout_adds_logarithms(void **state)
{
    assert_int_equal(cm_ack_timeout(17, 15), 17);
    assert_int_equal(cm_ack_timeout(14, 15), 16);
    assert_int_equal(cm_ack_timeout(31, 31), 31);
}

static void ports_are_shared_as_on_linux(void **state)
{
    const struct gid any4 = {{[10] = 0xff, 0xff}}, any6 = {{0}}, one = forward.source, two = forward.destination;
    enum { FAMILY = BINDING_ONE_FAMILY, REUSE = BINDING_REUSE, LISTEN = BINDING_LISTENING };
    const struct {
        struct gid a, b;
        uint32_t a_flags, b_flags;
        int error;
    } cases[] = {
        {one, two, FAMILY, FAMILY, 0},
        {one, one, FAMILY, FAMILY, EADDRINUSE},
        {one, any4, FAMILY, FAMILY, EADDRNOTAVAIL},
        {any6, one, 0, FAMILY, EADDRNOTAVAIL},
        {any6, any4, FAMILY, FAMILY, 0},
        {one, one, REUSE, REUSE, 0},
        {one, one, REUSE, 0, EADDRINUSE},
        {one, one, REUSE, REUSE | LISTEN, EADDRINUSE},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct cm_binding a = {.address = cases[i].a, .flags = cases[i].a_flags};
        struct cm_binding b = {.address = cases[i].b, .flags = cases[i].b_flags};
        assert_int_equal(cm_binding_conflict(&a, &b), cases[i].error);
    }
    assert_false(cm_binding_accepts(&(struct cm_binding){.address = one}, &one));
    assert_false(cm_binding_accepts(&(struct cm_binding){.address = one, .flags = LISTEN}, &two));
    assert_true(cm_binding_accepts(&(struct cm_binding){.address = any6, .flags = LISTEN}, &one));
    assert_false(cm_binding_accepts(&(struct cm_binding){.address = any6, .flags = LISTEN | FAMILY}, &one));
}

static int set_up(void **state)
{
    net_start(1);
    return 0;
}

static int tear_down(void **state)
{
    cm_destroy(&net.active);
    cm_destroy(&net.passive);
    return 0;
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(connects_disconnects_and_leaves_time_wait),
        TEST(calls_in_the_wrong_state_do_nothing),
        TEST(request_is_resent_early_and_given_up_late),
        TEST(time_spent_stopped_is_not_held_against_the_peer),
        TEST(slow_listener_buys_time_with_an_mra),
        TEST(slow_client_buys_time_with_an_mra),
        TEST(lost_rtu_is_repeated_and_a_disconnect_waits_for_it),
        TEST(dreq_stands_in_for_a_lost_rtu),
        TEST(first_packet_stands_in_for_a_lost_rtu),
        TEST(lost_rej_is_repeated_without_a_second_request),
        TEST(abandoned_request_is_withdrawn),
        TEST(abandoned_reply_ends_a_peer_that_is_established),
        TEST(abandoned_reply_ends_a_peer_that_never_had_it),
        TEST(crossing_disconnects_are_reported_once),
        TEST(unanswered_disconnect_ends_by_itself),
        TEST(dreq_needs_the_right_address_ids_and_qp),
        TEST(qp_offered_again_in_a_req_ends_the_old_connection),
        TEST(qp_offered_again_in_a_rep_ends_the_old_connection),
        TEST(sidr_is_admitted_once_and_its_answer_repeated),
        TEST(abandoned_sidr_request_is_refused),
        TEST(flood_of_refused_requests_takes_bounded_memory),
        TEST(record_ends_the_peer_at_every_stage),
        TEST(survivors_record_gives_that_of_its_peer),
        TEST(ack_timeout_adds_logarithms),
        TEST(ports_are_shared_as_on_linux),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
