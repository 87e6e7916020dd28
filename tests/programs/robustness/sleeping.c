/* After many events a sender on this host announces them itself. They must stay what an adapter's are. */
#include "sleeping.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

struct order {
    int opcode; /* -1 ends the child */
    unsigned flags;
};

static void follow_orders(int peer)
{
    struct end end = end_across(peer);

    for (struct order order; peer_receive(peer, &order, sizeof order), order.opcode >= 0;) {
        struct ibv_sge sge = region_sge(end.mr, 0, ORDER_SIZE);
        struct ibv_send_wr request = make_request(order.opcode, 1, &sge, end.remote.address, end.remote.rkey);
        request.send_flags |= order.flags;
        CHECK_OK(post_request(end.qp, request));
        EXPECT_COMPLETION(end.cq, 1, IBV_WC_SUCCESS);
        peer_send(peer, "", 1);
    }
}

void sleeper_order(struct sleeper *sleeper, enum ibv_wr_opcode opcode, unsigned flags)
{
    peer_send(sleeper->peer, &(struct order){opcode, flags}, sizeof(struct order));
}

void sleeper_await_sender(struct sleeper *sleeper)
{
    peer_receive(sleeper->peer, &(char){0}, 1);
}

static void expect_completion_at_once(struct ibv_cq *cq)
{
    struct ibv_wc wc;

    CHECK_EQUAL(ibv_poll_cq(cq, 1, &wc), 1);
    CHECK_EQUAL(wc.status, IBV_WC_SUCCESS);
}

void sleeper_take_message(struct sleeper *sleeper, bool solicited_only)
{
    struct ibv_cq *cq = sleeper->end.cq;

    CHECK_OK(end_receive(&sleeper->end, 1, ORDER_SIZE));
    CHECK_OK(ibv_req_notify_cq(cq, solicited_only));
    sleeper_order(sleeper, IBV_WR_SEND, solicited_only ? IBV_SEND_SOLICITED : 0);
    CHECK(next_cq_event(cq->channel) == cq);
    expect_completion_at_once(cq);
    sleeper_await_sender(sleeper);
    CHECK(!readable_within(cq->channel->fd, 0));
}

struct sleeper sleeper_start(void)
{
    struct sleeper sleeper;
    struct end *end = &sleeper.end;

    sleeper.peer = start_child(&sleeper.child, follow_orders);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    end->cq = MUST(ibv_create_cq(adapter.context, DEPTH, NULL, channel, 0));
    end->mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS);
    end->qp = qp_new(adapter.pd, IBV_QPT_RC, end->cq, DEPTH);
    peer_connect(sleeper.peer, &adapter, end->qp);
    end->remote = peer_share(sleeper.peer, end->mr);
    for (int i = 0; i < WARM_EVENTS; i++)
        sleeper_take_message(&sleeper, false);
    return sleeper;
}

void sleeper_stop(struct sleeper *sleeper)
{
    peer_send(sleeper->peer, &(struct order){.opcode = -1}, sizeof(struct order));
    peer_join(sleeper->child);
}

CASE(a_program_that_keeps_sleeping_gets_events_only_for_what_it_asked)
{
    struct sleeper sleeper = sleeper_start();
    struct ibv_cq *cq = sleeper.end.cq;

    for (int i = 0; i < WARM_EVENTS; i++) {
        CHECK_OK(end_receive(&sleeper.end, 1, ORDER_SIZE));
        if (i % 2)
            CHECK_OK(ibv_req_notify_cq(cq, true));
        /* The sender's completion shows that these are served while we make no call. */
        sleeper_order(&sleeper, IBV_WR_SEND, 0);
        sleeper_await_sender(&sleeper);
        sleeper_order(&sleeper, i % 4 < 2 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, 0);
        sleeper_await_sender(&sleeper);
        CHECK(!readable_within(cq->channel->fd, 0));
        expect_completion_at_once(cq);
        sleeper_take_message(&sleeper, i % 2);
    }
    sleeper_stop(&sleeper);
}

CASE(a_message_is_acknowledged_even_if_the_program_ignores_its_event)
{
    struct sleeper sleeper = sleeper_start();
    struct ibv_cq *cq = sleeper.end.cq;

    for (int i = 0; i < WARM_EVENTS; i++) {
        CHECK_OK(end_receive(&sleeper.end, 1, ORDER_SIZE));
        CHECK_OK(ibv_req_notify_cq(cq, false));
        sleeper_order(&sleeper, IBV_WR_SEND, 0);
        sleeper_await_sender(&sleeper);
        expect_completion_at_once(cq);
        CHECK(next_cq_event(cq->channel) == cq);
        CHECK(!readable_within(cq->channel->fd, 0));
    }
    sleeper_stop(&sleeper);
}

/* The sender cannot know that there is no receive, and the manual page allows one such event. */
CASE(a_readable_channel_always_has_an_event)
{
    struct sleeper sleeper = sleeper_start();
    struct ibv_cq *cq = sleeper.end.cq;
    unsigned empty_events = 0;

    CHECK_OK(fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK));
    CHECK_OK(ibv_req_notify_cq(cq, false));
    sleeper_order(&sleeper, IBV_WR_SEND, 0);
    while (readable_within(cq->channel->fd, 100)) {
        CHECK(next_cq_event(cq->channel) == cq && ++empty_events == 1);
        CHECK_OK(ibv_req_notify_cq(cq, false));
    }
    CHECK_OK(end_receive(&sleeper.end, 1, ORDER_SIZE));
    CHECK(next_cq_event(cq->channel) == cq);
    expect_completion_at_once(cq);
    sleeper_await_sender(&sleeper);
    sleeper_stop(&sleeper);
}

CASE(destroying_a_cq_withdraws_an_event_that_its_sender_announced)
{
    struct sleeper sleeper = sleeper_start();
    struct ibv_comp_channel *channel = sleeper.end.cq->channel;

    CHECK_OK(end_receive(&sleeper.end, 1, ORDER_SIZE));
    CHECK_OK(ibv_req_notify_cq(sleeper.end.cq, false));
    sleeper_order(&sleeper, IBV_WR_SEND, 0);
    sleeper_await_sender(&sleeper);
    CHECK(readable_within(channel->fd, TIMEOUT_SECONDS * 1000));
    end_free(&sleeper.end);
    CHECK(!readable_within(channel->fd, 0));
    CHECK_OK(ibv_destroy_comp_channel(channel));
    sleeper_stop(&sleeper);
}

enum { SHARING_CQS = 4, SHARING_ROUNDS = 500 };

static struct end sharing[SHARING_CQS][2];
static atomic_uint events_left = SHARING_CQS * SHARING_ROUNDS;

static void arm_and_send(struct end pair[2])
{
    CHECK_OK(end_receive(&pair[1], 1, ORDER_SIZE));
    CHECK_OK(ibv_req_notify_cq(pair[1].cq, false));
    CHECK_OK(end_post(&pair[0], IBV_WR_SEND, 1, ORDER_SIZE));
}

/* Each CQ is armed only by the thread that took its last event, so a lost event ends its traffic. */
static void *take_shared_events(void *channel)
{
    static atomic_uint rounds[SHARING_CQS];

    for (unsigned left; (left = events_left);) {
        struct ibv_cq *cq;
        void *context;
        if (!atomic_compare_exchange_weak(&events_left, &left, left - 1))
            continue;
        CHECK_OK(ibv_get_cq_event(channel, &cq, &context));
        ibv_ack_cq_events(cq, 1);
        size_t index = (uintptr_t)context;
        EXPECT_COMPLETION(cq, 1, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(sharing[index][0].cq, 1, IBV_WC_SUCCESS);
        if (++rounds[index] < SHARING_ROUNDS)
            arm_and_send(sharing[index]);
    }
    return NULL;
}

CASE(threads_that_share_a_channel_get_one_event_for_each_arming)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    pthread_t threads[SHARING_CQS];

    for (size_t i = 0; i < SHARING_CQS; i++) {
        struct end *pair = sharing[i];
        pair[0] = end_new(IBV_QPT_RC);
        pair[1].cq = MUST(ibv_create_cq(adapter.context, DEPTH, (void *)i, channel, 0));
        pair[1].mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS);
        pair[1].qp = qp_new(adapter.pd, IBV_QPT_RC, pair[1].cq, DEPTH);
        ends_connect(&pair[0], &pair[1]);
        arm_and_send(pair);
    }
    for (size_t i = 0; i < SHARING_CQS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, take_shared_events, channel));
    for (size_t i = 0; i < SHARING_CQS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));
    CHECK(!readable_within(channel->fd, 0));
}
