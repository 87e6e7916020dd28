/*
 * Offers a region to a peer at 127.0.0.2, whose part a test plays with raw packets. For each line of its input it
 * prints the text that the region holds. For the line "bind" it first binds an RDMA port, which takes the broker.
 */
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <string.h>

#include "support/verbs.h"

static void bind_port(void)
{
    struct rdma_cm_id *id;

    CHECK_OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    puts("binding");
    CHECK_OK(rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_INET}));
}

int main(void)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_mr *mr = region_new(adapter.pd, 4096, FULL_ACCESS);
    struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_RC, MUST(ibv_create_cq(adapter.context, 4, NULL, NULL, 0)), 1);
    char line[16];

    qp_connect(&adapter, qp, &(struct qp_address){.gid.raw = {[10] = 0xff, 0xff, 127, 0, 0, 2}, .qpn = 0xfe0001});
    setlinebuf(stdout);
    printf("qp %u key %u address %ju\n", qp->qp_num, mr->rkey, (uintmax_t)(uintptr_t)mr->addr);
    while (fgets(line, sizeof line, stdin)) {
        if (strcmp(line, "bind\n") == 0)
            bind_port();
        printf("holds \"%s\"\n", (const char *)mr->addr);
    }
    return 0;
}
