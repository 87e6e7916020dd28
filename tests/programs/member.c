/*
 * Joins the fabric by making a QP, prints its slot and waits for the end of its input. Then it checks that it still
 * gets its packets, and that the broker never showed as its child.
 */
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/verbs.h"

int main(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    struct adapter adapter = adapter_open(0);
    struct ibv_qp *qp = looped_qp_new(&adapter);
    printf("slot %u\n", qp->qp_num >> 16);
    fflush(stdout);
    while (getchar() != EOF)
        continue;

    struct ibv_mr *mr = region_new(adapter.pd, 128, FULL_ACCESS);
    struct ibv_sge source = region_sge(mr, 0, 64);
    pattern_fill(mr->addr, 64, qp->qp_num);
    CHECK_OK(post_request(qp, make_request(IBV_WR_RDMA_WRITE, 1, &source, (uintptr_t)region_at(mr, 64), mr->rkey)));
    EXPECT_COMPLETION(qp->send_cq, 1, IBV_WC_SUCCESS);
    CHECK_PATTERN(region_at(mr, 64), 64, qp->qp_num);

    sigpending(&signals);
    CHECK(!sigismember(&signals, SIGCHLD));
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
    return 0;
}
