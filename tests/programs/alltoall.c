/*
 * alltoall FILE RANK RANKS: each rank sends a message to every other on a QP of its own, and checks those that it gets.
 *
 * The ranks meet in the file, which is empty at first, so the network carries nothing but RDMA. Each prints "ready"
 * when it has its QPs, so that a slow machine can start them in turn.
 */
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/verbs.h"

enum { MAX_RANKS = 64, SIZE = 10000 };

static struct meeting {
    atomic_int arrivals;
    struct qp_address addresses[MAX_RANKS][MAX_RANKS]; /* by owner, then by peer */
} * meeting;

static int rank, ranks;

static void meet(const char *path)
{
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    CHECK_OK(ftruncate(fd, sizeof *meeting));
    meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(meeting != MAP_FAILED);
}

static void barrier(void)
{
    static int expected;

    expected += ranks;
    if (++meeting->arrivals == expected)
        syscall(SYS_futex, &meeting->arrivals, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    for (int seen; (seen = meeting->arrivals) < expected;)
        syscall(SYS_futex, &meeting->arrivals, FUTEX_WAIT, seen, NULL, NULL, 0);
}

/* There are many more ranks than processors, so none of them spins. */
static void await_completions(struct ibv_cq *cq, int count)
{
    for (struct ibv_wc completion; count--;) {
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        while (ibv_poll_cq(cq, 1, &completion) == 0) {
            struct ibv_cq *woken;
            CHECK_OK(ibv_get_cq_event(cq->channel, &woken, &(void *){NULL}));
            ibv_ack_cq_events(woken, 1);
            CHECK_OK(ibv_req_notify_cq(cq, 0));
        }
        CHECK_EQUAL(completion.status, IBV_WC_SUCCESS);
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 4);
    rank = (int)strtol(argv[2], NULL, 10);
    ranks = (int)strtol(argv[3], NULL, 10);
    CHECK(rank < ranks && ranks <= MAX_RANKS);
    struct adapter adapter = adapter_open(0);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, 2 * ranks, NULL, channel, 0));
    struct ibv_mr *out = region_new(adapter.pd, ranks * SIZE, FULL_ACCESS);
    struct ibv_mr *in = region_new(adapter.pd, ranks * SIZE, FULL_ACCESS);
    struct ibv_qp *qps[MAX_RANKS];

    meet(argv[1]);
    for (int peer = 0; peer < ranks; peer++) {
        qps[peer] = qp_new(adapter.pd, IBV_QPT_RC, cq, 1);
        meeting->addresses[rank][peer] = qp_address(&adapter, qps[peer]);
    }
    puts("ready");
    fflush(stdout);
    barrier();
    for (int peer = 0; peer < ranks; peer++) {
        qp_connect(&adapter, qps[peer], &meeting->addresses[peer][rank]);
        CHECK_OK(post_receive(qps[peer], 0, region_sge(in, peer * SIZE, SIZE)));
    }
    barrier();
    for (int peer = 0; peer < ranks; peer++) {
        struct ibv_sge message = region_sge(out, peer * SIZE, SIZE);
        pattern_fill(region_at(out, peer * SIZE), SIZE, rank * ranks + peer);
        CHECK_OK(post_request(qps[peer], make_request(IBV_WR_SEND, 0, &message, 0, 0)));
    }
    await_completions(cq, 2 * ranks);
    for (int peer = 0; peer < ranks; peer++)
        CHECK_PATTERN(region_at(in, peer * SIZE), SIZE, peer * ranks + rank);
    barrier();
    printf("rank %d checked %d messages of %d bytes\n", rank, ranks, SIZE);
    return 0;
}
