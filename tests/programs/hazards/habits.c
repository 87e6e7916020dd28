/* Programs that rely on one adapter's habits. */
#include "hazards.h"

enum { SMALL = 32, RECEIVE_ID = 1000 };

static void opcode_of_error(void)
{
    struct ibv_wc wc = {0};

    CONNECT(0);
    CHECK_OK(post_receive(rig.responder, RECEIVE_ID, region_sge(rig.remote, 0, 64)));
    qp_move(rig.responder, IBV_QPS_ERR);
    CHECK_EQUAL(ibv_poll_cq(rig.responder_cq, 1, &wc), 1);
    expect_result(faulty ? wc.opcode & IBV_WC_RECV : wc.wr_id == RECEIVE_ID, "a receive is taken for a send");
}

static void length_of_send(void)
{
    CONNECT(0);
    post_between(faulty ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, region_sge(rig.local, 0, 64), rig.remote, 0, 0);
    expect_result(next_completion(rig.cq).byte_len == 64, "byte_len");
}

static void absent_immediate(void)
{
    CONNECT(0);
    CHECK_OK(post_receive(rig.responder, 0, region_sge(rig.remote, 0, 64)));
    post_between(IBV_WR_SEND, region_sge(rig.local, 0, 64), rig.remote, 0, 0);
    struct ibv_wc wc = next_completion(rig.responder_cq);
    expect_result(faulty ? !wc.imm_data : !(wc.wc_flags & IBV_WC_WITH_IMM), "imm_data");
    await_success(rig.cq, 1);
}

/* The twin asks for all the room that it needs. */
static void spare_cq_room(void)
{
    enum { COUNT = 20 };

    rig.cq = MUST(ibv_create_cq(rig.adapter.context, faulty ? COUNT - 1 : COUNT, NULL, NULL, 0));
    CONNECT(0);
    qp_move(rig.requester, IBV_QPS_ERR);
    for (int i = 0; i < COUNT; i++)
        post_between(IBV_WR_RDMA_WRITE, region_sge(rig.local, 0, 8), rig.remote, 0, 0);
    expect_result(ibv_poll_cq(rig.cq, COUNT, (struct ibv_wc[COUNT]){0}) == COUNT, "the CQ has overrun");
}

/* The flush has completed by the time that the post returns. */
static void arm_after_completion(void)
{
    CONNECT(0);
    qp_move(rig.requester, IBV_QPS_ERR);
    post_between(IBV_WR_RDMA_WRITE, region_sge(rig.local, 0, 8), rig.remote, 0, 0);
    CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
}

static void awaits_old_event(void)
{
    arm_after_completion();
    bool is_found = !faulty && ibv_poll_cq(rig.cq, 1, &(struct ibv_wc){0}) == 1;
    expect_result(is_found || readable_within(rig.channel->fd, 0), "no event");
}

static void takes_event_for_completion(void)
{
    arm_after_completion();
    next_completion(rig.cq);
    if (readable_within(rig.channel->fd, 0))
        expect_result(!faulty || ibv_poll_cq(rig.cq, 1, &(struct ibv_wc){0}) == 1, "an event without a completion");
}

/* The sender's completion shows that the message has arrived. It goes into two elements. */
static void unpolled_message(void)
{
    struct ibv_sge parts[] = {region_sge(rig.remote, 0, 8), region_sge(rig.remote, 8, 64)};
    struct ibv_recv_wr receive = {.sg_list = parts, .num_sge = 2}, *refused;

    CONNECT(0);
    pattern_fill(rig.local->addr, SMALL, 1);
    CHECK_OK(ibv_post_recv(rig.responder, &receive, &refused));
    post_between(IBV_WR_SEND, region_sge(rig.local, 0, SMALL), rig.remote, 0, 0);
    await_success(rig.cq, 1);
    await_success(rig.responder_cq, !faulty);
    expect_result(pattern_match(rig.remote->addr, SMALL, 1) == SMALL, "the message is not there");
}

static void unpolled_read(void)
{
    CONNECT(.signal_all = true);
    pattern_fill(rig.remote->addr, SMALL, 1);
    CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
    post_between(IBV_WR_RDMA_READ, region_sge(rig.local, 0, SMALL), rig.remote, 0, 0);
    next_cq_event(rig.channel);
    await_success(rig.cq, !faulty);
    expect_result(pattern_match(rig.local->addr, SMALL, 1) == SMALL, "the result is not there");
}

/* The unpolled message of a QP that is gone must not be written, or be taken for another's. */
static void message_of_destroyed_qp(void)
{
    for (int i = 0; i < 2; i++) {
        CONNECT(0);
        pattern_fill(rig.local->addr, SMALL, i);
        CHECK_OK(post_receive(rig.responder, 0, region_sge(rig.remote, i * SMALL, SMALL)));
        post_between(IBV_WR_SEND, region_sge(rig.local, 0, SMALL), rig.remote, 0, 0);
        await_success(rig.cq, 1);
        if (i == 0 && faulty)
            CHECK_OK(ibv_destroy_qp(rig.responder));
    }
    await_success(rig.responder_cq, 2 - faulty);
    CHECK_PATTERN(region_at(rig.remote, SMALL), SMALL, 1);
    expect_result(pattern_match(rig.remote->addr, SMALL, 0) == SMALL, "the message is not there");
}

/* The faulty one takes the bytes at `flag` as the sign that all have come. Only the device's thread places them. */
static void watch_for(enum ibv_wr_opcode opcode, size_t size, size_t flag)
{
    bool reads = opcode == IBV_WR_RDMA_READ;
    uint8_t *source = (reads ? rig.remote : rig.local)->addr, *target = (reads ? rig.local : rig.remote)->addr;

    CONNECT(0);
    for (uint8_t round = 1; round <= 60; round++) {
        memset(source, round, size);
        if (opcode == IBV_WR_SEND)
            CHECK_OK(post_receive(rig.responder, 0, region_sge(rig.remote, 0, size)));
        post_between(opcode, region_sge(rig.local, 0, size), rig.remote, 0, 0);
        for (double deadline = now() + TIMEOUT_SECONDS;
             faulty && __atomic_load_n(&target[flag], __ATOMIC_ACQUIRE) != round;)
            CHECK(now() < deadline && usleep(1) == 0);
        bool is_whole = faulty && all_bytes_are(target, size, round);
        await_success(rig.cq, 1);
        await_success(rig.responder_cq, opcode == IBV_WR_SEND);
        expect_result(faulty ? is_whole : all_bytes_are(target, size, round), "only a part of the message has come");
    }
}

static void watches_last_byte(void)
{
    watch_for(IBV_WR_RDMA_WRITE, 1000, 999);
}

static void watches_first_byte(void)
{
    watch_for(IBV_WR_RDMA_WRITE, 1000, 0);
}

/* Its last packet has nothing else. */
static void watches_end_of_large_write(void)
{
    watch_for(IBV_WR_RDMA_WRITE, REGION_SIZE / 2 + 8, REGION_SIZE / 2 + 7);
}

static void watches_end_of_read(void)
{
    watch_for(IBV_WR_RDMA_READ, REGION_SIZE / 2 + 8, REGION_SIZE / 2 + 7);
}

static void watches_end_of_send(void)
{
    watch_for(IBV_WR_SEND, 8200, 8199);
}

static void invalidates_elsewhere(void)
{
    CONNECT(0);
    struct ibv_mw *window = MUST(ibv_alloc_mw(rig.adapter.pd, IBV_MW_TYPE_2));
    CHECK_OK(window_bind(rig.responder, window,
                         (struct ibv_mw_bind_info){rig.remote, (uintptr_t)rig.remote->addr, 64, REMOTE_ACCESS}));
    await_success(rig.responder_cq, 1);
    struct ibv_qp *qp = faulty ? rig.requester : rig.responder;
    CHECK_OK(post_request(qp, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV,
                                                   .send_flags = IBV_SEND_SIGNALED,
                                                   .invalidate_rkey = window->rkey}));
    enum ibv_wc_status status = next_completion(qp->send_cq).status;
    expect_result(status == IBV_WC_SUCCESS, ibv_wc_status_str(status));
}

const struct hazard habit_hazards[] = {
    HAZARD(opcode_of_error),         HAZARD(length_of_send),
    HAZARD(absent_immediate),        HAZARD(spare_cq_room),
    HAZARD(awaits_old_event),        HAZARD(takes_event_for_completion),
    HAZARD(unpolled_message),        HAZARD(unpolled_read),
    HAZARD(message_of_destroyed_qp), HAZARD(watches_last_byte),
    HAZARD(watches_first_byte),      HAZARD(watches_end_of_large_write),
    HAZARD(watches_end_of_read),     HAZARD(watches_end_of_send),
    HAZARD(invalidates_elsewhere),   {0},
};
