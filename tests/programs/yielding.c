/* A poll that gives up its core must report what completed meanwhile. This program stands in for the scheduler. */
#include <sched.h>
#include <unistd.h>

#include "support/check.h"
#include "support/verbs.h"

static struct ibv_qp *_Atomic waiting;

__attribute__((visibility("default"))) int sched_yield(void)
{
    if (gettid() == getpid() && waiting) {
        struct ibv_qp *qp = waiting;
        waiting = NULL;
        qp_move(qp, IBV_QPS_ERR);
    }
    return 0;
}

int main(void)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_qp *qp = looped_qp_new(&adapter);
    struct ibv_cq *cq = qp->recv_cq;
    struct ibv_wc completion;
    int count = 0;

    CHECK_OK(post_receive(qp, 1, region_sge(region_new(adapter.pd, 1, FULL_ACCESS), 0, 1)));
    waiting = qp;
    for (double limit = now() + TIMEOUT_SECONDS; waiting && now() < limit;)
        count = ibv_poll_cq(cq, 1, &completion);
    CHECK_EQUAL(count, 1);
    return 0;
}
