/* Arms a CQ while it is empty, and again once it holds a completion. Prints whether the second raised an event. */
#include <stdio.h>

#include "support/verbs.h"

int main(void)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, 4, NULL, channel, 0));
    struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_RC, cq, 1);
    struct qp_address self = qp_address(&adapter, qp);

    qp_connect(&adapter, qp, &self);
    CHECK_OK(ibv_req_notify_cq(cq, 0));
    CHECK(!readable_within(channel->fd, 0));
    CHECK_OK(post_receive(qp, 1, region_sge(region_new(adapter.pd, 1, FULL_ACCESS), 0, 1)));
    qp_move(qp, IBV_QPS_ERR);
    CHECK(next_cq_event(channel) == cq);

    CHECK_OK(ibv_req_notify_cq(cq, 0));
    puts(readable_within(channel->fd, 0) ? "event" : "no event");
    EXPECT_COMPLETION(cq, 1, IBV_WC_WR_FLUSH_ERR);
    return 0;
}
