/* What Linux or an adapter refuses to make. */
#include <stdio.h>
#include <sys/resource.h>

#include "hazards.h"

static void expect_made(const void *object)
{
    expect_result(object, object ? "" : strerrorname_np(errno));
}

static void try_region(void *memory, size_t size, unsigned access)
{
    expect_made(ibv_reg_mr_iova2(rig.adapter.pd, memory, size, (uintptr_t)memory, access));
}

static void empty_region(void)
{
    try_region(region_at(rig.local, 0), !faulty, IBV_ACCESS_LOCAL_WRITE);
}

static void iova_offset(void)
{
    expect_made(ibv_reg_mr_iova2(rig.adapter.pd, region_at(rig.local, 8), 64, faulty ? 0 : 8, IBV_ACCESS_LOCAL_WRITE));
}

static void guard_page(void)
{
    char *memory = map_memory(3 * PAGE);
    CHECK_OK(mprotect(memory + PAGE, PAGE, faulty ? PROT_NONE : PROT_READ));
    try_region(memory, 3 * PAGE, IBV_ACCESS_REMOTE_READ);
}

static void read_only_page(void)
{
    enum { SIZE = 4 << 20 };
    char *memory = map_memory(SIZE);
    CHECK_OK(mprotect(memory + SIZE / 2, PAGE, PROT_READ));
    try_region(memory, SIZE, faulty ? IBV_ACCESS_LOCAL_WRITE : IBV_ACCESS_REMOTE_READ);
}

static void read_only_for_windows(void)
{
    char *memory = map_memory(PAGE);
    CHECK_OK(mprotect(memory, PAGE, PROT_READ));
    try_region(memory, PAGE, faulty ? IBV_ACCESS_MW_BIND : 0);
}

static void set_memlock(rlim_t bytes)
{
    CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}));
}

/* Overlapping regions each count. There is room for the rig's two and one more. */
static void locked_memory(void)
{
    set_memlock(3 * REGION_SIZE + REGION_SIZE / 2);
    for (int i = 0; i < 4; i++) {
        struct ibv_mr *mr = ibv_reg_mr(rig.adapter.pd, rig.local->addr, REGION_SIZE, IBV_ACCESS_LOCAL_WRITE);
        expect_made(mr);
        if (!faulty)
            CHECK_OK(ibv_dereg_mr(mr));
    }
}

static void no_locked_memory(void)
{
    set_memlock(faulty ? 0 : 3 * REGION_SIZE);
    try_region(rig.local->addr, 1, 0);
}

static void locked_queues(void)
{
    set_memlock(3 * REGION_SIZE);
    for (int i = 0; i < 32; i++) {
        struct ibv_cq *cq = ibv_create_cq(rig.adapter.context, 1000, NULL, NULL, 0);
        expect_made(cq);
        if (!faulty)
            CHECK_OK(ibv_destroy_cq(cq));
    }
}

static struct ibv_device_attr_ex device(void)
{
    struct ibv_device_attr_ex attributes;
    CHECK_OK(ibv_query_device_ex(rig.adapter.context, NULL, &attributes));
    return attributes;
}

static void large_cq(void)
{
    expect_made(ibv_create_cq(rig.adapter.context, faulty ? 40000 : device().orig_attr.max_cqe, NULL, NULL, 0));
}

static void large_region(void)
{
    size_t size = faulty ? (1UL << 39) + PAGE : PAGE;
    try_region(mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0), size, 0);
}

static void on_demand(void)
{
    bool is_wanted = faulty || device().odp_caps.general_caps & IBV_ODP_SUPPORT;
    try_region(rig.local->addr, PAGE, is_wanted ? IBV_ACCESS_ON_DEMAND : 0);
}

static void huge_pages(void)
{
    try_region(rig.local->addr, PAGE, faulty ? IBV_ACCESS_HUGETLB : 0);
}

static void window(void)
{
    struct ibv_mw *made = ibv_alloc_mw(rig.adapter.pd, IBV_MW_TYPE_1);
    if (faulty || made)
        expect_made(made);
}

static void extended_cq(void)
{
    struct ibv_cq *cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(rig.adapter.context, &(struct ibv_cq_init_attr_ex){.cqe = 1}));
    expect_made(cq || faulty ? cq : ibv_create_cq(rig.adapter.context, 1, NULL, NULL, 0));
}

static void atomic(void)
{
    struct ibv_sge sge = region_sge(rig.local, 0, 8);
    bool is_wanted = faulty || device().orig_attr.atomic_cap != IBV_ATOMIC_NONE;

    CONNECT(0);
    int error = post_request(rig.requester, make_request(is_wanted ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_RDMA_READ, 0,
                                                         &sge, (uintptr_t)rig.remote->addr, rig.remote->rkey));
    expect_result(!error, strerrorname_np(error));
    await_success(rig.cq, 1);
}

/* The key allows none of it, so the peer refuses at once a message that gets as far as that. */
static void large_message(void)
{
    size_t size = faulty ? (1U << 30) + 1 : rig.adapter.port.max_msg_sz;
    struct ibv_mr *mr = region_new(rig.adapter.pd, size, IBV_ACCESS_ON_DEMAND);

    CONNECT(0);
    post_between(IBV_WR_RDMA_WRITE, region_sge(mr, 0, size), rig.remote, 0, 0);
    enum ibv_wc_status status = next_completion(rig.cq).status;
    expect_result(status == IBV_WC_REM_ACCESS_ERR, ibv_wc_status_str(status));
}

/* Not a hazard: prints what the adapter makes of a few things. */
static void describe(void)
{
    struct ibv_qp *qp = qp_new(rig.adapter.pd, IBV_QPT_RC, rig.cq, DEPTH);
    struct ibv_sge sge = region_sge(rig.local, 0, 64);
    struct qp_address self = qp_address(&rig.adapter, qp);

    printf("cqe=%d ", MUST(ibv_create_cq(rig.adapter.context, 100, NULL, NULL, 0))->cqe);
    printf("same_keys=%d ", rig.local->lkey == rig.local->rkey);
    int receive = post_receive(qp, 1, region_sge(rig.remote, 0, 64));
    int send = post_request(qp, make_request(IBV_WR_SEND, 2, &sge, 0, 0));
    printf("early_posts=%d,%d ", receive, send);
    qp_connect(&rig.adapter, qp, &self);
    await_success(rig.cq, receive || send ? 0 : 2);

    struct ibv_wc wc = {.opcode = 77, .byte_len = 77};
    qp_move(qp, IBV_QPS_ERR);
    CHECK_OK(post_request(qp, make_request(IBV_WR_RDMA_READ, 3, &sge, 0, 0)));
    CHECK_EQUAL(ibv_poll_cq(rig.cq, 1, &wc), 1);
    CHECK(wc.wr_id == 3 && wc.status == IBV_WC_WR_FLUSH_ERR && wc.qp_num == qp->qp_num);
    printf("opcode=%x byte_len=%x vendor_err=%d\n", wc.opcode, wc.byte_len, wc.vendor_err != 0);
}

const struct hazard registration_hazards[] = {
    HAZARD(empty_region),
    HAZARD(iova_offset),
    HAZARD(guard_page),
    HAZARD(read_only_page),
    HAZARD(read_only_for_windows),
    HAZARD(locked_memory),
    HAZARD(no_locked_memory),
    HAZARD(locked_queues),
    HAZARD(large_cq),
    HAZARD(large_region),
    HAZARD(on_demand),
    HAZARD(huge_pages),
    HAZARD(window),
    HAZARD(extended_cq),
    HAZARD(atomic),
    HAZARD(large_message),
    HAZARD(describe),
    {0},
};
