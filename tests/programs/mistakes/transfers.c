/* Mistakes between two processes. Each function runs in both. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mistakes.h"

static void post(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge sge)
{
    CHECK_OK(post_request(end->qp, make_request(opcode, WR_ID, &sge, end->remote.address, end->remote.rkey)));
}

/* The requester posts one request, which must end with `status`. */
static void attempt(struct end *end, enum ibv_wr_opcode opcode, size_t length, enum ibv_wc_status status)
{
    if (end->is_target)
        return;
    post(end, opcode, region_sge(end->mr, 0, length));
    EXPECT_COMPLETION(end->cq, WR_ID, status);
}

static void connect_and_attempt(struct end *end, enum ibv_wr_opcode opcode, size_t length, enum ibv_wc_status status)
{
    end_connect(end);
    attempt(end, opcode, length, status);
}

static void prepare_receive(struct end *end, size_t length)
{
    qp_raise(end->qp, end->attributes, IBV_QPS_INIT);
    if (end->is_target)
        CHECK_OK(post_receive(end->qp, 3, region_sge(end->mr, 0, length)));
}

static void write_past_end(struct end *end)
{
    end->remote.address += BUFFER_SIZE - 48;
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_REM_ACCESS_ERR);
}

static void offset_as_address(struct end *end)
{
    end->remote.address = 128;
    connect_and_attempt(end, IBV_WR_RDMA_READ, 64, IBV_WC_REM_ACCESS_ERR);
}

static void deregistered_key(struct end *end)
{
    if (end->is_target) {
        region_free(end->mr);
        end->mr = NULL;
    }
    connect_and_attempt(end, IBV_WR_RDMA_READ, 64, IBV_WC_REM_ACCESS_ERR);
}

static void lkey_as_rkey(struct end *end)
{
    end->remote.rkey = end->mr->lkey;
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_REM_ACCESS_ERR);
}

static void swapped_rkey(struct end *end)
{
    end->remote.rkey = __builtin_bswap32((uint32_t)end->remote.rkey);
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_REM_ACCESS_ERR);
}

static void rkey_as_lkey(struct end *end)
{
    end_connect(end);
    if (end->is_target)
        return;
    post(end, IBV_WR_RDMA_WRITE, (struct ibv_sge){(uintptr_t)end->mr->addr, 64, (uint32_t)end->remote.rkey});
    EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_LOC_PROT_ERR);
}

static void unregistered_buffer(struct end *end)
{
    char buffer[64] = "";

    end_connect(end);
    if (end->is_target)
        return;
    post(end, IBV_WR_RDMA_WRITE, (struct ibv_sge){(uintptr_t)buffer, sizeof buffer, end->mr->lkey});
    EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_LOC_PROT_ERR);
}

static void write_to_region(struct end *end, struct ibv_pd *pd, unsigned access)
{
    struct ibv_mr *mr = region_new(pd, BUFFER_SIZE, access);
    end->remote = peer_share(end->peer, mr);
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_REM_ACCESS_ERR);
    peer_barrier(end->peer);
    region_free(mr);
}

static void region_rights(struct end *end)
{
    write_to_region(end, end->adapter.pd, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
}

static void other_domain(struct end *end)
{
    struct ibv_pd *pd = MUST(ibv_alloc_pd(end->adapter.context));
    write_to_region(end, pd, FULL_ACCESS);
    CHECK_OK(ibv_dealloc_pd(pd));
}

static void qp_rights(struct end *end)
{
    end->attributes.qp_access_flags = 0;
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_REM_INV_REQ_ERR);
}

static void unmapped_target(struct end *end)
{
    if (end->is_target)
        CHECK_OK(mprotect(end->mr->addr, BUFFER_SIZE, PROT_NONE));
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_REM_ACCESS_ERR);
}

static void no_read_resources(struct end *end)
{
    end->attributes.max_dest_rd_atomic = 0;
    connect_and_attempt(end, IBV_WR_RDMA_READ, 64, IBV_WC_REM_INV_REQ_ERR);
}

static void misaligned_atomic(struct end *end)
{
    end->remote.address += 4;
    connect_and_attempt(end, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, IBV_WC_REM_INV_REQ_ERR);
}

static void no_receive(struct end *end)
{
    end->attributes.rnr_retry = 6;
    connect_and_attempt(end, IBV_WR_SEND, 64, IBV_WC_RNR_RETRY_EXC_ERR);
}

static void no_receive_for_ever(struct end *end)
{
    end_connect(end);
    if (!end->is_target)
        post(end, IBV_WR_SEND, region_sge(end->mr, 0, 64));
    pause();
}

static void small_receive(struct end *end)
{
    prepare_receive(end, 32);
    connect_and_attempt(end, IBV_WR_SEND, 64, IBV_WC_REM_INV_REQ_ERR);
}

static void peer_in_init(struct end *end)
{
    qp_raise(end->qp, end->attributes, end->is_target ? IBV_QPS_INIT : IBV_QPS_RTS);
    peer_barrier(end->peer);
    attempt(end, IBV_WR_SEND, 64, IBV_WC_RETRY_EXC_ERR);
}

static void no_such_qp(struct end *end)
{
    end->attributes.dest_qp_num ^= 1;
    connect_and_attempt(end, IBV_WR_SEND, 64, IBV_WC_RETRY_EXC_ERR);
}

/* The target's QP answers, but to a QP that does not exist. */
static void crossed_qps(struct end *end)
{
    end->attributes.dest_qp_num ^= end->is_target;
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_RETRY_EXC_ERR);
}

static void wrong_address(struct end *end)
{
    end->attributes.ah_attr.grh.dgid.raw[15] += end->is_target;
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_RETRY_EXC_ERR);
}

/* Both give up at the same moment. */
static void both_misconnected(struct end *end)
{
    end->attributes.dest_qp_num ^= 1;
    end_connect(end);
    post(end, IBV_WR_SEND, region_sge(end->mr, 0, 64));
    EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_RETRY_EXC_ERR);
}

static void wrong_psn(struct end *end)
{
    end->attributes.sq_psn = 2000;
    end->attributes.rq_psn = 1000;
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_RETRY_EXC_ERR);
}

static void wrong_mtu(struct end *end)
{
    end->attributes.path_mtu = end->is_target ? IBV_MTU_512 : IBV_MTU_1024;
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, BUFFER_SIZE, IBV_WC_REM_INV_REQ_ERR);
}

/* One WRITE succeeds, and then the target exits. */
static void end_target(struct end *end)
{
    if (end->is_target) {
        end_close(end);
        exit(0);
    }
    CHECK(wait(NULL) > 0);
    end->peer = -1;
}

static void outlive_target(struct end *end)
{
    connect_and_attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_SUCCESS);
    peer_barrier(end->peer);
    end_target(end);
}

/* The SEND is found to be stuck after 2 s, the target exits after 3 s, and the retries last for 4.3 s. */
static void peer_exits_in_init(struct end *end)
{
    end->attributes.timeout = 17;
    qp_raise(end->qp, end->attributes, end->is_target ? IBV_QPS_INIT : IBV_QPS_RTS);
    peer_barrier(end->peer);
    if (end->is_target)
        sleep(3);
    else
        post(end, IBV_WR_SEND, region_sge(end->mr, 0, 64));
    end_target(end);
    EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_RETRY_EXC_ERR);
}

static void peer_exited(struct end *end)
{
    outlive_target(end);
    attempt(end, IBV_WR_RDMA_WRITE, 64, IBV_WC_RETRY_EXC_ERR);
}

static void send_datagram(struct end *end, size_t length, uint32_t qkey, enum ibv_wc_status status)
{
    end_connect(end);
    if (end->is_target)
        return;
    struct ibv_sge sge = region_sge(end->mr, 0, length);
    struct ibv_send_wr request = make_request(IBV_WR_SEND, WR_ID, &sge, 0, 0);
    request.wr.ud.ah = MUST(ibv_create_ah(end->adapter.pd, &end->attributes.ah_attr));
    request.wr.ud.remote_qpn = end->attributes.dest_qp_num;
    request.wr.ud.remote_qkey = qkey;
    CHECK_OK(post_request(end->qp, request));
    EXPECT_COMPLETION(end->cq, WR_ID, status);
    CHECK_OK(ibv_destroy_ah(request.wr.ud.ah));
}

static void wrong_qkey(struct end *end)
{
    prepare_receive(end, BUFFER_SIZE);
    send_datagram(end, 64, 0x1234, IBV_WC_SUCCESS);
    pause();
}

static void no_room_for_grh(struct end *end)
{
    prepare_receive(end, 64);
    send_datagram(end, 64, TEST_QKEY, IBV_WC_SUCCESS);
    pause();
}

static void large_datagram(struct end *end)
{
    region_free(end->mr);
    end->mr = region_new(end->adapter.pd, 2UL * BUFFER_SIZE, FULL_ACCESS);
    send_datagram(end, 5000, TEST_QKEY, IBV_WC_LOC_LEN_ERR);
}

static void cq_overrun(struct end *end)
{
    struct ibv_cq *cq = MUST(ibv_create_cq(end->adapter.context, 1, NULL, NULL, 0));
    struct ibv_qp *qp = qp_new(end->adapter.pd, IBV_QPT_RC, cq, DEPTH);
    struct ibv_sge sge = region_sge(end->mr, 0, 64);

    peer_connect(end->peer, &end->adapter, qp);
    for (int i = 0; i <= cq->cqe && !end->is_target; i++)
        CHECK_OK(post_request(qp, make_request(IBV_WR_RDMA_WRITE, WR_ID, &sge, end->remote.address, end->remote.rkey)));
    if (!end->is_target)
        CHECK_EQUAL(next_event(end->adapter.context).event_type, IBV_EVENT_CQ_ERR);
    peer_barrier(end->peer);
    CHECK_OK(ibv_destroy_qp(qp));
    CHECK_OK(ibv_destroy_cq(cq));
}

/* The rest are correct. */

static void keep_alive(struct end *end)
{
    outlive_target(end);
    attempt(end, IBV_WR_RDMA_WRITE, 0, IBV_WC_RETRY_EXC_ERR);
}

/* The SEND arrives before RTR, and then before the receive. */
static void late_target(struct end *end)
{
    if (!end->is_target) {
        qp_raise(end->qp, end->attributes, IBV_QPS_RTS);
        post(end, IBV_WR_SEND, region_sge(end->mr, 0, 64));
    }
    peer_barrier(end->peer);
    if (end->is_target) {
        CHECK(stays_empty(end->cq, 0.01));
        qp_raise(end->qp, end->attributes, IBV_QPS_RTS);
        CHECK(stays_empty(end->cq, 0.05));
        CHECK_OK(post_receive(end->qp, WR_ID, region_sge(end->mr, 0, 64)));
    }
    EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_SUCCESS);
}

static void flushed(struct end *end)
{
    prepare_receive(end, 64);
    end_connect(end);
    qp_move(end->qp, IBV_QPS_ERR);
    attempt(end, IBV_WR_SEND, 64, IBV_WC_WR_FLUSH_ERR);
}

/* The reply shows that the request has arrived, so its buffer is free although its completion has not been polled. */
static void reuse_after_reply(struct end *end)
{
    end_connect(end);
    CHECK_OK(post_receive(end->qp, 3, region_sge(end->mr, 64, 64)));
    if (end->is_target)
        EXPECT_COMPLETION(end->cq, 3, IBV_WC_SUCCESS);
    post(end, IBV_WR_SEND, region_sge(end->mr, 0, 64));
    if (end->is_target)
        EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_SUCCESS);
    peer_barrier(end->peer);
    if (end->is_target)
        return;
    memset(end->mr->addr, 1, 64);
    next_completion(end->cq);
    next_completion(end->cq);
}

const struct mistake transfer_mistakes[] = {
    {"write-past-end", write_past_end, IBV_QPT_RC, false},
    {"offset-as-address", offset_as_address, IBV_QPT_RC, false},
    {"deregistered-key", deregistered_key, IBV_QPT_RC, false},
    {"lkey-as-rkey", lkey_as_rkey, IBV_QPT_RC, false},
    {"rkey-as-lkey", rkey_as_lkey, IBV_QPT_RC, false},
    {"swapped-rkey", swapped_rkey, IBV_QPT_RC, false},
    {"unregistered-buffer", unregistered_buffer, IBV_QPT_RC, false},
    {"region-rights", region_rights, IBV_QPT_RC, false},
    {"qp-rights", qp_rights, IBV_QPT_RC, false},
    {"other-domain", other_domain, IBV_QPT_RC, false},
    {"unmapped-target", unmapped_target, IBV_QPT_RC, false},
    {"no-read-resources", no_read_resources, IBV_QPT_RC, false},
    {"misaligned-atomic", misaligned_atomic, IBV_QPT_RC, false},
    {"no-receive", no_receive, IBV_QPT_RC, false},
    {"no-receive-for-ever", no_receive_for_ever, IBV_QPT_RC, false},
    {"small-receive", small_receive, IBV_QPT_RC, false},
    {"peer-in-init", peer_in_init, IBV_QPT_RC, false},
    {"no-such-qp", no_such_qp, IBV_QPT_RC, false},
    {"crossed-qps", crossed_qps, IBV_QPT_RC, false},
    {"both-misconnected", both_misconnected, IBV_QPT_RC, false},
    {"wrong-address", wrong_address, IBV_QPT_RC, false},
    {"wrong-psn", wrong_psn, IBV_QPT_RC, false},
    {"wrong-mtu", wrong_mtu, IBV_QPT_RC, false},
    {"peer-exited", peer_exited, IBV_QPT_RC, false},
    {"peer-exits-in-init", peer_exits_in_init, IBV_QPT_RC, false},
    {"wrong-qkey", wrong_qkey, IBV_QPT_UD, false},
    {"no-room-for-grh", no_room_for_grh, IBV_QPT_UD, false},
    {"large-datagram", large_datagram, IBV_QPT_UD, false},
    {"cq-overrun", cq_overrun, IBV_QPT_RC, false},
    {"keep-alive", keep_alive, IBV_QPT_RC, false},
    {"late-target", late_target, IBV_QPT_RC, false},
    {"flushed", flushed, IBV_QPT_RC, false},
    {"reuse-after-reply", reuse_after_reply, IBV_QPT_RC, false},
    {0},
};
