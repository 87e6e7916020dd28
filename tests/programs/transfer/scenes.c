#include "scenes.h"

#include <sched.h>

enum { REGION_SIZE = 1 << 16, MESSAGE_SIZE = 10000, WINDOW_OFFSET = 4096, REPEATS = 20 };

/* A connected RC QP and a zeroed region on each side. */
struct stage {
    struct ibv_pd *pd;
    int peer;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct remote_region remote;
};

static struct ibv_send_wr request_at(struct stage *stage, enum ibv_wr_opcode opcode, struct ibv_sge *sge, size_t offset)
{
    return make_request(opcode, opcode, sge, stage->remote.address + offset, stage->remote.rkey);
}

static struct ibv_wc perform(struct stage *stage, struct ibv_send_wr request, enum ibv_wc_status status)
{
    CHECK_OK(post_request(stage->qp, request));
    return EXPECT_COMPLETION(stage->cq, request.wr_id, status);
}

static uint64_t atomic(struct stage *stage, enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
    struct ibv_sge result = region_sge(stage->mr, 0, 8);
    struct ibv_send_wr request = request_at(stage, opcode, &result, 8);
    request.wr.atomic.compare_add = compare_add;
    request.wr.atomic.swap = swap;
    enum ibv_wc_opcode expected = opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD;
    CHECK_EQUAL(perform(stage, request, IBV_WC_SUCCESS).opcode, expected);
    return *(uint64_t *)stage->mr->addr;
}

static const uint64_t asymmetric = 0x0102030405060708;

static void atomics_requester(struct stage *stage)
{
    for (uint64_t i = 0; i < REPEATS; i++) {
        CHECK_EQUAL(atomic(stage, IBV_WR_ATOMIC_CMP_AND_SWP, i, asymmetric), i);
        CHECK_EQUAL(atomic(stage, IBV_WR_ATOMIC_CMP_AND_SWP, i, 0), asymmetric);
        CHECK_EQUAL(atomic(stage, IBV_WR_ATOMIC_FETCH_AND_ADD, i + 1 - asymmetric, 0), asymmetric);
    }
    peer_barrier(stage->peer);
}

static void atomics_responder(struct stage *stage)
{
    peer_barrier(stage->peer);
    CHECK(!memcmp(stage->mr->addr, (uint64_t[]){0, REPEATS, 0}, 3 * sizeof(uint64_t)));
}

/* A fenced SEND must carry what the READ before it fetched. */
static void fence_requester(struct stage *stage)
{
    struct ibv_sge sge = region_sge(stage->mr, 0, MESSAGE_SIZE);
    struct ibv_send_wr read = request_at(stage, IBV_WR_RDMA_READ, &sge, 0),
                       send = request_at(stage, IBV_WR_SEND, &sge, 0);
    send.send_flags |= IBV_SEND_FENCE;
    read.next = &send;
    for (int i = 0; i < REPEATS; i++) {
        peer_barrier(stage->peer);
        perform(stage, read, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(stage->cq, send.wr_id, IBV_WC_SUCCESS);
    }
}

static void fence_responder(struct stage *stage)
{
    for (int i = 0; i < REPEATS; i++) {
        pattern_fill(stage->mr->addr, MESSAGE_SIZE, i);
        CHECK_OK(post_receive(stage->qp, i, region_sge(stage->mr, MESSAGE_SIZE, MESSAGE_SIZE)));
        peer_barrier(stage->peer);
        EXPECT_COMPLETION(stage->cq, i, IBV_WC_SUCCESS);
        CHECK_PATTERN(region_at(stage->mr, MESSAGE_SIZE), MESSAGE_SIZE, i);
    }
}

/* The responder makes no verbs call, and watches a WRITE's last byte. */
static void last_byte_requester(struct stage *stage)
{
    struct ibv_sge sge = region_sge(stage->mr, 0, MESSAGE_SIZE + 1);
    for (int i = 1; i <= REPEATS; i++) {
        pattern_fill(stage->mr->addr, MESSAGE_SIZE, i);
        *region_at(stage->mr, MESSAGE_SIZE) = i;
        perform(stage, request_at(stage, IBV_WR_RDMA_WRITE, &sge, 0), IBV_WC_SUCCESS);
        peer_barrier(stage->peer);
    }
}

static void last_byte_responder(struct stage *stage)
{
    for (int i = 1; i <= REPEATS; i++) {
        double deadline = now() + TIMEOUT_SECONDS;
        for (; __atomic_load_n(region_at(stage->mr, MESSAGE_SIZE), __ATOMIC_ACQUIRE) != i; sched_yield())
            CHECK(now() < deadline);
        CHECK_PATTERN(stage->mr->addr, MESSAGE_SIZE, i);
        peer_barrier(stage->peer);
    }
}

/* The receive is posted only after the sender has been refused for a while. */
static void rnr_requester(struct stage *stage)
{
    struct ibv_sge sge = region_sge(stage->mr, 0, MESSAGE_SIZE);
    enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM};
    for (unsigned i = 0; i < LENGTH_OF(opcodes); i++) {
        pattern_fill(stage->mr->addr, MESSAGE_SIZE, i);
        CHECK_OK(post_request(stage->qp, request_at(stage, opcodes[i], &sge, 0)));
        CHECK(stays_empty(stage->cq, 0.05));
        peer_barrier(stage->peer);
        EXPECT_COMPLETION(stage->cq, opcodes[i], IBV_WC_SUCCESS);
        peer_barrier(stage->peer);
    }
}

static void rnr_responder(struct stage *stage)
{
    for (unsigned i = 0; i < 2; i++) {
        peer_barrier(stage->peer);
        CHECK_OK(post_receive(stage->qp, i, region_sge(stage->mr, 0, MESSAGE_SIZE)));
        CHECK_EQUAL(EXPECT_COMPLETION(stage->cq, i, IBV_WC_SUCCESS).byte_len, MESSAGE_SIZE);
        CHECK_PATTERN(stage->mr->addr, MESSAGE_SIZE, i);
        peer_barrier(stage->peer);
    }
}

static void write_pattern(struct stage *stage, size_t offset, uint64_t seed, enum ibv_wc_status status)
{
    struct ibv_sge sge = region_sge(stage->mr, 0, MESSAGE_SIZE);
    pattern_fill(stage->mr->addr, MESSAGE_SIZE, seed);
    perform(stage, request_at(stage, IBV_WR_RDMA_WRITE, &sge, offset), status);
}

static void access_error_requester(struct stage *stage)
{
    write_pattern(stage, REGION_SIZE - MESSAGE_SIZE + 1, 1, IBV_WC_REM_ACCESS_ERR);
    write_pattern(stage, 0, 1, IBV_WC_WR_FLUSH_ERR);
    peer_barrier(stage->peer);
}

static void access_error_responder(struct stage *stage)
{
    peer_barrier(stage->peer);
    CHECK(all_bytes_are(stage->mr->addr, REGION_SIZE, 0));
}

/* Binds a window over part of the region, and tells the requester. */
static struct ibv_mw *offer_window(struct stage *stage, enum ibv_mw_type type)
{
    struct ibv_mw *window = MUST(ibv_alloc_mw(stage->pd, type));
    struct ibv_mw_bind_info range = {stage->mr, (uintptr_t)stage->mr->addr + WINDOW_OFFSET, MESSAGE_SIZE,
                                     REMOTE_ACCESS};
    CHECK_OK(window_bind(stage->qp, window, range));
    CHECK_EQUAL(EXPECT_COMPLETION(stage->cq, 0, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
    peer_send(stage->peer, &(struct remote_region){range.addr, window->rkey}, sizeof(struct remote_region));
    return window;
}

static void use_window(struct stage *stage)
{
    struct ibv_sge sge = region_sge(stage->mr, MESSAGE_SIZE, MESSAGE_SIZE);
    peer_receive(stage->peer, &stage->remote, sizeof stage->remote);
    write_pattern(stage, 0, 1, IBV_WC_SUCCESS);
    perform(stage, request_at(stage, IBV_WR_RDMA_READ, &sge, 0), IBV_WC_SUCCESS);
    CHECK_PATTERN(region_at(stage->mr, MESSAGE_SIZE), MESSAGE_SIZE, 1);
}

static void window_requester(struct stage *stage)
{
    use_window(stage);
    peer_barrier(stage->peer);
}

static void window_responder(struct stage *stage)
{
    struct ibv_mw *window = offer_window(stage, IBV_MW_TYPE_1);
    peer_barrier(stage->peer);
    CHECK_PATTERN(region_at(stage->mr, WINDOW_OFFSET), MESSAGE_SIZE, 1);
    CHECK_OK(ibv_dealloc_mw(window));
}

static void invalidate_requester(struct stage *stage)
{
    struct ibv_sge sge = region_sge(stage->mr, 0, MESSAGE_SIZE);
    struct ibv_send_wr send = request_at(stage, IBV_WR_SEND_WITH_INV, &sge, 0);
    use_window(stage);
    send.invalidate_rkey = stage->remote.rkey;
    perform(stage, send, IBV_WC_SUCCESS);
    peer_barrier(stage->peer);
    write_pattern(stage, 0, 2, IBV_WC_REM_ACCESS_ERR);
    peer_barrier(stage->peer);
}

static void invalidate_responder(struct stage *stage)
{
    CHECK_OK(post_receive(stage->qp, 1, region_sge(stage->mr, REGION_SIZE / 2, MESSAGE_SIZE)));
    struct ibv_mw *window = offer_window(stage, IBV_MW_TYPE_2);
    struct ibv_wc completion = EXPECT_COMPLETION(stage->cq, 1, IBV_WC_SUCCESS);
    /* rxe reports the key without IBV_WC_WITH_INV, so the conformance program checks that flag. */
    CHECK_EQUAL(completion.invalidated_rkey, window->rkey);
    CHECK_PATTERN(region_at(stage->mr, REGION_SIZE / 2), MESSAGE_SIZE, 1);
    peer_barrier(stage->peer);
    peer_barrier(stage->peer);
    CHECK_PATTERN(region_at(stage->mr, WINDOW_OFFSET), MESSAGE_SIZE, 1);
    CHECK_OK(ibv_dealloc_mw(window));
}

static void atomic_write_requester(struct stage *stage)
{
    struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(stage->qp));
    pattern_fill(stage->mr->addr, 8 * REPEATS, 1);
    for (int i = 0; i < REPEATS; i++) {
        ibv_wr_start(qp);
        qp->wr_id = i;
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_atomic_write(qp, stage->remote.rkey, stage->remote.address + 8 * i, region_at(stage->mr, 8 * i));
        CHECK_OK(ibv_wr_complete(qp));
        CHECK_EQUAL(EXPECT_COMPLETION(stage->cq, i, IBV_WC_SUCCESS).opcode, IBV_WC_ATOMIC_WRITE);
    }
    peer_barrier(stage->peer);
}

static void atomic_write_responder(struct stage *stage)
{
    peer_barrier(stage->peer);
    CHECK_PATTERN(stage->mr->addr, 8 * REPEATS, 1);
}

const struct scene scenes[] = {
    {"atomics", atomics_requester, atomics_responder, 0},
    {"fence", fence_requester, fence_responder, 0},
    {"last-byte", last_byte_requester, last_byte_responder, 0},
    {"rnr", rnr_requester, rnr_responder, 0},
    {"access-error", access_error_requester, access_error_responder, 0},
    {"window", window_requester, window_responder, 0},
    {"invalidate", invalidate_requester, invalidate_responder, 0},
    {"atomic-write", atomic_write_requester, atomic_write_responder, IBV_QP_EX_WITH_ATOMIC_WRITE},
    {0},
};

static void play(struct session *session, const struct scene *scene, void (*part)(struct stage *stage))
{
    struct stage stage = {.pd = session->adapter.pd, .peer = session->peer};
    stage.cq = MUST(ibv_create_cq(stage.pd->context, 16, NULL, NULL, 0));
    stage.qp = scene->builder_operations ? builder_qp_new(stage.pd, stage.cq, 8, scene->builder_operations)
                                         : qp_new(stage.pd, IBV_QPT_RC, stage.cq, 8);
    stage.mr = region_new(stage.pd, REGION_SIZE, FULL_ACCESS | IBV_ACCESS_MW_BIND);
    peer_connect(stage.peer, &session->adapter, stage.qp);
    stage.remote = peer_share(stage.peer, stage.mr);
    part(&stage);
    peer_barrier(stage.peer);
    CHECK_OK(ibv_destroy_qp(stage.qp));
    CHECK_OK(ibv_destroy_cq(stage.cq));
    region_free(stage.mr);
}

void scene_run(struct session *session, const struct scene *scene)
{
    play(session, scene, session->is_server ? scene->responder : scene->requester);
    play(session, scene, session->is_server ? scene->requester : scene->responder);
}
