#include "pair.h"

#include <fcntl.h>

enum { POLLED_MESSAGES = 20 };

static void make_xrc_qps(struct pair *pair, unsigned depth)
{
    struct ibv_qp_init_attr_ex sender = {.send_cq = pair->from.cq,
                                         .cap = {depth, 0, 1, 0, 0},
                                         .qp_type = IBV_QPT_XRC_SEND,
                                         .comp_mask = IBV_QP_INIT_ATTR_PD,
                                         .pd = adapter.pd};
    struct ibv_srq_init_attr_ex queue = {.attr = {.max_wr = depth, .max_sge = 1},
                                         .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                      IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                         .srq_type = IBV_SRQT_XRC,
                                         .pd = adapter.pd,
                                         .xrcd = xrcd_open(adapter.context, -1, O_CREAT),
                                         .cq = pair->to.cq};

    pair->from.qp = MUST(ibv_create_qp_ex(adapter.context, &sender));
    pair->to.qp = xrc_target_new(queue.xrcd);
    pair->srq = MUST(ibv_create_srq_ex(adapter.context, &queue));
}

struct pair pair_new(enum ibv_qp_type type, unsigned depth)
{
    struct pair pair = {.from = {.cq = cq_new((int)depth), .mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS)},
                        .to = {.cq = cq_new((int)depth), .mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS)}};

    if (type == IBV_QPT_XRC_SEND) {
        make_xrc_qps(&pair, depth);
        return pair;
    }
    pair.from.qp = qp_new(adapter.pd, type, pair.from.cq, depth);
    pair.to.qp = qp_new(adapter.pd, type, pair.to.cq, depth);
    if (type == IBV_QPT_UD) {
        struct ibv_ah_attr vector = end_aim(&pair.from, &pair.to).ah_attr;
        pair.ah = MUST(ibv_create_ah(adapter.pd, &vector));
    }
    return pair;
}

void pair_raise(struct pair *pair, enum ibv_qp_state state)
{
    qp_raise(pair->to.qp, end_aim(&pair->to, &pair->from), state);
    qp_raise(pair->from.qp, end_aim(&pair->from, &pair->to), state);
}

void pair_send(struct pair *pair, uint32_t number, uint32_t size)
{
    struct ibv_sge sge = region_sge(pair->from.mr, 0, size);
    struct ibv_send_wr request = make_request(IBV_WR_SEND_WITH_IMM, number, &sge, 0, 0);

    request.imm_data = number;
    if (pair->ah) {
        request.wr.ud.ah = pair->ah;
        request.wr.ud.remote_qpn = pair->to.qp->qp_num;
        request.wr.ud.remote_qkey = TEST_QKEY;
    }
    if (pair->srq)
        CHECK_OK(ibv_get_srq_num(pair->srq, &request.qp_type.xrc.remote_srqn));
    CHECK_OK(post_request(pair->from.qp, request));
}

void pair_post_receive(struct pair *pair)
{
    struct ibv_sge sge = region_sge(pair->to.mr, 0, REGION_SIZE);

    CHECK_OK(pair->srq ? post_srq_receive(pair->srq, 0, sge) : post_receive(pair->to.qp, 0, sge));
}

void pair_expect(struct pair *pair, uint32_t number)
{
    CHECK_EQUAL(EXPECT_COMPLETION(pair->to.cq, 0, IBV_WC_SUCCESS).imm_data, number);
}

void keep_background_thread_asleep(struct end *a, struct end *b)
{
    for (int i = 0; i < POLLED_MESSAGES; i++) {
        CHECK_OK(end_receive(b, 0, SMALL_SIZE));
        PERFORM(a, IBV_WR_SEND, SMALL_SIZE, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(b->cq, 0, IBV_WC_SUCCESS);
    }
}
