/*
 * stream write|read SIZE DEPTH QPS SECONDS [SERVER]: keeps DEPTH requests posted on each QP for that long, lets them
 * finish, and checks the bytes. The client prints its bytes a second over the whole time, start and end included.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/peer.h"

enum { MAX_QPS = 1024, READ_DEPTH = 16, SEED = 5 };

static struct ibv_qp *qps[MAX_QPS];
static enum ibv_wr_opcode opcode;

static void post(uint64_t qp, const struct ibv_mr *mr, struct remote_region remote)
{
    struct ibv_sge sge = region_sge(mr, 0, mr->length);
    CHECK_OK(post_request(qps[qp], make_request(opcode, qp, &sge, remote.address, remote.rkey)));
}

/* It sleeps, so that many can run side by side. */
static struct ibv_wc await(struct ibv_cq *cq)
{
    struct ibv_wc wc;

    while (!ibv_poll_cq(cq, 1, &wc)) {
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        if (ibv_poll_cq(cq, 1, &wc))
            break;
        next_cq_event(cq->channel);
    }
    CHECK_EQUAL(wc.status, IBV_WC_SUCCESS);
    return wc;
}

static void run(struct ibv_cq *cq, const struct ibv_mr *mr, struct remote_region remote, unsigned requests,
                unsigned count, double seconds)
{
    double start = now();
    unsigned completed = 0;

    for (unsigned i = 0; i < requests; i++)
        post(i % count, mr, remote);
    for (; completed < requests; completed++) {
        struct ibv_wc wc = await(cq);
        if (now() < start + seconds) {
            post(wc.wr_id, mr, remote);
            requests++;
        }
    }
    printf("%.0f\n", (double)completed * (double)mr->length / (now() - start));
}

int main(int argc, char **argv)
{
    if (argc < 6)
        FAIL("usage: stream write|read SIZE DEPTH QPS SECONDS [SERVER]");
    size_t size = strtoul(argv[2], NULL, 10);
    unsigned depth = strtoul(argv[3], NULL, 10), count = strtoul(argv[4], NULL, 10);
    const char *server = argv[6];
    CHECK(count > 0 && count <= MAX_QPS);
    opcode = strcmp(argv[1], "read") == 0 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;

    struct adapter adapter = adapter_open(0);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, (int)(depth * count), NULL, channel, 0));
    struct ibv_mr *mr = region_new(adapter.pd, size, FULL_ACCESS);
    int peer = peer_meet(server, PEER_PORT);

    if (opcode == (server ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ))
        pattern_fill(mr->addr, size, SEED);
    struct qp_address ours[MAX_QPS], theirs[MAX_QPS];
    for (unsigned i = 0; i < count; i++) {
        qps[i] = qp_new(adapter.pd, IBV_QPT_RC, cq, depth);
        ours[i] = qp_address(&adapter, qps[i]);
    }
    peer_exchange(peer, ours, theirs, count * sizeof *ours);
    for (unsigned i = 0; i < count; i++) {
        struct ibv_qp_attr attributes = qp_attributes(&adapter, qps[i], &theirs[i]);
        attributes.path_mtu = adapter.port.active_mtu;
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = READ_DEPTH;
        qp_raise(qps[i], attributes, IBV_QPS_RTS);
    }
    struct remote_region remote = peer_share(peer, mr);
    if (server)
        run(cq, mr, remote, depth * count, count, strtod(argv[5], NULL));
    peer_barrier(peer);
    CHECK_PATTERN(mr->addr, size, SEED);
    return 0;
}
