/*
 * unreliable_stream ud|uc SIZE COUNT SENDERS WORK
 *
 * Each sender posts COUNT numbered messages as fast as they complete. The receiver fails unless every one arrives, in
 * order and with the right bytes. If WORK is 0, it posts a receive for each beforehand. Otherwise it has few, and
 * spends WORK microseconds before it posts one again. Then it ends with status 77 if it was kept from running.
 */
#include <stdlib.h>
#include <string.h>

#include "support/peer.h"

enum { SEND_DEPTH = 64, FEW_RECEIVES = 128, MAX_SENDERS = 2, NOT_RUN = 77 };

/* Packets wait 20 ms for a receive. */
static const double LONGEST_PAUSE = 0.015;

static enum ibv_qp_type type;
static size_t size;
static uint32_t count, depth;

struct end {
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct qp_address theirs;
    uint32_t received;
};

static size_t slot_size(void)
{
    return GRH_BYTES + size;
}

static struct end open_end(int peer, const struct adapter *adapter, struct ibv_cq *cq)
{
    struct end end = {.qp = qp_new(adapter->pd, type, cq, depth),
                      .mr = region_new(adapter->pd, depth * slot_size(), FULL_ACCESS)};

    end.theirs = peer_connect(peer, adapter, end.qp);
    return end;
}

static void send_all(int peer)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, SEND_DEPTH, NULL, NULL, 0));
    struct end end = open_end(peer, &adapter, cq);
    struct ibv_ah_attr vector = address_vector(&adapter, &end.theirs);
    struct ibv_ah *ah = MUST(ibv_create_ah(adapter.pd, &vector));

    for (size_t i = 0; i < SEND_DEPTH; i++)
        pattern_fill(region_at(end.mr, i * size), size, i);
    peer_barrier(peer);
    for (uint32_t number = 0; number < count + SEND_DEPTH; number++) {
        if (number >= SEND_DEPTH)
            EXPECT_COMPLETION(cq, number - SEND_DEPTH, IBV_WC_SUCCESS);
        if (number >= count)
            continue;
        struct ibv_sge sge = region_sge(end.mr, number % SEND_DEPTH * size, size);
        struct ibv_send_wr request = make_request(IBV_WR_SEND_WITH_IMM, number, &sge, 0, 0);
        request.imm_data = number;
        request.wr.ud.ah = ah;
        request.wr.ud.remote_qpn = end.theirs.qpn;
        request.wr.ud.remote_qkey = TEST_QKEY;
        CHECK_OK(post_request(end.qp, request));
    }
    peer_barrier(peer);
}

static void post_slot(struct end *ends, uint64_t id)
{
    struct end *end = &ends[id / depth];

    CHECK_OK(post_receive(end->qp, id, region_sge(end->mr, id % depth * slot_size(), slot_size())));
}

static void receive_one(struct end *ends, struct ibv_cq *cq, double work)
{
    static double posted_at;
    struct ibv_wc wc = next_completion(cq);
    struct end *end = &ends[wc.wr_id / depth];
    size_t offset = type == IBV_QPT_UD ? GRH_BYTES : 0;

    CHECK_EQUAL(wc.status, IBV_WC_SUCCESS);
    CHECK_EQUAL(wc.imm_data, end->received);
    CHECK_EQUAL(wc.byte_len, offset + size);
    CHECK_PATTERN(region_at(end->mr, wc.wr_id % depth * slot_size() + offset), size, end->received % SEND_DEPTH);
    end->received++;
    if (work == 0)
        return;
    for (double until = now() + work; now() < until;)
        continue;
    post_slot(ends, wc.wr_id);
    if (end->received > 1 && now() > posted_at + LONGEST_PAUSE)
        exit(NOT_RUN);
    posted_at = now();
}

int main(int argc, char **argv)
{
    CHECK_EQUAL(argc, 6);
    type = strcmp(argv[1], "ud") == 0 ? IBV_QPT_UD : IBV_QPT_UC;
    size = strtoul(argv[2], NULL, 10);
    count = (uint32_t)strtoul(argv[3], NULL, 10);
    unsigned senders = (unsigned)strtoul(argv[4], NULL, 10);
    double work = strtod(argv[5], NULL) / 1e6;
    struct end ends[MAX_SENDERS];
    pid_t children[MAX_SENDERS];
    int peers[MAX_SENDERS];

    depth = work == 0 ? count : FEW_RECEIVES;
    CHECK(senders <= MAX_SENDERS && count >= SEND_DEPTH);
    for (unsigned i = 0; i < senders; i++) {
        peers[i] = peer_fork(&children[i]);
        if (!children[i]) {
            send_all(peers[i]);
            return 0;
        }
    }
    struct adapter adapter = adapter_open(0);
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, (int)(senders * depth), NULL, NULL, 0));
    for (unsigned i = 0; i < senders; i++)
        ends[i] = open_end(peers[i], &adapter, cq);
    for (uint64_t id = 0; id < (uint64_t)senders * depth; id++)
        post_slot(ends, id);
    for (unsigned i = 0; i < senders; i++)
        peer_barrier(peers[i]);
    for (uint64_t left = (uint64_t)senders * count; left; left--)
        receive_one(ends, cq, work);
    for (unsigned i = 0; i < senders; i++) {
        peer_barrier(peers[i]);
        peer_join(children[i]);
    }
    return 0;
}
