/* What rdma_cm(7) and Linux promise, with both ends in one process on the loopback addresses. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "../support/peer.h"
#include "common.h"

#define LOOPBACK "127.0.0.1"

static struct rdma_event_channel *client_events, *server_events;

static void set_flag(struct rdma_cm_id *id, int option)
{
    CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, option, &(int){1}, sizeof(int)));
}

/* Sends a request from an ID without a QP. */
static struct rdma_cm_id *request(const char *address, int port)
{
    static uint32_t qpn = 0x100;
    struct rdma_cm_id *id = id_new(client_events, RDMA_PS_TCP);
    id_resolve(id, address, port);
    CHECK_OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = qpn++}));
    return id;
}

static struct rdma_cm_id *accept_next(struct rdma_event_channel *channel)
{
    static uint32_t qpn = 0x800000;
    struct rdma_cm_id *id = EXPECT_EVENT(channel, CONNECT_REQUEST, 0).event.id;
    CHECK_OK(rdma_accept(id, &(struct rdma_conn_param){.qp_num = qpn++}));
    return id;
}

static struct ibv_qp_attr attributes_of(struct rdma_cm_id *id)
{
    struct ibv_qp_attr attr;
    CHECK_OK(ibv_query_qp(id->qp, &attr, ~0, &(struct ibv_qp_init_attr){0}));
    return attr;
}

static void check_qps(struct rdma_cm_id *client, struct rdma_cm_id *server)
{
    struct ibv_qp_attr active = attributes_of(client), passive = attributes_of(server);

    CHECK(active.qp_state == IBV_QPS_RTS && passive.qp_state == IBV_QPS_RTS);
    CHECK(active.dest_qp_num == server->qp->qp_num && passive.dest_qp_num == client->qp->qp_num);
    CHECK(active.sq_psn == passive.rq_psn && active.rq_psn == passive.sq_psn);
    CHECK(active.max_rd_atomic == 2 && passive.max_dest_rd_atomic == 2);
    CHECK(active.max_dest_rd_atomic == 1 && passive.max_rd_atomic == 1);
    CHECK(active.retry_cnt == 5 && passive.retry_cnt == 5);
    CHECK(active.rnr_retry == 3 && passive.rnr_retry == 6);
    CHECK_EQUAL(active.timeout, 12);
    CHECK_EQUAL(passive.ah_attr.grh.traffic_class, 0x20);
    CHECK_EQUAL(rdma_get_dst_port(server), rdma_get_src_port(client));
}

static void parameters(void)
{
    struct rdma_cm_id *listener = listener_new(server_events, "0.0.0.0", 0, 1);
    struct rdma_cm_id *client = id_new(client_events, RDMA_PS_TCP);
    char data[255];
    struct rdma_conn_param offer = {data, 57, 4, 3, .retry_count = 5, .rnr_retry_count = 6};
    struct rdma_conn_param answer = {data, 196, 2, 1, .rnr_retry_count = 3};

    pattern_fill(data, sizeof data, 1);
    CHECK_OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){0x20}, 1));
    CHECK_OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){12}, 1));
    id_resolve(client, LOOPBACK, port_of(listener));
    id_add_qp(client);
    CHECK_FAILS(rdma_connect(client, &offer), EINVAL);
    offer.private_data_len = 56;
    CHECK_OK(rdma_connect(client, &offer));

    struct received got = EXPECT_EVENT(server_events, CONNECT_REQUEST, 0);
    struct rdma_cm_id *server = got.event.id;
    CHECK(got.event.listen_id == listener && got.event.param.conn.private_data_len == 56);
    CHECK(got.event.param.conn.responder_resources == 3 && got.event.param.conn.initiator_depth == 4);
    CHECK_PATTERN(got.data, 56, 1);
    id_add_qp(server);
    CHECK_OK(rdma_accept(server, &answer));
    got = EXPECT_EVENT(client_events, ESTABLISHED, 0);
    CHECK_PATTERN(got.data, 196, 1);
    EXPECT_EVENT(server_events, ESTABLISHED, 0);
    check_qps(client, server);

    CHECK_OK(rdma_disconnect(server));
    EXPECT_EVENT(client_events, DISCONNECTED, 0);
    CHECK_OK(rdma_disconnect(client));
    EXPECT_EVENT(server_events, DISCONNECTED, 0);
    struct rdma_cm_event *last;
    CHECK_OK(rdma_get_cm_event(server_events, &last));
    CHECK_EQUAL(last->event, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

static void refusals(void)
{
    request(LOOPBACK, 7000);
    EXPECT_EVENT(client_events, REJECTED, REASON_NO_LISTENER);

    struct rdma_cm_id *listener = listener_new(server_events, LOOPBACK, 7000, 4);
    request("::1", 7000);
    EXPECT_EVENT(client_events, REJECTED, REASON_CONSUMER);

    request(LOOPBACK, 7000);
    id_free(EXPECT_EVENT(server_events, CONNECT_REQUEST, 0).event.id);
    EXPECT_EVENT(client_events, REJECTED, REASON_CONSUMER);

    request(LOOPBACK, 7000);
    CHECK(readable_within(server_events->fd, TIMEOUT_SECONDS * 1000));
    id_free(listener);
    CHECK(!readable_within(server_events->fd, 0));
    EXPECT_EVENT(client_events, REJECTED, REASON_CONSUMER);

    CHECK_OK(rdma_resolve_addr(id_new(client_events, RDMA_PS_TCP), NULL, address_of("192.0.2.1", 1), 100));
    EXPECT_EVENT(client_events, ADDR_ERROR, -ENETUNREACH);
}

static void ports(void)
{
    struct rdma_cm_id *first = listener_new(server_events, LOOPBACK, 7000, 1);
    struct rdma_cm_id *second = id_new(server_events, RDMA_PS_TCP), *third = id_new(server_events, RDMA_PS_TCP);

    CHECK_FAILS(rdma_bind_addr(second, address_of(LOOPBACK, 7000)), EADDRINUSE);
    CHECK_FAILS(rdma_bind_addr(second, address_of("0.0.0.0", 7000)), EADDRNOTAVAIL);
    CHECK_FAILS(rdma_bind_addr(second, address_of("192.0.2.1", 0)), EADDRNOTAVAIL);
    CHECK_OK(rdma_bind_addr(id_new(server_events, RDMA_PS_UDP), address_of(LOOPBACK, 7000)));
    id_free(first);

    set_flag(second, RDMA_OPTION_ID_REUSEADDR);
    set_flag(third, RDMA_OPTION_ID_REUSEADDR);
    CHECK_OK(rdma_bind_addr(second, address_of(LOOPBACK, 7000)));
    CHECK_OK(rdma_bind_addr(third, address_of(LOOPBACK, 7000)));
    CHECK_FAILS(rdma_listen(second, 1), EADDRINUSE);
    id_free(third);
    CHECK_OK(rdma_listen(second, 1));

    struct rdma_cm_id *only_ipv6 = id_new(server_events, RDMA_PS_TCP), *both = listener_new(server_events, "::", 0, 1);
    set_flag(only_ipv6, RDMA_OPTION_ID_AFONLY);
    CHECK_OK(rdma_bind_addr(only_ipv6, address_of("::", 7001)));
    CHECK(!listener_new(server_events, "0.0.0.0", 7001, 1)->verbs);
    request("127.0.1.1", port_of(both));
    CHECK(EXPECT_EVENT(server_events, CONNECT_REQUEST, 0).event.listen_id == both);
}

/* The requests that do not fit are not refused. They come again, even when the listener has gone in between. */
static void backlog(void)
{
    struct rdma_cm_id *listener = listener_new(server_events, LOOPBACK, 0, 2);

    for (int i = 0; i < 8; i++)
        request(LOOPBACK, port_of(listener));
    for (int i = 0; i < 7; i++)
        accept_next(server_events);
    struct rdma_cm_id *slow = EXPECT_EVENT(server_events, CONNECT_REQUEST, 0).event.id;
    for (int i = 0; i < 7; i++)
        EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0);
    id_free(listener);
    CHECK(!readable_within(client_events->fd, 400));
    CHECK_OK(rdma_accept(slow, &(struct rdma_conn_param){.qp_num = 2}));
    EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0);
}

static void listening_late(void)
{
    struct rdma_cm_id *late = id_new(server_events, RDMA_PS_TCP), *never = id_new(server_events, RDMA_PS_TCP);
    CHECK_OK(rdma_bind_addr(late, address_of(LOOPBACK, 7000)));
    request(LOOPBACK, 7000);
    CHECK(!readable_within(client_events->fd, 20));
    CHECK_OK(rdma_listen(late, 1));
    accept_next(server_events);
    EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0);

    CHECK_OK(rdma_bind_addr(never, address_of(LOOPBACK, 7001)));
    request(LOOPBACK, 7001);
    EXPECT_EVENT(client_events, REJECTED, REASON_NO_LISTENER);
}

static void listening_again(void)
{
    id_free(listener_new(server_events, LOOPBACK, 7000, 1));
    request(LOOPBACK, 7000);
    struct rdma_cm_id *listener = listener_new(server_events, LOOPBACK, 7000, 1);
    accept_next(server_events);
    EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0);

    id_free(listener);
    request(LOOPBACK, 7000);
    EXPECT_EVENT(client_events, REJECTED, REASON_NO_LISTENER);
}

static void without_qp(void)
{
    struct rdma_cm_id *client = request("::1", port_of(listener_new(server_events, "::1", 0, 1)));
    struct rdma_cm_id *server = accept_next(server_events);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR};

    uint32_t qpn = EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0).event.param.conn.qp_num;
    CHECK_OK(rdma_init_qp_attr(client, &attr, &(int){0}));
    CHECK_EQUAL(attr.dest_qp_num, qpn);
    CHECK_OK(rdma_notify(server, IBV_EVENT_COMM_EST));
    EXPECT_EVENT(server_events, ESTABLISHED, 0);
    CHECK_FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
    CHECK_OK(rdma_establish(client));
    id_free(client);
    EXPECT_EVENT(server_events, DISCONNECTED, 0);
}

static void enhanced_establishment(void)
{
    struct rdma_cm_id *client = id_new(client_events, RDMA_PS_TCP);
    struct ibv_ece ece = {.vendor_id = 0x123456, .options = 0x789a}, seen;

    id_resolve(client, LOOPBACK, port_of(listener_new(server_events, LOOPBACK, 0, 1)));
    CHECK_OK(rdma_set_local_ece(client, &ece));
    CHECK_OK(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 2}));
    struct rdma_cm_id *server = EXPECT_EVENT(server_events, CONNECT_REQUEST, 0).event.id;
    CHECK_OK(rdma_get_remote_ece(server, &seen));
    CHECK(seen.vendor_id == ece.vendor_id && seen.options == ece.options);
    CHECK_OK(rdma_reject_ece(server, NULL, 0));
    EXPECT_EVENT(client_events, REJECTED, 35);
}

static void migration(void)
{
    struct rdma_event_channel *other = MUST(rdma_create_event_channel());
    struct rdma_cm_id *listener = listener_new(server_events, LOOPBACK, 0, 1);
    struct rdma_cm_id *client = request(LOOPBACK, port_of(listener));

    CHECK(readable_within(server_events->fd, TIMEOUT_SECONDS * 1000));
    CHECK_OK(rdma_migrate_id(listener, other));
    CHECK(!readable_within(server_events->fd, 0) && readable_within(other->fd, 0));
    CHECK_OK(rdma_migrate_id(accept_next(other), server_events));
    EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0);
    CHECK_OK(rdma_establish(client));
    EXPECT_EVENT(server_events, ESTABLISHED, 0);
}

static void datagram_service(void)
{
    struct rdma_cm_id *listener = id_new(server_events, RDMA_PS_UDP), *client = id_new(client_events, RDMA_PS_UDP);
    struct rdma_cm_id *unheard = id_new(client_events, RDMA_PS_UDP);

    CHECK_OK(rdma_listen(listener, 1));
    id_resolve(unheard, LOOPBACK, 7000);
    CHECK_OK(rdma_connect(unheard, NULL));
    EXPECT_EVENT(client_events, UNREACHABLE, 1);

    id_resolve(client, LOOPBACK, port_of(listener));
    CHECK_OK(rdma_connect(client, &(struct rdma_conn_param){.private_data = "who", .private_data_len = 4}));
    struct received got = EXPECT_EVENT(server_events, CONNECT_REQUEST, 0);
    CHECK(strcmp(got.data, "who") == 0 && got.event.param.ud.private_data_len == 180);
    CHECK_OK(rdma_accept(got.event.id, &(struct rdma_conn_param){"me", 3, .qp_num = 77}));
    got = EXPECT_EVENT(client_events, ESTABLISHED, 0);
    CHECK(strcmp(got.data, "me") == 0 && got.event.param.ud.qp_num == 77 && got.event.param.ud.qkey == RDMA_UDP_QKEY);
}

static void *wait_for_ever(void *unused)
{
    next_cm_event(client_events);
    return NULL;
}

static void ignore(int number)
{
}

static void waiting(void)
{
    struct rdma_cm_event *event;
    pthread_t thread;
    void *result;

    CHECK_OK(pthread_create(&thread, NULL, wait_for_ever, NULL));
    listener_new(server_events, LOOPBACK, 0, 1);
    CHECK_OK(pthread_cancel(thread));
    CHECK_OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);

    CHECK_OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL));
    CHECK_FAILS(rdma_get_cm_event(client_events, &event), EINTR);
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));

    CHECK_OK(fcntl(client_events->fd, F_SETFL, O_NONBLOCK));
    CHECK_FAILS(rdma_get_cm_event(client_events, &event), EAGAIN);
    id_resolve(id_new(client_events, RDMA_PS_TCP), LOOPBACK, 1);
    CHECK(!readable_within(client_events->fd, 0));
}

static void descriptors(void)
{
    listener_new(server_events, LOOPBACK, 7000, 1);
    int copy = fcntl(server_events->fd, F_DUPFD, 0);
    CHECK_OK(close(server_events->fd));
    server_events->fd = copy;
    request(LOOPBACK, 7000);
    accept_next(server_events);
    EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0);

    CHECK_OK(close(copy));
    EXPECT_EVENT(client_events, REJECTED, REASON_CONSUMER);
    listener_new(client_events, LOOPBACK, 7000, 1);
}

static void forking(void)
{
    struct rdma_cm_id *listener = listener_new(server_events, LOOPBACK, 7000, 1), *id;
    pid_t child;

    peer_fork(&child);
    if (!child) {
        CHECK_FAILS(rdma_create_id(server_events, &id, NULL, RDMA_PS_TCP), EACCES);
        rdma_destroy_event_channel(server_events);
        client_events = MUST(rdma_create_event_channel());
        id = request(LOOPBACK, 7000);
        EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0);
        CHECK_OK(rdma_establish(id));
        _exit(0);
    }
    accept_next(server_events);
    EXPECT_EVENT(server_events, ESTABLISHED, 0);
    EXPECT_EVENT(server_events, DISCONNECTED, 0);
    peer_join(child);
    id_free(listener);
}

static void many_at_once(void)
{
    enum { COUNT = 3000 };
    static struct rdma_cm_id *clients[COUNT];
    int port = port_of(listener_new(server_events, LOOPBACK, 0, 0));

    for (int i = 0; i < COUNT; i++)
        clients[i] = request(LOOPBACK, port);
    for (int i = 0; i < COUNT; i++)
        accept_next(server_events);
    for (int i = 0; i < COUNT; i++)
        CHECK_OK(rdma_establish(EXPECT_EVENT(client_events, CONNECT_RESPONSE, 0).event.id));
    for (int i = 0; i < COUNT; i++)
        EXPECT_EVENT(server_events, ESTABLISHED, 0);
    for (int i = 0; i < COUNT; i++)
        id_free(clients[i]);
    for (int i = 0; i < COUNT; i++)
        id_free(EXPECT_EVENT(server_events, DISCONNECTED, 0).event.id);
}

bool run_case(const char *name)
{
#define CASE(function)                                                                                                 \
    {                                                                                                                  \
#function, function                                                                                            \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(parameters),      CASE(refusals),         CASE(ports),      CASE(backlog),
                 CASE(listening_again), CASE(listening_late),   CASE(without_qp), CASE(enhanced_establishment),
                 CASE(migration),       CASE(datagram_service), CASE(waiting),    CASE(descriptors),
                 CASE(forking),         CASE(many_at_once)};

    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        if (strcmp(name, cases[i].name) == 0) {
            client_events = MUST(rdma_create_event_channel());
            server_events = MUST(rdma_create_event_channel());
            cases[i].run();
            return true;
        }
    }
    return false;
}
