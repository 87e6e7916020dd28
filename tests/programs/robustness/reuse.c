/* A QP that is reset and connected again with the same PSNs, as in a pool, gets nothing that came before RTR. */
#include <signal.h>
#include <sys/wait.h>

#include "pair.h"

enum { ROUNDS = 50, STALE = 0xdead, BURST = 6, NEW_PROCESSES = 10 };

static void reconnect(struct pair *pair)
{
    qp_move(pair->from.qp, IBV_QPS_RESET);
    qp_move(pair->to.qp, IBV_QPS_RESET);
    pair_raise(pair, IBV_QPS_INIT);
    if (!pair->srq)
        pair_post_receive(pair);
    pair_raise(pair, IBV_QPS_RTS);
}

static void check_reuse(enum ibv_qp_type type)
{
    struct pair pair = pair_new(type, DEPTH);
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    pair_raise(&pair, IBV_QPS_RTS);
    for (uint32_t round = 0; round < ROUNDS; round++) {
        keep_background_thread_asleep(&a, &b);
        for (int i = 0; i < BURST; i++)
            pair_send(&pair, STALE, SMALL_SIZE);
        reconnect(&pair);
        if (pair.srq)
            pair_post_receive(&pair);
        pair_send(&pair, round, SMALL_SIZE);
        pair_expect(&pair, round);
        EXPECT_COMPLETION(pair.from.cq, round, IBV_WC_SUCCESS);
        qp_move(pair.from.qp, IBV_QPS_RESET);
        qp_move(pair.to.qp, IBV_QPS_RESET);
        pair_raise(&pair, IBV_QPS_RTS);
    }
}

CASE(a_reused_qp_gets_no_request_of_its_last_connection)
{
    check_reuse(IBV_QPT_RC);
    check_reuse(IBV_QPT_UC);
    check_reuse(IBV_QPT_UD);
    check_reuse(IBV_QPT_XRC_SEND);
}

/* One poll takes the READ, so its response is what lies unread. */
CASE(a_reused_qp_gets_no_response_of_its_last_connection)
{
    struct pair pair = pair_new(IBV_QPT_RC, DEPTH), other = pair_new(IBV_QPT_RC, DEPTH);
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    for (uint32_t round = 0; round < ROUNDS; round++) {
        reconnect(&pair);
        keep_background_thread_asleep(&a, &b);
        pattern_fill(pair.to.mr->addr, SMALL_SIZE, STALE);
        CHECK_OK(end_post(&pair.from, IBV_WR_RDMA_READ, 0, SMALL_SIZE));
        CHECK_EQUAL(ibv_poll_cq(other.to.cq, 1, &(struct ibv_wc){0}), 0);
        reconnect(&pair);
        pattern_fill(pair.to.mr->addr, SMALL_SIZE, round);
        PERFORM(&pair.from, IBV_WR_RDMA_READ, SMALL_SIZE, IBV_WC_SUCCESS);
        CHECK_PATTERN(pair.from.mr->addr, SMALL_SIZE, round);
    }
}

static void *send_burst(void *pair)
{
    for (int i = 0; i < BURST; i++)
        pair_send(pair, STALE, SMALL_SIZE);
    return NULL;
}

CASE(a_reused_qp_gets_nothing_that_another_thread_left_in_a_batch)
{
    struct pair pair = pair_new(IBV_QPT_UD, DEPTH);
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    for (uint32_t round = 0; round < ROUNDS; round++) {
        pthread_t thread;
        reconnect(&pair);
        keep_background_thread_asleep(&a, &b);
        CHECK_OK(pthread_create(&thread, NULL, send_burst, &pair));
        CHECK_OK(pthread_join(thread, NULL));
        reconnect(&pair);
        pair_send(&pair, round, SMALL_SIZE);
        pair_expect(&pair, round);
    }
}

CASE(reaching_rtr_loses_no_packet_of_another_qp)
{
    struct pair reused = pair_new(IBV_QPT_RC, DEPTH), bystander = pair_new(IBV_QPT_UD, DEPTH);
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    pair_raise(&bystander, IBV_QPS_RTS);
    for (uint32_t round = 0; round < ROUNDS; round++) {
        keep_background_thread_asleep(&a, &b);
        pair_post_receive(&bystander);
        pair_send(&bystander, round, SMALL_SIZE);
        reconnect(&reused);
        pair_expect(&bystander, round);
        EXPECT_COMPLETION(bystander.from.cq, round, IBV_WC_SUCCESS);
    }
}

static void reach_rtr_after_a_stop(int peer)
{
    struct end end = end_new(IBV_QPT_UC);
    struct qp_address ours = qp_address(&adapter, end.qp), theirs;

    peer_exchange(peer, &ours, &theirs, sizeof ours);
    struct ibv_qp_attr attributes = qp_attributes(&adapter, end.qp, &theirs);
    qp_raise(end.qp, attributes, IBV_QPS_INIT);
    CHECK_OK(end_receive(&end, 0, REGION_SIZE));
    raise(SIGSTOP);
    qp_raise(end.qp, attributes, IBV_QPS_RTR);
    peer_barrier(peer);
    CHECK_EQUAL(EXPECT_COMPLETION(end.cq, 0, IBV_WC_SUCCESS).byte_len, SMALL_SIZE);
}

/* On shared memory the packet is in a ring that the receiver has yet to accept. */
CASE(a_new_qp_gets_nothing_from_a_sender_that_was_ready_first)
{
    for (int i = 0; i < NEW_PROCESSES; i++) {
        pid_t child;
        int peer = start_child(&child, reach_rtr_after_a_stop);
        struct end end = end_new(IBV_QPT_UC);
        struct qp_address ours = qp_address(&adapter, end.qp), theirs;

        peer_exchange(peer, &ours, &theirs, sizeof ours);
        CHECK_EQUAL(waitpid(child, NULL, WUNTRACED), child);
        qp_connect(&adapter, end.qp, &theirs);
        PERFORM(&end, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
        qp_move(end.qp, IBV_QPS_RESET);
        CHECK_OK(kill(child, SIGCONT));
        qp_connect(&adapter, end.qp, &theirs);
        peer_barrier(peer);
        PERFORM(&end, IBV_WR_SEND, SMALL_SIZE, IBV_WC_SUCCESS);
        peer_join(child);
    }
}
