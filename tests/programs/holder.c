/*
 * holder COUNT: makes one PD, CQ and SRQ, and COUNT each of QPs and MRs, and keeps them until the end of its input.
 * It prints each QP's number and each MR's R_Key.
 */
#include <stdio.h>
#include <stdlib.h>

#include "support/verbs.h"

int main(int argc, char **argv)
{
    static char memory[4096];

    CHECK(argc == 2);
    long count = strtol(argv[1], NULL, 10);
    struct adapter adapter = adapter_open(0);
    struct ibv_cq *cq = ibv_create_cq(adapter.context, 63, NULL, NULL, 0);
    struct ibv_srq *srq = ibv_create_srq(adapter.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
    CHECK(cq && srq);

    for (long i = 0; i < count; i++) {
        struct ibv_qp_init_attr init = {
            .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {.max_send_wr = 1}, .qp_type = IBV_QPT_RC};
        struct ibv_qp *qp = ibv_create_qp(adapter.pd, &init);
        struct ibv_mr *mr = ibv_reg_mr(adapter.pd, memory, sizeof memory, FULL_ACCESS);
        CHECK(qp && mr);
        /* The others stay in RESET, and so have no port. */
        if (i == 0) {
            struct qp_address own = qp_address(&adapter, qp);
            qp_connect(&adapter, qp, &own);
        }
        printf("qp %u\nmr %#x\n", qp->qp_num, mr->rkey);
    }
    printf("ready\n");
    fflush(stdout);
    while (getchar() != EOF)
        continue;
    return 0;
}
