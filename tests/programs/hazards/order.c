/* Requests that run ahead of a READ or of the responder's limits, and a path MTU that the port does not have. */
#include "hazards.h"

enum { SIZE = 64 };

static unsigned fence(void)
{
    return faulty ? 0 : IBV_SEND_FENCE;
}

static void start_read(void)
{
    post_between(IBV_WR_RDMA_READ, region_sge(rig.local, 0, SIZE), rig.remote, 0, 0);
}

static struct ibv_sge other_buffer(size_t length)
{
    return region_sge(rig.local, SIZE, length);
}

static void write_overtakes(void)
{
    CONNECT(0);
    start_read();
    post_between(IBV_WR_RDMA_WRITE, other_buffer(SIZE), rig.remote, 0, fence());
    await_success(rig.cq, 2);
}

static void write_overlaps(void)
{
    CONNECT(0);
    start_read();
    post_between(IBV_WR_RDMA_WRITE, other_buffer(SIZE), rig.remote, SIZE - faulty, 0);
    await_success(rig.cq, 2);
}

/* The READ is done here, but the program has not heard so. */
static void write_before_poll(void)
{
    CONNECT(0);
    CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
    start_read();
    CHECK(readable_within(rig.channel->fd, TIMEOUT_SECONDS * 1000));
    await_success(rig.cq, !faulty);
    post_between(IBV_WR_RDMA_WRITE, other_buffer(SIZE), rig.remote, 0, 0);
    await_success(rig.cq, 1 + faulty);
}

/* The twin has had a reply to a message that followed its READ. */
static void write_before_reply(void)
{
    struct ibv_sge sge = region_sge(rig.local, 0, SIZE);
    struct ibv_send_wr read = make_request(IBV_WR_RDMA_READ, 0, &sge, (uintptr_t)rig.remote->addr, rig.remote->rkey);

    CONNECT(0);
    read.send_flags = 0;
    CHECK_OK(post_receive(rig.responder, 0, region_sge(rig.remote, SIZE, SIZE)));
    CHECK_OK(post_receive(rig.requester, 0, region_sge(rig.local, PAGE, SIZE)));
    CHECK_OK(post_request(rig.requester, read));
    if (!faulty) {
        CHECK_OK(post_request(rig.requester, (struct ibv_send_wr){.opcode = IBV_WR_SEND}));
        await_success(rig.responder_cq, 1);
    }
    CHECK_OK(post_request(rig.responder, (struct ibv_send_wr){.opcode = IBV_WR_SEND}));
    await_success(rig.cq, 1);
    post_between(IBV_WR_RDMA_WRITE, other_buffer(SIZE), rig.remote, 0, 0);
    await_success(rig.cq, 1);
}

static void atomic_overtakes(void)
{
    CONNECT(0);
    start_read();
    post_between(IBV_WR_ATOMIC_FETCH_AND_ADD, other_buffer(8), rig.remote, 8, fence());
    await_success(rig.cq, 2);
}

/* The second region has the same memory at another address. */
static void change_through_other_key(enum ibv_wr_opcode opcode, size_t offset, unsigned flags)
{
    CONNECT(0);
    struct ibv_mr *alias = MUST(ibv_reg_mr_iova(rig.adapter.pd, rig.remote->addr, PAGE, 0, FULL_ACCESS));
    start_read();
    post_between(opcode, other_buffer(8), &(struct ibv_mr){.rkey = alias->rkey}, offset, flags);
    await_success(rig.cq, 2);
}

static void write_through_other_key(void)
{
    change_through_other_key(IBV_WR_RDMA_WRITE, SIZE - faulty, 0);
}

static void atomic_through_other_key(void)
{
    change_through_other_key(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, fence());
}

static void send_behind_read(size_t receive_offset, unsigned flags)
{
    CONNECT(0);
    CHECK_OK(post_receive(rig.responder, 0, region_sge(rig.remote, receive_offset, SIZE)));
    start_read();
    post_between(IBV_WR_SEND, other_buffer(SIZE), rig.remote, 0, flags);
    await_success(rig.cq, 2);
}

static void send_overtakes(void)
{
    send_behind_read(0, fence());
}

static void send_overlaps(void)
{
    send_behind_read(SIZE - faulty, 0);
}

static void invalidation_overtakes(void)
{
    CONNECT(0);
    struct ibv_mw *window = MUST(ibv_alloc_mw(rig.adapter.pd, IBV_MW_TYPE_2));
    CHECK_OK(window_bind(rig.responder, window,
                         (struct ibv_mw_bind_info){rig.remote, (uintptr_t)rig.remote->addr, SIZE, REMOTE_ACCESS}));
    await_success(rig.responder_cq, 1);
    CHECK_OK(post_receive(rig.responder, 0, region_sge(rig.remote, SIZE, SIZE)));
    post_between(IBV_WR_RDMA_READ, region_sge(rig.local, 0, SIZE),
                 &(struct ibv_mr){.addr = rig.remote->addr, .rkey = window->rkey}, 0, 0);
    CHECK_OK(post_request(rig.requester, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV,
                                                              .send_flags = IBV_SEND_SIGNALED | fence(),
                                                              .invalidate_rkey = window->rkey}));
    await_success(rig.cq, 2);
}

/* The READ changes the buffer after the twin's fenced WRITE is posted, which is no changed buffer either. */
static void forwarded(void)
{
    CONNECT(0);
    pattern_fill(rig.remote->addr, REGION_SIZE / 2, 1);
    post_between(IBV_WR_RDMA_READ, region_sge(rig.local, 0, REGION_SIZE / 2), rig.remote, 0, 0);
    post_between(IBV_WR_RDMA_WRITE, region_sge(rig.local, 0, REGION_SIZE / 2), rig.remote, REGION_SIZE / 2, fence());
    await_success(rig.cq, 2);
}

static void forwarded_inline(void)
{
    CONNECT(0);
    start_read();
    await_success(rig.cq, !faulty);
    post_between(IBV_WR_RDMA_WRITE, region_sge(rig.local, 0, SIZE), rig.remote, SIZE, IBV_SEND_INLINE | IBV_SEND_FENCE);
    await_success(rig.cq, 1 + faulty);
}

/* Between two processes. The one without a SERVER is the responder, which has room for two. */
static void read_in_batches(uint8_t max_rd_atomic, int batch, size_t size)
{
    int peer = peer_meet(rig.server, PEER_PORT);
    struct ibv_qp *qp = qp_new(rig.adapter.pd, IBV_QPT_RC, rig.cq, DEPTH);
    struct qp_address ours = qp_address(&rig.adapter, qp), theirs;
    struct ibv_sge sge = region_sge(rig.local, 0, size);
    struct ibv_send_wr reads[DEPTH], *refused;

    peer_exchange(peer, &ours, &theirs, sizeof ours);
    struct ibv_qp_attr attributes = qp_attributes(&rig.adapter, qp, &theirs);
    attributes.max_rd_atomic = max_rd_atomic;
    attributes.max_dest_rd_atomic = 2;
    qp_raise(qp, attributes, IBV_QPS_RTS);
    struct remote_region remote = peer_share(peer, rig.remote);
    for (int i = 0; i < batch; i++) {
        reads[i] = make_request(IBV_WR_RDMA_READ, i, &sge, remote.address, remote.rkey);
        reads[i].next = i + 1 < batch ? &reads[i + 1] : NULL;
    }
    for (int round = 0; rig.server && round < 8; round++) {
        CHECK_OK(ibv_post_send(qp, reads, &refused));
        await_success(rig.cq, batch);
    }
    peer_barrier(peer);
}

static void deep_requester(void)
{
    read_in_batches(faulty ? 8 : 2, DEPTH, SIZE);
}

static void deep_batches(void)
{
    read_in_batches(8, faulty ? 8 : 2, SIZE);
}

/* The device cuts these into more requests than the responder has room for. */
static void large_reads(void)
{
    read_in_batches(8, faulty ? 8 : 1, faulty ? SIZE : REGION_SIZE / 4);
}

static void large_mtu(void)
{
    CONNECT(.path_mtu = faulty ? IBV_MTU_4096 : 0);
}

const struct hazard order_hazards[] = {
    HAZARD(write_overtakes),
    HAZARD(write_overlaps),
    HAZARD(write_before_poll),
    HAZARD(write_before_reply),
    HAZARD(atomic_overtakes),
    HAZARD(write_through_other_key),
    HAZARD(atomic_through_other_key),
    HAZARD(send_overtakes),
    HAZARD(send_overlaps),
    HAZARD(invalidation_overtakes),
    HAZARD(forwarded),
    HAZARD(forwarded_inline),
    HAZARD(deep_requester),
    HAZARD(deep_batches),
    HAZARD(large_reads),
    HAZARD(large_mtu),
    {0},
};
