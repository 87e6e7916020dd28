/* Kinds of region, device memory and windows. */
#include <sys/mman.h>

#include "case.h"

enum { WINDOW_OFFSET = 4096, TEST_IOVA = 0x70000000 };

/* WRITEs to the remote region and READs it back; the bytes must be at `memory`, unless that is NULL. */
static void check_round_trip(struct end *a, const void *memory)
{
    static uint64_t seed;
    pattern_fill(a->mr->addr, MESSAGE_SIZE, ++seed);
    PERFORM(a, IBV_WR_RDMA_WRITE, MESSAGE_SIZE, IBV_WC_SUCCESS);
    memset(a->mr->addr, 0, MESSAGE_SIZE);
    PERFORM(a, IBV_WR_RDMA_READ, MESSAGE_SIZE, IBV_WC_SUCCESS);
    CHECK_PATTERN(a->mr->addr, MESSAGE_SIZE, seed);
    if (memory)
        CHECK_PATTERN(memory, MESSAGE_SIZE, seed);
}

static void check_addressed_from(struct ibv_mr *mr, uint64_t base)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    a.remote = (struct remote_region){base + 8, mr->rkey};
    check_round_trip(&a, region_at(mr, 8));

    struct ibv_sge local = {base + 8, MESSAGE_SIZE, mr->lkey};
    CHECK_OK(post_request(b.qp, make_request(IBV_WR_RDMA_WRITE, 1, &local, b.remote.address + 1, b.remote.rkey)));
    EXPECT_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);
    CHECK(!memcmp(region_at(a.mr, 1), region_at(mr, 8), MESSAGE_SIZE));

    a.remote.address = (uintptr_t)mr->addr;
    PERFORM(&a, IBV_WR_RDMA_WRITE, 1, IBV_WC_REM_ACCESS_ERR);
}

CASE(an_iova_region_is_addressed_from_its_iova)
{
    void *memory = map_memory(REGION_SIZE);
    check_addressed_from(MUST(ibv_reg_mr_iova(adapter.pd, memory, REGION_SIZE, TEST_IOVA, FULL_ACCESS)), TEST_IOVA);
}

CASE(a_zero_based_region_is_addressed_from_zero)
{
    check_addressed_from(region_new(adapter.pd, REGION_SIZE, FULL_ACCESS | IBV_ACCESS_ZERO_BASED), 0);
}

CASE(an_on_demand_region_follows_the_mapping)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    struct ibv_mr *mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS | IBV_ACCESS_ON_DEMAND);
    struct ibv_sge range = region_sge(mr, 0, REGION_SIZE), outside = region_sge(mr, 1, REGION_SIZE);
    CHECK_OK(ibv_advise_mr(adapter.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &range, 1));
    CHECK(ibv_advise_mr(adapter.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &outside, 1));
    a.remote = (struct remote_region){range.addr, mr->rkey};
    check_round_trip(&a, mr->addr);
    CHECK(mmap(mr->addr, REGION_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
          mr->addr);
    check_round_trip(&a, mr->addr);
}

CASE(an_on_demand_region_takes_atomic_writes_and_says_so)
{
    enum { ODP_SUPPORT_ATOMIC_WRITE = 1 << 7 };
    struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);
    struct ibv_device_attr_ex device;
    uint64_t value = 0x1122334455667788;

    CHECK_OK(ibv_query_device_ex(adapter.context, NULL, &device));
    CHECK(device.odp_caps.per_transport_caps.rc_odp_caps & ODP_SUPPORT_ATOMIC_WRITE);
    a.qp = builder_qp_new(adapter.pd, a.cq, DEPTH, IBV_QP_EX_WITH_ATOMIC_WRITE);
    b.mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS | IBV_ACCESS_ON_DEMAND);
    ends_connect(&a, &b);

    struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(a.qp));
    ibv_wr_start(qp);
    qp->wr_id = 1;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_atomic_write(qp, a.remote.rkey, a.remote.address, &value);
    CHECK_OK(ibv_wr_complete(qp));
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_SUCCESS);
    CHECK_OK(memcmp(b.mr->addr, &value, sizeof value));
}

CASE(an_implicit_region_covers_the_address_space)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    struct ibv_mr *mr = MUST(ibv_reg_mr(adapter.pd, NULL, SIZE_MAX, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
    void *memory = map_memory(REGION_SIZE);
    a.remote = (struct remote_region){(uintptr_t)memory, mr->rkey};
    check_round_trip(&a, memory);
    a.remote.address = 8;
    PERFORM(&a, IBV_WR_RDMA_READ, 8, IBV_WC_REM_ACCESS_ERR);
}

CASE(reregistering_changes_the_range_the_rights_and_the_pd)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    struct ibv_pd *other = MUST(ibv_alloc_pd(adapter.context));
    struct ibv_mr *mr = region_new(other, SMALL_SIZE, 0);
    void *memory = map_memory(REGION_SIZE);
    int everything = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    CHECK_OK(ibv_rereg_mr(mr, everything, adapter.pd, memory, REGION_SIZE, FULL_ACCESS));
    CHECK(mr->pd == adapter.pd && mr->addr == memory && mr->length == REGION_SIZE);
    CHECK_OK(ibv_dealloc_pd(other));
    a.remote = (struct remote_region){(uintptr_t)memory, mr->rkey};
    check_round_trip(&a, memory);

    CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    a.remote.rkey = mr->rkey;
    PERFORM(&a, IBV_WR_RDMA_WRITE, 1, IBV_WC_REM_ACCESS_ERR);
}

CASE(device_memory_is_reached_by_copies_and_by_rdma)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    struct ibv_dm *dm = MUST(ibv_alloc_dm(adapter.context, &(struct ibv_alloc_dm_attr){.length = REGION_SIZE}));
    unsigned access = FULL_ACCESS | IBV_ACCESS_ZERO_BASED;
    CHECK_REFUSED(ibv_reg_dm_mr(adapter.pd, dm, 0, REGION_SIZE, FULL_ACCESS), EINVAL);
    CHECK_REFUSED(ibv_reg_dm_mr(adapter.pd, dm, 8, REGION_SIZE, access), EINVAL);
    struct ibv_mr *mr = MUST(ibv_reg_dm_mr(adapter.pd, dm, WINDOW_OFFSET, MESSAGE_SIZE, access));
    a.remote = (struct remote_region){0, mr->rkey};
    check_round_trip(&a, NULL);
    CHECK_OK(ibv_memcpy_from_dm(b.mr->addr, dm, WINDOW_OFFSET, MESSAGE_SIZE));
    CHECK(!memcmp(a.mr->addr, b.mr->addr, MESSAGE_SIZE));
    CHECK(ibv_memcpy_to_dm(dm, REGION_SIZE - 4, a.mr->addr, 8));
    CHECK_EQUAL(ibv_free_dm(dm), EBUSY);
    CHECK_OK(ibv_dereg_mr(mr));
    CHECK_OK(ibv_free_dm(dm));
}

static struct ibv_mw_bind_info window_range(const struct end *end, unsigned access)
{
    return (struct ibv_mw_bind_info){end->mr, (uintptr_t)end->mr->addr + WINDOW_OFFSET, MESSAGE_SIZE, access};
}

/* Connects two new ends, binds a window at `b` and aims `a` at it. */
static struct ibv_mw *open_window(struct end *a, struct end *b, enum ibv_mw_type type, unsigned access)
{
    ends_new(IBV_QPT_RC, a, b);
    struct ibv_mw *window = MUST(ibv_alloc_mw(adapter.pd, type));
    CHECK_OK(window_bind(b->qp, window, window_range(b, access)));
    EXPECT_COMPLETION(b->cq, 0, IBV_WC_SUCCESS);
    a->remote = (struct remote_region){access & IBV_ACCESS_ZERO_BASED ? 0 : window_range(b, 0).addr, window->rkey};
    return window;
}

CASE(a_window_has_its_own_bounds_and_rights)
{
    struct end a, b;
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        for (int shift = -1; shift <= 1; shift += 2) {
            open_window(&a, &b, type, REMOTE_ACCESS);
            check_round_trip(&a, region_at(b.mr, WINDOW_OFFSET));
            a.remote.address += shift;
            PERFORM(&a, IBV_WR_RDMA_WRITE, MESSAGE_SIZE, IBV_WC_REM_ACCESS_ERR);
        }
        open_window(&a, &b, type, IBV_ACCESS_REMOTE_READ);
        PERFORM(&a, IBV_WR_RDMA_READ, 1, IBV_WC_SUCCESS);
        PERFORM(&a, IBV_WR_RDMA_WRITE, 1, IBV_WC_REM_ACCESS_ERR);
    }
    open_window(&a, &b, IBV_MW_TYPE_2, REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED);
    check_round_trip(&a, region_at(b.mr, WINDOW_OFFSET));
}

CASE(only_a_type_1_window_serves_other_qps)
{
    struct end a, b, c, d;
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        open_window(&a, &b, type, REMOTE_ACCESS);
        ends_new(IBV_QPT_RC, &c, &d);
        c.remote = a.remote;
        PERFORM(&c, IBV_WR_RDMA_WRITE, 1, type == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(a_bound_window_holds_its_region_until_rebound)
{
    struct end a, b;
    struct ibv_mw *window = open_window(&a, &b, IBV_MW_TYPE_1, REMOTE_ACCESS);
    CHECK_EQUAL(ibv_dereg_mr(b.mr), EBUSY);
    CHECK_OK(window_bind(b.qp, window, (struct ibv_mw_bind_info){.mr = b.mr}));
    EXPECT_COMPLETION(b.cq, 0, IBV_WC_SUCCESS);
    CHECK_OK(ibv_dereg_mr(b.mr));
    PERFORM(&a, IBV_WR_RDMA_WRITE, 1, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_type_2_window_is_invalidated_locally_or_by_a_send)
{
    struct end a, b;
    struct ibv_mw *window = open_window(&a, &b, IBV_MW_TYPE_2, REMOTE_ACCESS);
    struct ibv_send_wr request = make_request(IBV_WR_SEND_WITH_INV, 1, NULL, 0, 0);
    request.invalidate_rkey = window->rkey;
    CHECK_OK(end_receive(&b, 2, 1));
    CHECK_OK(post_request(a.qp, request));
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_SUCCESS);
    struct ibv_wc received = EXPECT_COMPLETION(b.cq, 2, IBV_WC_SUCCESS);
    CHECK(received.wc_flags & IBV_WC_WITH_INV && received.invalidated_rkey == window->rkey);

    CHECK_OK(window_bind(b.qp, window, window_range(&b, REMOTE_ACCESS)));
    EXPECT_COMPLETION(b.cq, 0, IBV_WC_SUCCESS);
    a.remote.rkey = request.invalidate_rkey = window->rkey;
    PERFORM(&a, IBV_WR_RDMA_WRITE, 1, IBV_WC_SUCCESS);
    request.opcode = IBV_WR_LOCAL_INV;
    CHECK_OK(post_request(b.qp, request));
    CHECK_EQUAL(EXPECT_COMPLETION(b.cq, 1, IBV_WC_SUCCESS).opcode, IBV_WC_LOCAL_INV);
    PERFORM(&a, IBV_WR_RDMA_WRITE, 1, IBV_WC_REM_ACCESS_ERR);
}

static void check_bind_fails(struct end *end, struct ibv_mw *window, struct ibv_mw_bind_info range)
{
    CHECK_OK(window_bind(end->qp, window, range));
    EXPECT_COMPLETION(end->cq, 0, IBV_WC_MW_BIND_ERR);
    CHECK_EQUAL(qp_state(end->qp), IBV_QPS_ERR);
}

CASE(a_bind_that_breaks_a_rule_fails_its_qp)
{
    struct end a, b;
    struct ibv_mw *bound = open_window(&a, &b, IBV_MW_TYPE_2, REMOTE_ACCESS);
    check_bind_fails(&b, bound, window_range(&b, REMOTE_ACCESS));

    struct ibv_mr *regions[] = {
        region_new(adapter.pd, REGION_SIZE, FULL_ACCESS),
        region_new(adapter.pd, REGION_SIZE, IBV_ACCESS_MW_BIND),
        region_new(adapter.pd, MESSAGE_SIZE, FULL_ACCESS | IBV_ACCESS_MW_BIND),
    };
    for (size_t i = 0; i < LENGTH_OF(regions); i++) {
        ends_new(IBV_QPT_RC, &a, &b);
        b.mr = regions[i];
        check_bind_fails(&b, MUST(ibv_alloc_mw(adapter.pd, IBV_MW_TYPE_2)), window_range(&b, REMOTE_ACCESS));
    }
}
