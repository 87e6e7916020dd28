/* Once a right has been taken back, the memory is never touched again; and a peer's rings are not trusted. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "traffic.h"

enum revocation { DEREGISTER, REREGISTER, INVALIDATE, FREE_WINDOW, DESTROY_QP, RESET_QP, FAIL_QP };
enum { ROUNDS = 8, LARGE = 1 << 20, TRAFFIC = 0x11, SECRET = 0x77 };

static enum revocation revocation;
static enum ibv_wr_opcode opcode;

static struct end large_end_across(int peer)
{
    struct end end = end_across(peer);
    end.mr = region_new(adapter.pd, LARGE, FULL_ACCESS | IBV_ACCESS_MW_BIND);
    return end;
}

static void take_back(struct end *end, struct ibv_mw *window)
{
    if (revocation == DEREGISTER) {
        CHECK_OK(ibv_dereg_mr(end->mr));
    } else if (revocation == REREGISTER) {
        CHECK_OK(ibv_rereg_mr(end->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
    } else if (revocation == INVALIDATE) {
        struct ibv_send_wr request = make_request(IBV_WR_LOCAL_INV, 1, NULL, 0, 0);
        request.invalidate_rkey = window->rkey;
        CHECK_OK(post_request(end->qp, request));
        EXPECT_COMPLETION(end->cq, 1, IBV_WC_SUCCESS);
    } else if (revocation == FREE_WINDOW) {
        CHECK_OK(ibv_dealloc_mw(window));
    } else if (revocation == DESTROY_QP) {
        CHECK_OK(ibv_destroy_qp(end->qp));
    } else {
        qp_move(end->qp, revocation == RESET_QP ? IBV_QPS_RESET : IBV_QPS_ERR);
    }
}

static struct ibv_mw *offer(int peer, struct end *end)
{
    struct ibv_mr shown = *end->mr;
    struct ibv_mw *window = NULL;

    if (revocation == INVALIDATE || revocation == FREE_WINDOW) {
        window = MUST(ibv_alloc_mw(adapter.pd, IBV_MW_TYPE_2));
        CHECK_OK(window_bind(end->qp, window,
                             (struct ibv_mw_bind_info){end->mr, (uintptr_t)shown.addr, LARGE, REMOTE_ACCESS}));
        EXPECT_COMPLETION(end->cq, 0, IBV_WC_SUCCESS);
        shown.rkey = window->rkey;
    }
    peer_share(peer, &shown);
    return window;
}

/* Each round starts while the requests of the last are still being repeated. */
static void revoke_under_traffic(int peer)
{
    uint8_t *memories[ROUNDS];

    for (int round = 0; round < ROUNDS; round++) {
        struct end end = large_end_across(peer);
        memories[round] = memset(end.mr->addr, TRAFFIC, LARGE);
        struct ibv_mw *window = offer(peer, &end);
        peer_barrier(peer);
        usleep(round * 150);
        take_back(&end, window);
        memset(memories[round], SECRET, LARGE);
    }
    peer_barrier(peer);
    for (int round = 0; round < ROUNDS; round++)
        CHECK(all_bytes_are(memories[round], LARGE, SECRET));
}

static void *flood_until_refused(void *end)
{
    enum ibv_wc_status status = flood(end, opcode);
    CHECK_EQUAL(status, revocation < DESTROY_QP ? IBV_WC_REM_ACCESS_ERR : IBV_WC_RETRY_EXC_ERR);
    CHECK(!memchr(((struct end *)end)->mr->addr, SECRET, LARGE));
    return NULL;
}

static void check_revocation(enum revocation kind)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};

    revocation = kind;
    for (size_t i = 0; i < LENGTH_OF(opcodes); i++) {
        pid_t child;
        pthread_t threads[ROUNDS];
        struct end ends[ROUNDS];
        opcode = opcodes[i];
        int peer = start_child(&child, revoke_under_traffic);
        for (int round = 0; round < ROUNDS; round++) {
            ends[round] = large_end_across(peer);
            ends[round].remote = peer_share(peer, ends[round].mr);
            PERFORM(&ends[round], opcode, LARGE, IBV_WC_SUCCESS);
            CHECK_OK(pthread_create(&threads[round], NULL, flood_until_refused, &ends[round]));
            peer_barrier(peer);
        }
        for (int round = 0; round < ROUNDS; round++)
            CHECK_OK(pthread_join(threads[round], NULL));
        peer_barrier(peer);
        peer_join(child);
    }
}

CASE(memory_is_left_alone_once_its_region_is_deregistered_or_loses_the_right)
{
    check_revocation(DEREGISTER);
    check_revocation(REREGISTER);
}

CASE(memory_is_left_alone_once_its_window_is_invalidated_or_freed)
{
    check_revocation(INVALIDATE);
    check_revocation(FREE_WINDOW);
}

CASE(memory_is_left_alone_once_its_qp_is_destroyed)
{
    check_revocation(DESTROY_QP);
}

CASE(memory_is_left_alone_once_its_qp_is_reset_or_failed)
{
    check_revocation(RESET_QP);
    check_revocation(FAIL_QP);
}

static void hold_large_region(int peer)
{
    struct end end = large_end_across(peer);
    memset(end.mr->addr, TRAFFIC, LARGE);
    peer_share(peer, end.mr);
    peer_barrier(peer);
    CHECK(!memchr(end.mr->addr, SECRET, LARGE));
}

CASE(a_requester_leaves_its_buffers_alone_once_they_are_taken_back)
{
    for (int round = 0; round < 8; round++) {
        pid_t child;
        int peer = start_child(&child, hold_large_region);
        struct end end = large_end_across(peer);
        void *memory = end.mr->addr;
        end.remote = peer_share(peer, end.mr);
        for (int i = 0; i < DEPTH; i++)
            CHECK_OK(end_post(&end, round & 1 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 0, LARGE));
        EXPECT_COMPLETION(end.cq, 0, IBV_WC_SUCCESS);
        revocation = round & 2 ? DESTROY_QP : DEREGISTER;
        take_back(&end, NULL);
        memset(memory, SECRET, LARGE);
        stays_empty(cq_new(1), QUIET_SECONDS);
        peer_barrier(peer);
        peer_join(child);
        CHECK(all_bytes_are(memory, LARGE, SECRET));
    }
}

CASE(a_key_of_another_pd_touches_nothing)
{
    struct ibv_mr *foreign = region_new(MUST(ibv_alloc_pd(adapter.context)), REGION_SIZE, FULL_ACCESS);
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD};

    memset(foreign->addr, SECRET, REGION_SIZE);
    for (size_t i = 0; i < LENGTH_OF(opcodes); i++) {
        struct end a, b;
        ends_new(IBV_QPT_RC, &a, &b);
        a.remote = (struct remote_region){(uintptr_t)foreign->addr, foreign->rkey};
        PERFORM(&a, opcodes[i], 8, IBV_WC_REM_ACCESS_ERR);
        CHECK(all_bytes_are(foreign->addr, REGION_SIZE, SECRET) && all_bytes_are(a.mr->addr, REGION_SIZE, 0));
    }
}

CASE(a_local_key_of_another_pd_touches_nothing)
{
    struct ibv_mr *foreign = region_new(MUST(ibv_alloc_pd(adapter.context)), REGION_SIZE, FULL_ACCESS);
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    struct end a, b;

    memset(foreign->addr, SECRET, REGION_SIZE);
    for (size_t i = 0; i < LENGTH_OF(opcodes); i++) {
        ends_new(IBV_QPT_RC, &a, &b);
        a.mr = foreign;
        PERFORM(&a, opcodes[i], MESSAGE_SIZE, IBV_WC_LOC_PROT_ERR);
        CHECK(all_bytes_are(b.mr->addr, REGION_SIZE, 0));
    }
    ends_new(IBV_QPT_RC, &a, &b);
    CHECK_OK(post_receive(b.qp, 1, region_sge(foreign, 0, REGION_SIZE)));
    PERFORM(&a, IBV_WR_SEND, MESSAGE_SIZE, IBV_WC_REM_OP_ERR);
    CHECK(all_bytes_are(foreign->addr, REGION_SIZE, SECRET));
}

CASE(a_window_of_another_pd_touches_nothing)
{
    struct end binder, owner, a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    adapter.pd = MUST(ibv_alloc_pd(adapter.context));
    ends_new(IBV_QPT_RC, &binder, &owner);
    struct ibv_mw *window = MUST(ibv_alloc_mw(adapter.pd, IBV_MW_TYPE_1));
    uintptr_t address = (uintptr_t)owner.mr->addr;
    CHECK_OK(window_bind(binder.qp, window, (struct ibv_mw_bind_info){owner.mr, address, REGION_SIZE, REMOTE_ACCESS}));
    EXPECT_COMPLETION(binder.cq, 0, IBV_WC_SUCCESS);
    a.remote = binder.remote = (struct remote_region){address, window->rkey};
    memset(a.mr->addr, TRAFFIC, REGION_SIZE);
    PERFORM(&a, IBV_WR_RDMA_WRITE, MESSAGE_SIZE, IBV_WC_REM_ACCESS_ERR);
    CHECK(all_bytes_are(owner.mr->addr, REGION_SIZE, 0));
    use_target(&binder);
}

static void *flood_with_writes(void *end)
{
    flood(end, IBV_WR_RDMA_WRITE);
    return NULL;
}

static unsigned seed;

/* Changes single bytes, mostly where the ring's positions and the heads of its records lie, and at last all. */
static void scribble(uint8_t *ring, size_t size)
{
    enum {
        FLAGS_LINE = (256 << 10) / 64,
        HEADER_LINES = 34,
        RING_LINE = (320 << 10) / 64,
        RING_LINES = (512 << 10) / 64
    };

    for (int i = 0; i < 200000; i++) {
        size_t line = RING_LINE + (size_t)rand_r(&seed) % (i % 1000 ? RING_LINES : 4);
        if (i % 500 == 1)
            line = FLAGS_LINE + (size_t)rand_r(&seed) % HEADER_LINES;
        ring[line * 64 + (size_t)rand_r(&seed) % 48] = (uint8_t)rand_r(&seed);
    }
    memset(ring, 0xff, size);
}

static void scribble_on_rings(int peer)
{
    static struct end end;
    pthread_t thread;
    char line[256];

    end = end_across(peer);
    await_change(end.mr->addr, 0);
    CHECK_OK(pthread_create(&thread, NULL, flood_with_writes, &end));
    /* A ring that has been found broken is unmapped, so the child maps each again to outlast that. */
    FILE *maps = MUST(fopen("/proc/self/maps", "r"));
    struct iovec rings[2];
    size_t count = 0;
    while (count < LENGTH_OF(rings) && fgets(line, sizeof line, maps)) {
        char *rest;
        uintptr_t start = strtoull(line, &rest, 16), size = strtoull(rest + 1, NULL, 16) - start;
        if (strstr(line, "uroce-ring") && strstr(line, " 00000000 "))
            rings[count++] = (struct iovec){mremap((void *)start, 0, size, MREMAP_MAYMOVE), size};
    }
    CHECK_EQUAL(count, getenv("UROCE_WIRE") ? 0 : 2);
    for (size_t i = 0; i < count; i++)
        scribble(rings[(i + seed) % count].iov_base, rings[0].iov_len);
    _exit(0);
}

CASE(a_peer_that_scribbles_on_its_rings_harms_only_its_own_connection)
{
    struct ibv_mr *bystander = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS);
    pid_t child;

    for (seed = 1; seed <= 3; seed++) {
        struct end end = end_across(start_child(&child, scribble_on_rings));
        memset(end.mr->addr, TRAFFIC, REGION_SIZE);
        flood(&end, IBV_WR_RDMA_WRITE);
        peer_join(child);
        end_free(&end);
    }
    CHECK(all_bytes_are(bystander->addr, REGION_SIZE, 0));
    check_new_connection();
}
