/* How an rdma_cm connection ends when its server is killed or interrupted. */
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "traffic.h"

enum { CONNECTIONS = 8, CLEANED_UP = 42 };

static char port[16];
static struct rdma_cm_id *id;
static struct ibv_mr *mr;

static struct rdma_cm_id *endpoint_new(int flags)
{
    struct ibv_qp_init_attr init = {.cap = {DEPTH, DEPTH, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *address;
    struct rdma_cm_id *made;

    CHECK_OK(rdma_getaddrinfo("127.0.0.1", port, &hints, &address));
    CHECK_OK(rdma_create_ep(&made, address, NULL, &init));
    rdma_freeaddrinfo(address);
    return made;
}

static void post_one_receive(void)
{
    mr = region_new(id->pd, SMALL_SIZE, FULL_ACCESS);
    CHECK_OK(post_receive(id->qp, 0, region_sge(mr, 0, SMALL_SIZE)));
}

static void accept_client(int peer)
{
    struct rdma_cm_id *listener = endpoint_new(RAI_PASSIVE);

    CHECK_OK(rdma_listen(listener, 1));
    peer_barrier(peer);
    CHECK_OK(rdma_get_request(listener, &id));
    post_one_receive();
    CHECK_OK(rdma_accept(id, NULL));
}

static void connect_to_server(int peer)
{
    peer_barrier(peer);
    id = endpoint_new(0);
    post_one_receive();
    CHECK_OK(rdma_connect(id, NULL));
}

static void await_disconnection(void)
{
    struct rdma_cm_event *event;

    CHECK(readable_within(id->channel->fd, TIMEOUT_SECONDS * 1000));
    CHECK_OK(rdma_get_cm_event(id->channel, &event));
    CHECK_EQUAL(event->event, RDMA_CM_EVENT_DISCONNECTED);
    CHECK_OK(rdma_ack_cm_event(event));
}

/* Each server has a port of its own, since the broker may not have seen the last one go. */
static int start_server(pid_t *child, void (*part)(int peer))
{
    static int next_port = 7471;

    snprintf(port, sizeof port, "%d", next_port++);
    int peer = start_child(child, part);
    connect_to_server(peer);
    return peer;
}

static void receive_and_die(int peer)
{
    accept_client(peer);
    EXPECT_COMPLETION(id->recv_cq, 0, IBV_WC_SUCCESS);
    raise(SIGKILL);
}

CASE(a_delivered_send_is_not_flushed_by_the_disconnection_of_its_dead_receiver)
{
    for (int i = 0; i < CONNECTIONS; i++) {
        pid_t child;

        start_server(&child, receive_and_die);
        CHECK_OK(rdma_post_send(id, NULL, mr->addr, SMALL_SIZE, mr, 0));
        await_disconnection();
        qp_move(id->qp, IBV_QPS_ERR);
        EXPECT_COMPLETION(id->send_cq, 0, IBV_WC_SUCCESS);
    }
}

/* NOLINTBEGIN(bugprone-signal-handler): it is what programs do */
static void disconnect_and_exit(int number)
{
    CHECK_OK(rdma_disconnect(id));
    EXPECT_COMPLETION(id->recv_cq, 0, IBV_WC_WR_FLUSH_ERR);
    region_free(mr);
    rdma_destroy_ep(id);
    exit(CLEANED_UP);
}
/* NOLINTEND(bugprone-signal-handler) */

static void poll_until_interrupted(int peer)
{
    accept_client(peer);
    CHECK(signal(SIGINT, disconnect_and_exit) != SIG_ERR);
    peer_barrier(peer);
    for (;;)
        ibv_poll_cq(id->send_cq, 1, &(struct ibv_wc){0});
}

CASE(a_sigint_handler_may_disconnect)
{
    for (int i = 0; i < CONNECTIONS; i++) {
        pid_t child;
        int status, peer = start_server(&child, poll_until_interrupted);

        peer_barrier(peer);
        usleep(1000);
        CHECK_OK(kill(child, SIGINT));
        await_disconnection();
        rdma_destroy_ep(id);
        CHECK_EQUAL(waitpid(child, &status, 0), child);
        CHECK_EQUAL(status, CLEANED_UP << 8);
    }
}
