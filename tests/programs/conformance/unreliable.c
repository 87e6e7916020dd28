/* What UC and UD drop, and multicast. */
#include <unistd.h>

#include "case.h"

enum { MULTICAST_QPN = 0xffffff };

static const union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};

static struct end datagram_end(void)
{
    struct end end = end_new(IBV_QPT_UD);
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_RTS);
    return end;
}

static struct ibv_ah *handle_for(union ibv_gid gid)
{
    struct ibv_ah_attr vector = address_vector(&adapter, &(struct qp_address){.gid = gid});
    return MUST(ibv_create_ah(adapter.pd, &vector));
}

/* The payload is the pattern whose seed is its size. */
static enum ibv_wc_status send_datagram(struct end *from, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey, size_t size)
{
    struct ibv_sge sge = region_sge(from->mr, REGION_SIZE / 2, size);
    struct ibv_send_wr request = make_request(IBV_WR_SEND, 0, &sge, 0, 0);
    pattern_fill((void *)sge.addr, size, size);
    request.wr.ud.ah = ah;
    request.wr.ud.remote_qpn = qpn;
    request.wr.ud.remote_qkey = qkey;
    CHECK_OK(post_request(from->qp, request));
    return next_completion(from->cq).status;
}

static struct ibv_wc expect_datagram(struct end *end, size_t size)
{
    struct ibv_wc completion = EXPECT_COMPLETION(end->cq, 1, IBV_WC_SUCCESS);
    CHECK_EQUAL(completion.byte_len, GRH_BYTES + size);
    CHECK_PATTERN(region_at(end->mr, GRH_BYTES), size, size);
    return completion;
}

CASE(a_datagram_needs_the_right_qkey)
{
    struct end a = datagram_end(), b = datagram_end();
    struct ibv_ah *ah = handle_for(adapter.gid);
    CHECK_OK(end_receive(&b, 1, MESSAGE_SIZE));
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY + 1, 1));
    /* A key with its top bit set means the sending QP's own. */
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, 0x80000000, 2));
    expect_datagram(&b, 2);
}

CASE(a_datagram_without_a_receive_is_dropped)
{
    struct end a = datagram_end(), b = datagram_end(), witness = datagram_end();
    struct ibv_ah *ah = handle_for(adapter.gid);
    CHECK_OK(end_receive(&witness, 1, MESSAGE_SIZE));
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY, 1));
    CHECK_OK(send_datagram(&a, ah, witness.qp->qp_num, TEST_QKEY, 2));
    expect_datagram(&witness, 2);
    CHECK_OK(end_receive(&b, 1, MESSAGE_SIZE));
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY, 3));
    expect_datagram(&b, 3);
}

CASE(a_datagram_above_the_mtu_is_a_length_error)
{
    struct end a = datagram_end();
    size_t mtu = 128U << adapter.port.active_mtu;
    CHECK_EQUAL(send_datagram(&a, handle_for(adapter.gid), a.qp->qp_num, TEST_QKEY, mtu + 1), IBV_WC_LOC_LEN_ERR);
    CHECK_EQUAL(qp_state(a.qp), IBV_QPS_SQE);
}

static struct end end_sharing_receives(enum ibv_qp_type type, struct ibv_srq *srq)
{
    struct end end = end_new(type);
    struct ibv_qp_init_attr init = {
        .send_cq = end.cq, .recv_cq = end.cq, .srq = srq, .cap = {DEPTH, 0, 1, 0, 0}, .qp_type = type};

    CHECK_OK(ibv_destroy_qp(end.qp));
    end.qp = MUST(ibv_create_qp(adapter.pd, &init));
    return end;
}

CASE(a_datagram_too_long_for_an_srq_receive_completes_it_in_error)
{
    struct end a = datagram_end(), b = end_sharing_receives(IBV_QPT_UD, srq_new(DEPTH));
    struct ibv_ah *ah = handle_for(adapter.gid);

    qp_raise(b.qp, end_aim(&b, &b), IBV_QPS_RTS);
    CHECK_OK(end_receive(&b, 2, GRH_BYTES + SMALL_SIZE));
    CHECK_OK(end_receive(&b, 3, GRH_BYTES - 1));
    CHECK_OK(end_receive(&b, 1, GRH_BYTES + SMALL_SIZE));
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY, SMALL_SIZE + 1));
    CHECK_EQUAL(EXPECT_COMPLETION(b.cq, 2, IBV_WC_LOC_LEN_ERR).qp_num, b.qp->qp_num);
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY, 1));
    EXPECT_COMPLETION(b.cq, 3, IBV_WC_LOC_LEN_ERR);
    CHECK(all_bytes_are(b.mr->addr, REGION_SIZE, 0));
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY, SMALL_SIZE));
    expect_datagram(&b, SMALL_SIZE);
    CHECK_EQUAL(qp_state(b.qp), IBV_QPS_RTS);
}

CASE(a_datagram_too_long_for_the_qps_own_receive_is_dropped)
{
    struct end a = datagram_end(), b = datagram_end();
    struct ibv_ah *ah = handle_for(adapter.gid);

    CHECK_OK(end_receive(&b, 1, GRH_BYTES + SMALL_SIZE));
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY, SMALL_SIZE + 1));
    CHECK_OK(send_datagram(&a, ah, b.qp->qp_num, TEST_QKEY, SMALL_SIZE));
    expect_datagram(&b, SMALL_SIZE);
}

CASE(a_uc_send_too_long_for_an_srq_receive_uses_up_only_that_one)
{
    struct end a = end_new(IBV_QPT_UC), b = end_sharing_receives(IBV_QPT_UC, srq_new(DEPTH));

    ends_connect(&a, &b);
    CHECK_OK(end_receive(&b, 1, SMALL_SIZE));
    CHECK_OK(end_receive(&b, 2, SMALL_SIZE));
    PERFORM(&a, IBV_WR_SEND, MESSAGE_SIZE, IBV_WC_SUCCESS);
    PERFORM(&a, IBV_WR_SEND, SMALL_SIZE, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(b.cq, 1, IBV_WC_LOC_LEN_ERR);
    CHECK_EQUAL(EXPECT_COMPLETION(b.cq, 2, IBV_WC_SUCCESS).byte_len, SMALL_SIZE);
}

CASE(a_reply_can_be_addressed_from_the_completion)
{
    struct end a = datagram_end(), b = datagram_end();
    CHECK_OK(end_receive(&a, 1, MESSAGE_SIZE));
    CHECK_OK(end_receive(&b, 1, MESSAGE_SIZE));
    CHECK_OK(send_datagram(&a, handle_for(adapter.gid), b.qp->qp_num, TEST_QKEY, SMALL_SIZE));
    struct ibv_wc request = expect_datagram(&b, SMALL_SIZE);
    struct ibv_ah *back = MUST(ibv_create_ah_from_wc(adapter.pd, &request, b.mr->addr, 1));
    CHECK_OK(send_datagram(&b, back, request.src_qp, TEST_QKEY, 7));
    CHECK_EQUAL(expect_datagram(&a, 7).src_qp, b.qp->qp_num);
}

static struct end attached_end(void)
{
    struct end end = datagram_end();
    CHECK_OK(ibv_attach_mcast(end.qp, &group, 0));
    CHECK_OK(end_receive(&end, 1, MESSAGE_SIZE));
    CHECK_OK(end_receive(&end, 1, MESSAGE_SIZE));
    return end;
}

CASE(multicast_reaches_each_attached_qp_once)
{
    pid_t child;
    int peer = peer_fork(&child);
    if (!child)
        adapter = adapter_open(0);
    struct end staying = attached_end(), leaving = attached_end(), sender = datagram_end();
    CHECK_OK(ibv_attach_mcast(staying.qp, &group, 0));
    for (size_t size = 1; size <= 2; size++) {
        peer_barrier(peer);
        if (child)
            CHECK_OK(send_datagram(&sender, handle_for(group), MULTICAST_QPN, TEST_QKEY, size));
        expect_datagram(&staying, size);
        if (size == 1) {
            expect_datagram(&leaving, size);
            CHECK_OK(ibv_detach_mcast(leaving.qp, &group, 0));
        }
    }
    CHECK(stays_empty(leaving.cq, QUIET_SECONDS));
    if (!child)
        _exit(0);
    peer_join(child);
}

CASE(multicast_refuses_other_qps_and_addresses)
{
    struct end member = attached_end();
    CHECK_EQUAL(ibv_attach_mcast(end_new(IBV_QPT_RC).qp, &group, 0), EINVAL);
    CHECK_EQUAL(ibv_attach_mcast(member.qp, &adapter.gid, 0), EINVAL);
    CHECK_EQUAL(ibv_detach_mcast(datagram_end().qp, &group, 0), EINVAL);
    CHECK_EQUAL(ibv_destroy_qp(member.qp), EBUSY);
    CHECK_OK(ibv_detach_mcast(member.qp, &group, 0));
    CHECK_OK(ibv_destroy_qp(member.qp));
}

CASE(uc_drops_a_write_with_a_wrong_key_and_carries_on)
{
    struct end a, b;
    ends_new(IBV_QPT_UC, &a, &b);
    pattern_fill(a.mr->addr, MESSAGE_SIZE, 1);
    a.remote.address += MESSAGE_SIZE;
    a.remote.rkey ^= UNKNOWN_KEY_BITS;
    PERFORM(&a, IBV_WR_RDMA_WRITE, MESSAGE_SIZE, IBV_WC_SUCCESS);
    ends_check_send(&a, &b);
    CHECK(all_bytes_are(region_at(b.mr, MESSAGE_SIZE), MESSAGE_SIZE, 0));
}
