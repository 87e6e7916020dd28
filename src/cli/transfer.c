/*
 * What `uroce demo` and `uroce doctor` run under the preload: a plain verbs program in two processes. They keep in
 * step over a socket pair, and whichever receives the data compares every byte.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"
#include "cli/command.h"
#include "os/clock.h"
#include "os/log.h"

enum { MESSAGE_SIZE = 1 << 20, MESSAGES = 8, BUFFER_SIZE = MESSAGES * MESSAGE_SIZE, ROUNDS = 8 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };
#define PATIENCE MILLISECONDS(30000)

struct address {
    union ibv_gid gid;
    uint64_t buffer;
    uint32_t qp_number, rkey, lid, pid;
};

struct side {
    int socket;
    struct ibv_context *context;
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct address own, peer;
};

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
} operations[] = {{"SEND", IBV_WR_SEND}, {"RDMA WRITE", IBV_WR_RDMA_WRITE}, {"RDMA READ", IBV_WR_RDMA_READ}};

static uint64_t buffer[BUFFER_SIZE / sizeof(uint64_t)];

static void require_zero(int error, const char *action)
{
    errno = error;
    require(!error, action);
}

static void exchange(const struct side *side, const void *out, void *in, size_t size)
{
    if (send(side->socket, out, size, MSG_NOSIGNAL) == (ssize_t)size &&
        recv(side->socket, in, size, 0) == (ssize_t)size)
        return;
    complain("the other process gave up");
    exit(EXIT_FAILURE);
}

static void keep_in_step(const struct side *side)
{
    exchange(side, "", &(char){0}, 1);
}

static void create_objects(struct side *side)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    require_zero(devices && *devices ? 0 : ENODEV, "find a device");
    require((side->context = ibv_open_device(*devices)), "open the device");
    ibv_free_device_list(devices);
    require_zero(ibv_query_port(side->context, 1, &side->port), "query the port");
    require(ibv_query_gid(side->context, 1, 0, &side->own.gid) == 0, "query GID 0");
    require((side->pd = ibv_alloc_pd(side->context)), "allocate a PD");
    require((side->mr = ibv_reg_mr(side->pd, buffer, sizeof buffer, ACCESS)), "register memory");
    require((side->cq = ibv_create_cq(side->context, MESSAGES, NULL, NULL, 0)), "create a CQ");
    struct ibv_qp_init_attr init = {
        .send_cq = side->cq, .recv_cq = side->cq, .cap = {MESSAGES, MESSAGES, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    require((side->qp = ibv_create_qp(side->pd, &init)), "create a QP");
    side->own = (struct address){side->own.gid,  (uintptr_t)buffer, side->qp->qp_num,
                                 side->mr->rkey, side->port.lid,    (uint32_t)getpid()};
}

static void destroy_objects(struct side *side)
{
    require_zero(ibv_destroy_qp(side->qp) ?: ibv_destroy_cq(side->cq) ?: ibv_dereg_mr(side->mr) ?: ibv_dealloc_pd(side->pd),
                 "destroy the verbs objects");
    require(ibv_close_device(side->context) == 0, "close the device");
}

static void move_qp(struct side *side, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask)
{
    attr->qp_state = state;
    require_zero(ibv_modify_qp(side->qp, attr, IBV_QP_STATE | mask), "connect the QP");
}

static void connect_qp(struct side *side)
{
    exchange(side, &side->own, &side->peer, sizeof side->own);
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .qp_access_flags = ACCESS,
        .path_mtu = side->port.active_mtu,
        .dest_qp_num = side->peer.qp_number,
        .ah_attr = {.grh = {.dgid = side->peer.gid, .hop_limit = 64},
                    .dlid = (uint16_t)side->peer.lid,
                    .is_global = side->port.link_layer == IBV_LINK_LAYER_ETHERNET,
                    .port_num = 1},
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 12,
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    move_qp(side, &attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move_qp(side, &attr, IBV_QPS_RTR,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                IBV_QP_MIN_RNR_TIMER);
    move_qp(side, &attr, IBV_QPS_RTS,
            IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

static void fill(uint64_t seed)
{
    for (size_t i = 0; i < ARRAY_SIZE(buffer); i++)
        buffer[i] = random_next(&seed);
}

static void verify(uint64_t seed)
{
    for (size_t i = 0; i < ARRAY_SIZE(buffer); i++)
        if (buffer[i] != random_next(&seed)) {
            complain("the data is wrong at byte %zu", i * sizeof *buffer);
            exit(EXIT_FAILURE);
        }
}

static struct ibv_sge message_at(const struct side *side, uint64_t offset)
{
    return (struct ibv_sge){side->own.buffer + offset, MESSAGE_SIZE, side->mr->lkey};
}

static void post_receives(const struct side *side)
{
    for (uint64_t offset = 0; offset < BUFFER_SIZE; offset += MESSAGE_SIZE) {
        struct ibv_sge sge = message_at(side, offset);
        struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1}, *refused;
        require_zero(ibv_post_recv(side->qp, &request, &refused), "post a receive");
    }
}

static void post_sends(const struct side *side, enum ibv_wr_opcode opcode)
{
    for (uint64_t offset = 0; offset < BUFFER_SIZE; offset += MESSAGE_SIZE) {
        struct ibv_sge sge = message_at(side, offset);
        struct ibv_send_wr *refused, request = {.sg_list = &sge,
                                                .num_sge = 1,
                                                .opcode = opcode,
                                                .send_flags = IBV_SEND_SIGNALED,
                                                .wr.rdma = {side->peer.buffer + offset, side->peer.rkey}};
        require_zero(ibv_post_send(side->qp, &request, &refused), "post a send");
    }
}

static void await_completions(const struct side *side)
{
    uint64_t deadline = clock_now() + PATIENCE;
    for (int done = 0; done < MESSAGES;) {
        struct ibv_wc completion;
        int count = ibv_poll_cq(side->cq, 1, &completion);
        require_zero(count < 0 ? EIO : clock_now() > deadline ? ETIMEDOUT : 0, "get a completion");
        if (count && completion.status != IBV_WC_SUCCESS) {
            complain("a work request failed: %s", ibv_wc_status_str(completion.status));
            exit(EXIT_FAILURE);
        }
        done += count;
    }
}

/* Moves the whole buffer once, and returns how long that took. */
static uint64_t run_round(const struct side *side, bool requester, enum ibv_wr_opcode opcode, uint64_t seed)
{
    bool source = requester != (opcode == IBV_WR_RDMA_READ), receives = !requester && opcode == IBV_WR_SEND;
    if (source)
        fill(seed);
    if (receives)
        post_receives(side);
    keep_in_step(side);

    uint64_t start = clock_now();
    if (requester)
        post_sends(side, opcode);
    if (requester || receives)
        await_completions(side);
    uint64_t elapsed = clock_now() - start;

    keep_in_step(side);
    if (!source)
        verify(seed);
    keep_in_step(side);
    return elapsed;
}

static void run_side(int socket, bool requester)
{
    struct side side = {.socket = socket};
    create_objects(&side);
    connect_qp(&side);
    if (requester)
        printf("Processes %u and %u are connected through %s, at %s.\n", side.own.pid, side.peer.pid,
               ibv_get_device_name(side.context->device), gid_text((const struct gid *)side.own.gid.raw).text);

    for (size_t i = 0; i < ARRAY_SIZE(operations); i++) {
        uint64_t elapsed = 0;
        for (unsigned round = 0; round < ROUNDS; round++)
            elapsed += run_round(&side, requester, operations[i].opcode, i * ROUNDS + round);
        if (requester)
            printf("  %-10s  %d MiB verified  %6.2f GB/s\n", operations[i].name, ROUNDS * BUFFER_SIZE >> 20,
                   (double)ROUNDS * BUFFER_SIZE / (double)elapsed);
    }
    destroy_objects(&side);
}

static int transfer(int argc, char **argv)
{
    int sockets[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) == 0, "make a socket pair");
    pid_t child = fork();
    require(child >= 0, "start a second process");
    bool requester = child > 0;
    close(sockets[!requester]);
    run_side(sockets[requester], requester);

    int status = 0;
    if (requester)
        waitpid(child, &status, 0);
    return status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command transfer_command = {.name = "transfer", .arguments = "", .main = transfer};
