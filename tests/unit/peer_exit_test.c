#include "cm/peer_exit.h"
#include "cm_network.h"

enum { LISTENING_PORT = 40000, SOURCE_PORT = 50000 };

static struct user client, server;
static struct path path;

static struct cm_message deliver_next(void)
{
    struct cm_message message = net_take(0, &path);
    net_deliver(&path, &message);
    return message;
}

/* Leaves the client with the REP, and the server waiting for the RTU. */
static void exchange_offers(uint16_t listening_port)
{
    net_start(1);
    client = (struct user){0};
    client.connection =
        cm_connect(&net.active, &forward, &(struct cm_message){.type = CM_REQ, .tcp_port = listening_port}, &client, 0);
    struct cm_message request = deliver_next();
    user_admit(&server, &request);
    assert_true(cm_accept(server.connection, &(struct cm_message){.qpn = 2, .tcp_port = SOURCE_PORT}, 0));
    deliver_next();
}

static void establish(void)
{
    exchange_offers(LISTENING_PORT);
    assert_true(cm_confirm(client.connection));
    deliver_next();
}

static int finish(void **state)
{
    cm_destroy(&net.active);
    cm_destroy(&net.passive);
    return 0;
}

static void each_end_learns_the_others_port(void **state)
{
    establish();
    assert_int_equal(cm_peer_tcp_port(server.connection), LISTENING_PORT);
    assert_int_equal(cm_peer_tcp_port(client.connection), SOURCE_PORT);
}

static void an_ordinary_request_names_no_port_and_its_reply_is_not_believed(void **state)
{
    exchange_offers(0);
    assert_int_equal(cm_peer_tcp_port(server.connection), 0);
    assert_int_equal(cm_peer_tcp_port(client.connection), 0);
}

static void a_probe_is_answered_only_from_the_peers_address_and_id(void **state)
{
    establish();
    cm_probe(client.connection);
    struct cm_message probe = net_take(0, &path), other_id = probe;
    struct path other_source = path;

    other_id.local_id++;
    other_source.source.raw[15]++;
    assert_null(cm_receive_probe(&net.passive, &path, &other_id));
    assert_null(cm_receive_probe(&net.passive, &other_source, &probe));
    assert_int_equal(net.flight_count, 0);

    assert_null(cm_receive_probe(&net.passive, &path, &probe));
    struct cm_message answer = net_take(0, &path);
    assert_ptr_equal(cm_receive_probe(&net.active, &path, &answer), client.connection);
    assert_int_equal(net.flight_count, 0);
}

static void an_exit_disconnects_an_established_connection(void **state)
{
    establish();
    cm_peer_exited(client.connection, 0);
    cm_peer_exited(server.connection, 0);
    assert_int_equal(user_count(&client, CM_EVENT_DISCONNECTED), 1);
    assert_int_equal(user_count(&server, CM_EVENT_DISCONNECTED), 1);
    assert_false(cm_is_open(client.connection) || cm_is_open(server.connection));
}

static void an_exit_rejects_a_connection_that_is_not_complete(void **state)
{
    exchange_offers(LISTENING_PORT);
    cm_peer_exited(client.connection, 0);
    cm_peer_exited(server.connection, 0);
    assert_int_equal(user_count(&client, CM_EVENT_REJECTED), 1);
    assert_int_equal(user_count(&server, CM_EVENT_REJECTED), 1);
    assert_int_equal(user_count(&server, CM_EVENT_ESTABLISHED), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(each_end_learns_the_others_port, finish),
        cmocka_unit_test_teardown(an_ordinary_request_names_no_port_and_its_reply_is_not_believed, finish),
        cmocka_unit_test_teardown(a_probe_is_answered_only_from_the_peers_address_and_id, finish),
        cmocka_unit_test_teardown(an_exit_disconnects_an_established_connection, finish),
        cmocka_unit_test_teardown(an_exit_rejects_a_connection_that_is_not_complete, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
