/*
 * ud_stream SIZE SECONDS
 *
 * One process sends UD messages as fast as they complete, and another polls for them. Prints the GB/s that arrived,
 * and the percentage that never did. perftest reports only what was sent, and its receiver hangs after a loss.
 */
#include <stdio.h>
#include <stdlib.h>

#include "support/peer.h"

/* The depths are ib_send_bw's. */
enum { SEND_DEPTH = 128, RECEIVE_DEPTH = 512, BATCH = 16, SEED = 1 };
static const double DRAIN_SECONDS = 0.05;

static size_t size;
static double seconds;

static int poll_batch(struct ibv_cq *cq)
{
    struct ibv_wc completions[BATCH];
    int count = ibv_poll_cq(cq, BATCH, completions);

    CHECK(count >= 0);
    for (int i = 0; i < count; i++) {
        CHECK_EQUAL(completions[i].status, IBV_WC_SUCCESS);
        CHECK(completions[i].opcode != IBV_WC_RECV || completions[i].byte_len == GRH_BYTES + size);
    }
    return count;
}

static void send_all(int peer, struct ibv_qp *qp, struct ibv_mr *mr, struct ibv_ah *ah, uint32_t qpn)
{
    struct ibv_sge sge = region_sge(mr, 0, size);
    struct ibv_send_wr request = make_request(IBV_WR_SEND, 0, &sge, 0, 0);
    uint64_t sent = 0, completed = 0;

    request.wr.ud.ah = ah;
    request.wr.ud.remote_qpn = qpn;
    request.wr.ud.remote_qkey = TEST_QKEY;
    pattern_fill(mr->addr, size, SEED);
    peer_barrier(peer);
    for (double end = now() + seconds; now() < end; completed += poll_batch(qp->send_cq))
        for (; sent - completed < SEND_DEPTH; sent++)
            CHECK_OK(post_request(qp, request));
    while (completed < sent)
        completed += poll_batch(qp->send_cq);
    peer_send(peer, &sent, sizeof sent);
    peer_barrier(peer);
}

/* As in perftest, every message goes to the same buffer. */
static uint64_t receive_for(double duration, struct ibv_qp *qp, struct ibv_mr *mr)
{
    uint64_t received = 0;

    for (double end = now() + duration; now() < end;)
        for (int count = poll_batch(qp->recv_cq); count--; received++)
            CHECK_OK(post_receive(qp, 0, region_sge(mr, 0, mr->length)));
    return received;
}

static void receive_all(int peer, struct ibv_qp *qp, struct ibv_mr *mr)
{
    uint64_t sent, late = 0;

    for (int i = 0; i < RECEIVE_DEPTH; i++)
        CHECK_OK(post_receive(qp, 0, region_sge(mr, 0, mr->length)));
    peer_barrier(peer);
    uint64_t received = receive_for(seconds, qp, mr);
    for (bool all_sent = false; !all_sent; late += receive_for(DRAIN_SECONDS, qp, mr))
        all_sent = readable_within(peer, 0);
    peer_receive(peer, &sent, sizeof sent);
    peer_barrier(peer);
    CHECK_PATTERN(region_at(mr, GRH_BYTES), size, SEED);
    printf("bandwidth %.4f\npercent_lost %.3f\n", (double)(received * size) / seconds / 1e9,
           100 - 100 * (double)(received + late) / (double)sent);
}

int main(int argc, char **argv)
{
    pid_t sender;

    if (argc != 3)
        FAIL("usage: ud_stream SIZE SECONDS");
    size = strtoul(argv[1], NULL, 10);
    seconds = strtod(argv[2], NULL);

    int peer = peer_fork(&sender);
    struct adapter adapter = adapter_open(0);
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, RECEIVE_DEPTH, NULL, NULL, 0));
    struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_UD, cq, RECEIVE_DEPTH);
    struct ibv_mr *mr = region_new(adapter.pd, GRH_BYTES + size, IBV_ACCESS_LOCAL_WRITE);
    struct qp_address theirs = peer_connect(peer, &adapter, qp);
    struct ibv_ah_attr vector = address_vector(&adapter, &theirs);
    if (!sender) {
        send_all(peer, qp, mr, MUST(ibv_create_ah(adapter.pd, &vector)), theirs.qpn);
        return 0;
    }
    receive_all(peer, qp, mr);
    peer_join(sender);
    return 0;
}
