/* Faults in rdma_cm calls, and IDs whose device goes. */
#include <stdio.h>
#include <string.h>

#include "../conformance/case.h"
#undef EXPECT_EVENT
#include "../connections/common.h"
#include "fault.h"

#define DOES(name, ...) CHECK_OK(AFTER_FAILING(#name, name(__VA_ARGS__), -1))

enum { PORT = 7000 };

static struct rdma_event_channel *channel_new(void)
{
    return MUST(rdma_create_event_channel());
}

/* These IDs have no QP, which librdmacm would change before and after it asks the device. */
CASE(calls_of_a_connection)
{
    struct rdma_event_channel *server = channel_new();
    struct rdma_event_channel *client =
        MUST(AFTER_FAILING("rdma_create_event_channel", rdma_create_event_channel(), NULL));
    struct rdma_conn_param parameters = {.qp_num = 0x11};
    struct rdma_cm_id *listener, *id;
    struct rdma_cm_event *event;

    DOES(rdma_create_id, client, &listener, NULL, RDMA_PS_TCP);
    DOES(rdma_migrate_id, listener, server);
    DOES(rdma_set_option, listener, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){4}, 1);
    DOES(rdma_bind_addr, listener, address_of("127.0.0.1", PORT));
    DOES(rdma_listen, listener, 1);
    id = id_new(client, RDMA_PS_TCP);
    DOES(rdma_resolve_addr, id, NULL, address_of("127.0.0.1", PORT), 2000);
    DOES(rdma_get_cm_event, client, &event);
    CHECK_OK(rdma_ack_cm_event(event));
    DOES(rdma_resolve_route, id, 2000);
    EXPECT_EVENT(client, ROUTE_RESOLVED, 0);
    DOES(rdma_init_qp_attr, id, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, &(int){0});
    DOES(rdma_connect, id, &parameters);
    struct rdma_cm_id *accepted = EXPECT_EVENT(server, CONNECT_REQUEST, 0).event.id;
    DOES(rdma_accept, accepted, &(struct rdma_conn_param){.qp_num = 0x22});
    EXPECT_EVENT(client, CONNECT_RESPONSE, 0);
    DOES(rdma_notify, accepted, IBV_EVENT_COMM_EST);
    EXPECT_EVENT(server, ESTABLISHED, 0);
    DOES(rdma_establish, id);
    DOES(rdma_disconnect, id);
    EXPECT_EVENT(server, DISCONNECTED, 0);
    DOES(rdma_destroy_id, accepted);

    id = id_new(channel_new(), RDMA_PS_TCP);
    id_resolve(id, "127.0.0.1", PORT);
    CHECK_OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = 0x12}));
    accepted = EXPECT_EVENT(server, CONNECT_REQUEST, 0).event.id;
    DOES(rdma_reject, accepted, NULL, 0);
    EXPECT_EVENT(id->channel, REJECTED, REASON_CONSUMER);
}

CASE(calls_of_a_group)
{
    struct rdma_cm_id *id = id_new(channel_new(), RDMA_PS_UDP);

    CHECK_OK(rdma_bind_addr(id, address_of("127.0.0.1", 0)));
    DOES(rdma_join_multicast, id, address_of("239.1.2.3", 0), NULL);
    EXPECT_EVENT(id->channel, MULTICAST_JOIN, 0);
    /* librdmacm forgets the group whatever the device says, so there is no second try. */
    fail_next("rdma_leave_multicast");
    CHECK_FAILS(rdma_leave_multicast(id, address_of("239.1.2.3", 0)), INJECTED_ERRNO);
    id_free(id);
}

/* The device tries again after an EAGAIN of its own, and must not after these. */
CASE(injected_eagain_is_returned)
{
    struct rdma_cm_id *id = id_new(channel_new(), RDMA_PS_TCP);

    fault("fail:verb=get_cm_event:errno=eagain,fail:verb=destroy_id:errno=eagain");
    CHECK_FAILS(rdma_get_cm_event(id->channel, &(struct rdma_cm_event *){0}), EAGAIN);
    CHECK_FAILS(rdma_destroy_id(id), EAGAIN);
}

static void add_qp(struct rdma_cm_id *id)
{
    CHECK_OK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC}));
}

/* Connects three times, and each time sends a message and waits to be disconnected. */
static void connect_and_wait(int peer)
{
    for (int round = 0; round < 3; round++) {
        peer_barrier(peer);
        struct rdma_cm_id *id = id_new(channel_new(), RDMA_PS_TCP);
        id_resolve(id, "127.0.0.1", PORT);
        add_qp(id);
        CHECK_OK(rdma_connect(id, NULL));
        EXPECT_EVENT(id->channel, ESTABLISHED, 0);
        CHECK_OK(post_request(id->qp, make_request(IBV_WR_SEND, 1, NULL, 0, 0)));
        EXPECT_COMPLETION(id->send_cq, 1, IBV_WC_SUCCESS);
        peer_barrier(peer);
        EXPECT_EVENT(id->channel, DISCONNECTED, 0);
        id_free(id);
    }
}

static struct rdma_cm_id *take_connection(struct rdma_cm_id *listener, int peer)
{
    peer_barrier(peer);
    struct rdma_cm_id *id = EXPECT_EVENT(listener->channel, CONNECT_REQUEST, 0).event.id;
    add_qp(id);
    CHECK_OK(ibv_post_recv(id->qp, &(struct ibv_recv_wr){.wr_id = 1}, &(struct ibv_recv_wr *){0}));
    CHECK_OK(rdma_accept(id, NULL));
    EXPECT_EVENT(listener->channel, ESTABLISHED, 0);
    EXPECT_COMPLETION(id->recv_cq, 1, IBV_WC_SUCCESS);
    peer_barrier(peer);
    return id;
}

CASE(listener_outlives_its_device)
{
    pid_t child;
    int peer = start_child(&child, connect_and_wait);
    struct rdma_cm_id *listener = listener_new(channel_new(), "0.0.0.0", PORT, 1);
    struct rdma_cm_id *bound = listener_new(channel_new(), "127.0.0.1", PORT + 1, 1);

    struct rdma_cm_id *id = take_connection(listener, peer);
    fault("remove");
    CHECK(EXPECT_EVENT(listener->channel, DEVICE_REMOVAL, 0).event.id == id);
    EXPECT_EVENT(bound->channel, DEVICE_REMOVAL, 0);
    CHECK_FAILS(rdma_listen(bound, 1), ENXIO);
    CHECK_FAILS(rdma_disconnect(id), EIO);
    id_free(id);
    id = id_new(bound->channel, RDMA_PS_TCP);
    CHECK_OK(rdma_resolve_addr(id, NULL, address_of("127.0.0.1", PORT), 2000));
    EXPECT_EVENT(id->channel, ADDR_ERROR, -ENODEV);

    /* The port is free, although its ID has not been destroyed. */
    fault("add");
    id_free(listener_new(bound->channel, "127.0.0.1", PORT + 1, 1));
    id = take_connection(listener, peer);
    fault("fatal");
    CHECK(!readable_within(listener->channel->fd, 0));
    fault("add");
    CHECK(EXPECT_EVENT(listener->channel, DEVICE_REMOVAL, 0).event.id == id);
    id_free(id);

    id_free(take_connection(listener, peer));
    id_free(bound);
    peer_join(child);
}

/* Under --adapter. The test supplies the neighbour once the device has gone. */
CASE(print_when_neighbour_is_late)
{
    struct rdma_cm_id *id = id_new(channel_new(), RDMA_PS_TCP);

    CHECK_OK(rdma_resolve_addr(id, NULL, address_of("10.77.0.200", PORT), 60000));
    fault("remove");
    puts("removed");
    fflush(stdout);
    EXPECT_EVENT(id->channel, ADDR_ERROR, -ENODEV);
}

/* Binds an ID to the first GID, and prints its events until it is killed. */
CASE(print_events)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    struct rdma_cm_id *id = id_new(channel_new(), RDMA_PS_TCP);

    memcpy(&address.sin_addr, adapter.gid.raw + 12, sizeof address.sin_addr);
    CHECK_OK(rdma_bind_addr(id, (struct sockaddr *)&address));
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (puts("bound");;)
        puts(rdma_event_str(next_cm_event(id->channel).event.event));
}
