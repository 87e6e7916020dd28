/*
 * idle SECONDS
 *
 * Two processes exchange a message, arm their CQs and sleep. Prints the percentage of a core that the busier one used
 * while it slept, with all its threads.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "support/peer.h"

static void exchange_message(int peer, struct ibv_qp *qp, const struct ibv_mr *mr)
{
    struct ibv_sge source = region_sge(mr, 0, 8);

    CHECK_OK(post_receive(qp, 0, region_sge(mr, 8, 8)));
    peer_barrier(peer);
    CHECK_OK(post_request(qp, make_request(IBV_WR_SEND, 0, &source, 0, 0)));
    EXPECT_COMPLETION(qp->send_cq, 0, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(qp->send_cq, 0, IBV_WC_SUCCESS);
}

int main(int argc, char **argv)
{
    pid_t child;

    if (argc != 2)
        FAIL("usage: idle SECONDS");
    int peer = peer_fork(&child);
    struct adapter adapter = adapter_open(0);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, 2, NULL, channel, 0));
    struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_RC, cq, 1);

    peer_connect(peer, &adapter, qp);
    exchange_message(peer, qp, region_new(adapter.pd, 16, IBV_ACCESS_LOCAL_WRITE));
    CHECK_OK(ibv_req_notify_cq(cq, 0));

    double start = now();
    clock_t used = clock();
    CHECK(!readable_within(adapter.context->async_fd, (int)(strtod(argv[1], NULL) * 1000)));
    double ours = 100.0 * (double)(clock() - used) / CLOCKS_PER_SEC / (now() - start), theirs;
    peer_exchange(peer, &ours, &theirs, sizeof ours);
    if (child) {
        peer_join(child);
        printf("percent %.4f\n", ours > theirs ? ours : theirs);
    }
    return 0;
}
