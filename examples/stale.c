/*
 * A bug that shows only on hardware: a registration outlives its buffer. The next buffer happens to get the same
 * address, so the old key seems to fit. But an adapter has pinned the old pages, and would send what they hold.
 *
 *   cc -g -o stale stale.c -libverbs
 *   uroce run --check ./stale
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SIZE = 1 << 20, PORT = 1 };

static void require(int condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "stale: cannot %s\n", what);
    exit(EXIT_FAILURE);
}

static char *new_buffer(void *hint, const char *text)
{
    char *buffer = mmap(hint, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(buffer != MAP_FAILED, "map a buffer");
    return strcpy(buffer, text);
}

/* A QP that is connected to itself. */
static struct ibv_qp *new_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .cap = {.max_send_wr = 1, .max_send_sge = 1}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
    require(qp != NULL, "make a QP");
    struct ibv_qp_attr to = {.port_num = PORT,
                             .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                             .path_mtu = IBV_MTU_1024,
                             .dest_qp_num = qp->qp_num,
                             .timeout = 14,
                             .retry_cnt = 7,
                             .ah_attr = {.is_global = 1, .grh.hop_limit = 1, .port_num = PORT}};
    const int masks[] = {[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                         [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                         [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                         IBV_QP_MAX_QP_RD_ATOMIC};

    require(ibv_query_gid(pd->context, PORT, 0, &to.ah_attr.grh.dgid) == 0, "read the GID");
    for (to.qp_state = IBV_QPS_INIT; to.qp_state <= IBV_QPS_RTS; to.qp_state++)
        require(ibv_modify_qp(qp, &to, IBV_QP_STATE | masks[to.qp_state]) == 0, "connect the QP");
    return qp;
}

int main(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    require(devices && devices[0], "find a device");
    struct ibv_context *context = ibv_open_device(devices[0]);
    require(context != NULL, "open the device");
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    require(pd && cq, "set the device up");
    struct ibv_qp *qp = new_qp(pd, cq);
    char *buffer = new_buffer(NULL, "old text"), *target = new_buffer(NULL, "");
    struct ibv_mr *target_mr = ibv_reg_mr(pd, target, SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);

    struct ibv_mr *cached = ibv_reg_mr(pd, buffer, SIZE, 0);
    require(cached && target_mr, "register memory");
    munmap(buffer, SIZE); /* the bug: `cached` is kept */
    buffer = new_buffer(buffer, "new text");

    struct ibv_sge text = {(uintptr_t)buffer, sizeof "new text", cached->lkey};
    struct ibv_send_wr *refused, write = {.sg_list = &text,
                                          .num_sge = 1,
                                          .opcode = IBV_WR_RDMA_WRITE,
                                          .send_flags = IBV_SEND_SIGNALED,
                                          .wr.rdma = {(uintptr_t)target, target_mr->rkey}};
    struct ibv_wc done;
    require(ibv_post_send(qp, &write, &refused) == 0, "post the WRITE");
    while (ibv_poll_cq(cq, 1, &done) == 0)
        continue;
    printf("%s: the target has '%s'\n", ibv_wc_status_str(done.status), target);

    ibv_destroy_qp(qp);
    ibv_dereg_mr(cached);
    ibv_dereg_mr(target_mr);
    ibv_destroy_cq(cq);
    ibv_dealloc_pd(pd);
    ibv_close_device(context);
    ibv_free_device_list(devices);
    return EXIT_SUCCESS;
}
