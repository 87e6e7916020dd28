/* The target of an RDMA WRITE hands out a key that its memory window does not have at that time. */
#include "mistakes.h"

static struct ibv_mw *window;

static void allocate(struct end *end, enum ibv_mw_type type)
{
    window = MUST(ibv_alloc_mw(end->adapter.pd, type));
}

static uint32_t bind_window(struct end *end)
{
    struct ibv_mw_bind_info range = {end->mr, (uintptr_t)end->mr->addr, BUFFER_SIZE, IBV_ACCESS_REMOTE_WRITE};

    CHECK_OK(window_bind(end->qp, window, range));
    EXPECT_COMPLETION(end->cq, 0, IBV_WC_SUCCESS);
    return window->rkey;
}

/* `choose_key` runs at the target. */
static void write_through_window(struct end *end, uint32_t (*choose_key)(struct end *end))
{
    region_free(end->mr);
    end->mr = region_new(end->adapter.pd, BUFFER_SIZE, FULL_ACCESS | IBV_ACCESS_MW_BIND);
    end_connect(end);

    struct remote_region ours = {(uintptr_t)end->mr->addr, end->is_target ? choose_key(end) : 0}, theirs;
    peer_exchange(end->peer, &ours, &theirs, sizeof ours);
    if (!end->is_target) {
        struct ibv_sge sge = region_sge(end->mr, 0, 64);
        CHECK_OK(post_request(end->qp, make_request(IBV_WR_RDMA_WRITE, WR_ID, &sge, theirs.address, theirs.rkey)));
        EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_REM_ACCESS_ERR);
    }
    peer_barrier(end->peer);
    if (window)
        CHECK_OK(ibv_dealloc_mw(window));
}

static uint32_t key_before_rebind(struct end *end)
{
    allocate(end, IBV_MW_TYPE_1);
    uint32_t key = bind_window(end);
    bind_window(end);
    return key;
}

static uint32_t key_before_bind(struct end *end)
{
    allocate(end, IBV_MW_TYPE_2);
    uint32_t key = window->rkey;
    bind_window(end);
    return key;
}

static uint32_t key_of_next_bind(struct end *end)
{
    allocate(end, IBV_MW_TYPE_1);
    return ibv_inc_rkey(bind_window(end));
}

static uint32_t key_without_bind(struct end *end)
{
    allocate(end, IBV_MW_TYPE_2);
    return window->rkey;
}

static uint32_t key_before_invalidation(struct end *end)
{
    allocate(end, IBV_MW_TYPE_2);
    uint32_t key = bind_window(end);
    struct ibv_send_wr request = {.opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED, .invalidate_rkey = key};
    CHECK_OK(post_request(end->qp, request));
    EXPECT_COMPLETION(end->cq, 0, IBV_WC_SUCCESS);
    return key;
}

static uint32_t key_before_deallocation(struct end *end)
{
    allocate(end, IBV_MW_TYPE_1);
    uint32_t key = bind_window(end);
    CHECK_OK(ibv_dealloc_mw(window));
    window = NULL;
    return key;
}

static void rebound_window(struct end *end)
{
    write_through_window(end, key_before_rebind);
}

static void key_not_incremented(struct end *end)
{
    write_through_window(end, key_before_bind);
}

static void key_incremented_twice(struct end *end)
{
    write_through_window(end, key_of_next_bind);
}

static void unbound_window(struct end *end)
{
    write_through_window(end, key_without_bind);
}

static void invalidated_window(struct end *end)
{
    write_through_window(end, key_before_invalidation);
}

static void deallocated_window(struct end *end)
{
    write_through_window(end, key_before_deallocation);
}

const struct mistake window_mistakes[] = {
    {"rebound-window", rebound_window, IBV_QPT_RC, false},
    {"key-not-incremented", key_not_incremented, IBV_QPT_RC, false},
    {"key-incremented-twice", key_incremented_twice, IBV_QPT_RC, false},
    {"unbound-window", unbound_window, IBV_QPT_RC, false},
    {"invalidated-window", invalidated_window, IBV_QPT_RC, false},
    {"deallocated-window", deallocated_window, IBV_QPT_RC, false},
    {0},
};
