/*
 * remade: sends datagrams to itself and to a group that it has joined. It prints "ready", and sends them again once its
 * input ends, by when the test has deleted the interface and made it anew.
 */
#include <stdio.h>

#include "support/verbs.h"

enum { SIZE = 8, MULTICAST_QPN = 0xffffff };

static void check_delivery(const struct adapter *adapter, struct ibv_qp *qp, const struct qp_address *to)
{
    struct ibv_mr *mr = region_new(adapter->pd, GRH_BYTES + SIZE, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_ah_attr vector = address_vector(adapter, to);
    struct ibv_sge sge = region_sge(mr, 0, SIZE);
    struct ibv_send_wr send = make_request(IBV_WR_SEND, 1, &sge, 0, 0);

    send.wr.ud.ah = MUST(ibv_create_ah(adapter->pd, &vector));
    send.wr.ud.remote_qpn = to->qpn;
    send.wr.ud.remote_qkey = TEST_QKEY;
    CHECK_OK(post_receive(qp, 1, region_sge(mr, 0, GRH_BYTES + SIZE)));
    CHECK_OK(post_request(qp, send));
    EXPECT_COMPLETION(qp->send_cq, 1, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(qp->recv_cq, 1, IBV_WC_SUCCESS);
}

int main(void)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_UD, MUST(ibv_create_cq(adapter.context, 4, NULL, NULL, 0)), 2);
    struct qp_address self = qp_address(&adapter, qp);
    struct qp_address group = {.gid.raw = {0xff, 0x0e, [15] = 9}, .qpn = MULTICAST_QPN};

    qp_connect(&adapter, qp, &self);
    CHECK_OK(ibv_attach_mcast(qp, &group.gid, 0));
    check_delivery(&adapter, qp, &self);
    check_delivery(&adapter, qp, &group);
    puts("ready");
    fflush(stdout);

    CHECK_EQUAL(getchar(), EOF);
    /* Opening the device reads the interface at once. */
    adapter_open(0);
    check_delivery(&adapter, qp, &self);
    check_delivery(&adapter, qp, &group);
    return 0;
}
