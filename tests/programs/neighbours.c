/* neighbours SCENE [write|read]: what one connection suffers must not reach another. The program forks its peers. */
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/peer.h"

enum { MANY = 2000, SMALL = 64 << 10, LARGE = 1 << 20, WRITERS_QPS = 40, DEPTH = 4, TWO_SECONDS = 16, FOR_EVER = 0 };

static struct adapter adapter;
static struct ibv_mr *mr;
static enum ibv_wr_opcode opcode;

static void open_device(void)
{
    adapter = adapter_open(0);
    mr = region_new(adapter.pd, LARGE, FULL_ACCESS);
}

/* The QPs share a new CQ. */
static void connect_qps(int peer, struct ibv_qp **qps, unsigned count)
{
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, (int)count * DEPTH, NULL, NULL, 0));
    static struct qp_address ours[MANY], theirs[MANY];

    for (unsigned i = 0; i < count; i++) {
        qps[i] = qp_new(adapter.pd, IBV_QPT_RC, cq, DEPTH);
        ours[i] = qp_address(&adapter, qps[i]);
    }
    peer_exchange(peer, ours, theirs, count * sizeof *ours);
    for (unsigned i = 0; i < count; i++)
        qp_connect(&adapter, qps[i], &theirs[i]);
}

static void post(struct ibv_qp *qp, uint32_t length, struct remote_region remote)
{
    struct ibv_sge sge = region_sge(mr, 0, length);
    CHECK_OK(post_request(qp, make_request(opcode, 0, &sge, remote.address, remote.rkey)));
}

static void transfer(struct ibv_qp *qp, uint32_t length, struct remote_region remote)
{
    post(qp, length, remote);
    EXPECT_COMPLETION(qp->send_cq, 0, IBV_WC_SUCCESS);
}

static void end_process(pid_t child)
{
    CHECK_OK(kill(child, SIGKILL));
    CHECK(waitpid(child, NULL, 0) == child);
}

/* A live QP behind many whose far ends are gone finishes before any of them has timed out. */
static void dead_qps(void)
{
    static struct ibv_qp *dead[MANY];
    struct ibv_qp *live;
    pid_t child;
    int peer = peer_fork(&child);

    open_device();
    adapter.timeout = TWO_SECONDS;
    connect_qps(peer, dead, MANY);
    connect_qps(peer, &live, 1);
    for (unsigned i = 0; !child && i < MANY; i++)
        CHECK_OK(ibv_destroy_qp(dead[i]));
    struct remote_region remote = peer_share(peer, mr);
    if (child) {
        for (unsigned i = 0; i < MANY; i++)
            post(dead[i], SMALL, remote);
        for (unsigned i = 0; i < 10; i++)
            transfer(live, i % 2 ? LARGE : 8, remote);
        CHECK(stays_empty(dead[0]->send_cq, 0));
        for (unsigned i = 0; i < MANY; i++)
            EXPECT_COMPLETION(dead[0]->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
    }
    peer_barrier(peer);
    if (child)
        peer_join(child);
}

static void stream_until_killed(int target)
{
    struct ibv_qp *qps[WRITERS_QPS];

    open_device();
    adapter.timeout = FOR_EVER;
    connect_qps(target, qps, WRITERS_QPS);
    struct remote_region remote = peer_share(target, mr);
    for (unsigned i = 0; i < WRITERS_QPS * DEPTH; i++)
        post(qps[i % WRITERS_QPS], LARGE, remote);
    EXPECT_COMPLETION(qps[0]->send_cq, 0, IBV_WC_SUCCESS);
    raise(SIGSTOP);
}

/* A peer stops in the middle of large transfers that never time out. Another's go on, and the target's QPs stay up. */
static void stopped_peer(void)
{
    struct ibv_qp *stalled[WRITERS_QPS], *live;
    pid_t stopping, child;
    int status, first = peer_fork(&stopping);

    if (!stopping)
        stream_until_killed(first);
    int second = peer_fork(&child);
    open_device();
    connect_qps(second, &live, 1);
    if (child) {
        connect_qps(first, stalled, WRITERS_QPS);
        peer_share(first, mr);
        CHECK(waitpid(stopping, &status, WUNTRACED) == stopping && WIFSTOPPED(status));
    }
    struct remote_region remote = peer_share(second, mr);
    for (unsigned i = 0; !child && i < 10; i++)
        transfer(live, LARGE, remote);
    peer_barrier(second);
    if (!child)
        return;
    for (unsigned i = 0; i < WRITERS_QPS; i++)
        CHECK_EQUAL(qp_state(stalled[i]), IBV_QPS_RTS);
    end_process(stopping);
    peer_join(child);
}

/* On a long path the window grows past a ring's size. A target that stops then must not hold up what is for another. */
static void stopped_target(void)
{
    struct ibv_qp *stalled, *live;
    pid_t stopping, child = 0;
    int status, first = peer_fork(&stopping), second = stopping ? peer_fork(&child) : first;

    open_device();
    connect_qps(second, &live, 1);
    struct remote_region remote = peer_share(second, mr);
    if (!child) {
        peer_barrier(second);
        return;
    }
    connect_qps(first, &stalled, 1);
    struct remote_region stalled_remote = peer_share(first, mr);
    for (unsigned i = 0; i < 20; i++)
        transfer(stalled, LARGE, stalled_remote);
    CHECK_OK(kill(stopping, SIGSTOP));
    CHECK(waitpid(stopping, &status, WUNTRACED) == stopping && WIFSTOPPED(status));
    post(stalled, LARGE, stalled_remote);
    for (unsigned i = 0; i < 10; i++)
        transfer(live, 8, remote);
    CHECK_OK(kill(stopping, SIGCONT));
    EXPECT_COMPLETION(stalled->send_cq, 0, IBV_WC_SUCCESS);
    peer_barrier(first);
    peer_barrier(second);
    peer_join(stopping);
    peer_join(child);
}

static void reconnect_alone(struct ibv_qp *qp)
{
    struct ibv_qp_attr attributes;

    CHECK_OK(ibv_query_qp(qp, &attributes, -1, &(struct ibv_qp_init_attr){0}));
    qp_move(qp, IBV_QPS_RESET);
    qp_raise(qp, attributes, IBV_QPS_RTS);
}

/* Each end in turn is reset and connects again with the PSNs that it had, before either makes the next transfer. */
static void reset_one_end(void)
{
    struct ibv_qp *qp;
    pid_t child;
    int peer = peer_fork(&child);

    open_device();
    connect_qps(peer, &qp, 1);
    struct remote_region remote = peer_share(peer, mr);
    for (unsigned round = 0; round < 16; round++) {
        bool requests = round / 2 % 2 == !child, resets = round / 4 % 2 == !child;
        if (requests == (opcode == IBV_WR_RDMA_WRITE))
            pattern_fill(mr->addr, LARGE, round);
        if (resets && round % 2)
            reconnect_alone(qp);
        peer_barrier(peer);
        if (requests)
            transfer(qp, LARGE, remote);
        peer_barrier(peer);
        CHECK_PATTERN(mr->addr, LARGE, round);
    }
    if (child)
        peer_join(child);
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    opcode = strcmp(argv[2], "read") == 0 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    if (strcmp(argv[1], "dead_qps") == 0)
        dead_qps();
    else if (strcmp(argv[1], "stopped_peer") == 0)
        stopped_peer();
    else if (strcmp(argv[1], "stopped_target") == 0)
        stopped_target();
    else if (strcmp(argv[1], "reset_one_end") == 0)
        reset_one_end();
    else
        FAIL("no scene is called %s", argv[1]);
    return 0;
}
