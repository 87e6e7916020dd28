/* status=. */
#include "../conformance/case.h"
#include "fault.h"

/* Work before the request completes, none of the request is sent, and work after it is flushed. */
CASE(every_status_ends_a_request)
{
    for (enum ibv_wc_status status = IBV_WC_LOC_LEN_ERR; status <= IBV_WC_TM_RNDV_INCOMPLETE; status++) {
        struct end a, b;
        ends_new(IBV_QPT_RC, &a, &b);
        pattern_fill(a.mr->addr, MESSAGE_SIZE, 1);
        struct ibv_sge small = region_sge(a.mr, 0, SMALL_SIZE), large = region_sge(a.mr, 0, MESSAGE_SIZE);
        struct ibv_send_wr list[3];
        for (unsigned i = 0; i < LENGTH_OF(list); i++) {
            list[i] = make_request(IBV_WR_RDMA_WRITE, i, i ? &large : &small, a.remote.address, a.remote.rkey);
            list[i].next = i + 1 < LENGTH_OF(list) ? &list[i + 1] : NULL;
        }
        list[1].send_flags = 0;

        fault("status=%d:nth=2", status);
        CHECK_OK(end_receive(&a, 9, SMALL_SIZE));
        CHECK_OK(post_request(a.qp, list[0]));
        EXPECT_COMPLETION(a.cq, 0, IBV_WC_SUCCESS);
        CHECK_EQUAL(EXPECT_COMPLETION(a.cq, 1, status).qp_num, a.qp->qp_num);
        EXPECT_COMPLETION(a.cq, 2, IBV_WC_WR_FLUSH_ERR);
        EXPECT_COMPLETION(a.cq, 9, IBV_WC_WR_FLUSH_ERR);
        CHECK(qp_state(a.qp) == IBV_QPS_ERR && qp_state(b.qp) == IBV_QPS_RTS);
        CHECK_PATTERN(b.mr->addr, SMALL_SIZE, 1);
        CHECK(all_bytes_are(region_at(b.mr, SMALL_SIZE), MESSAGE_SIZE, 0));
    }
    EXPECT_NO_EVENT();
}

CASE(qp_recovers_from_a_status)
{
    struct end a, b;

    ends_new(IBV_QPT_UC, &a, &b);
    fault("status=loc_prot_err:opcode=write:nth=1");
    ends_check_send(&a, &b);
    PERFORM(&a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_LOC_PROT_ERR);
    CHECK_EQUAL(qp_state(a.qp), IBV_QPS_SQE);
    qp_move(a.qp, IBV_QPS_RTS);
    ends_check_send(&a, &b);

    ends_new(IBV_QPT_RC, &a, &b);
    fault("status=IBV_WC_RETRY_EXC_ERR:nth=1");
    PERFORM(&a, IBV_WR_RDMA_READ, SMALL_SIZE, IBV_WC_RETRY_EXC_ERR);
    qp_move(a.qp, IBV_QPS_RESET);
    qp_move(b.qp, IBV_QPS_RESET);
    ends_connect(&a, &b);
    for (int i = 0; i < 4 * DEPTH; i++)
        ends_check_send(&a, &b);
}

CASE(failed_receive_fails_its_sender)
{
    static const struct {
        enum ibv_wc_status receiver, sender;
        enum ibv_wr_opcode opcode;
    } pairs[] = {{IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WR_SEND},
                 {IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, IBV_WR_SEND_WITH_IMM},
                 {IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE_WITH_IMM}};

    for (size_t i = 0; i < LENGTH_OF(pairs); i++) {
        struct end a, b;
        ends_new(IBV_QPT_RC, &a, &b);
        fault("status=%d:opcode=recv:nth=2", pairs[i].receiver);
        ends_check_send(&a, &b);
        PERFORM(&a, IBV_WR_RDMA_WRITE, MESSAGE_SIZE, IBV_WC_SUCCESS);
        /* It meets RNR NAKs first, and still counts once. */
        CHECK_OK(end_post(&a, pairs[i].opcode, 1, MESSAGE_SIZE));
        CHECK(stays_empty(a.cq, QUIET_SECONDS));
        CHECK_OK(end_receive(&b, 2, MESSAGE_SIZE));
        CHECK_OK(end_receive(&b, 3, MESSAGE_SIZE));
        EXPECT_COMPLETION(b.cq, 2, pairs[i].receiver);
        EXPECT_COMPLETION(b.cq, 3, IBV_WC_WR_FLUSH_ERR);
        EXPECT_COMPLETION(a.cq, 1, pairs[i].sender);
        CHECK(qp_state(a.qp) == IBV_QPS_ERR && qp_state(b.qp) == IBV_QPS_ERR);
    }
}

CASE(failed_receive_of_an_srq)
{
    struct end a = end_new(IBV_QPT_RC), b = end_with_srq(srq_new(2));

    ends_connect(&a, &b);
    fault("fail:verb=post_srq_recv:status=general_err");
    CHECK_OK(end_receive(&b, 1, SMALL_SIZE));
    CHECK_OK(end_receive(&b, 2, SMALL_SIZE));
    PERFORM(&a, IBV_WR_SEND, SMALL_SIZE, IBV_WC_REM_OP_ERR);
    EXPECT_COMPLETION(b.cq, 1, IBV_WC_GENERAL_ERR);
    CHECK(EXPECT_EVENT(IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == b.qp);
    CHECK(stays_empty(b.cq, QUIET_SECONDS));
}

CASE(statuses_of_datagrams)
{
    struct end a, b;

    ends_new(IBV_QPT_UD, &a, &b);
    struct ibv_ah_attr attr = end_aim(&a, &b).ah_attr;
    struct ibv_send_wr send = make_request(IBV_WR_SEND, 1, NULL, 0, 0);
    send.wr.ud.ah = MUST(ibv_create_ah(adapter.pd, &attr));
    send.wr.ud.remote_qpn = b.qp->qp_num;
    send.wr.ud.remote_qkey = TEST_QKEY;

    fault("status=loc_len_err:opcode=recv:peer=127.0.0.1,status=loc_qp_op_err:peer=127.0.0.1:nth=2");
    CHECK_OK(end_receive(&b, 2, SMALL_SIZE));
    CHECK_OK(post_request(a.qp, send));
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(b.cq, 2, IBV_WC_LOC_LEN_ERR);
    CHECK_OK(post_request(a.qp, send));
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_LOC_QP_OP_ERR);
    CHECK(qp_state(a.qp) == IBV_QPS_SQE && qp_state(b.qp) == IBV_QPS_ERR);
}
