/*
 * unreliable_stream ud|uc SIZE COUNT SENDERS WORK
 *
 * Each sender posts COUNT numbered messages as fast as they complete. The receiver spends WORK microseconds on each,
 * and fails unless every one arrives, in order and with the right bytes.
 */
#include <stdlib.h>
#include <string.h>

#include "support/peer.h"

enum { SEND_DEPTH = 64, RECEIVE_DEPTH = 128, MAX_SENDERS = 8 };

static enum ibv_qp_type type;
static size_t size;
static uint32_t count;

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
    struct end end = {.qp = qp_new(adapter->pd, type, cq, RECEIVE_DEPTH),
                      .mr = region_new(adapter->pd, RECEIVE_DEPTH * slot_size(), FULL_ACCESS)};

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
    struct end *end = &ends[id / RECEIVE_DEPTH];

    CHECK_OK(post_receive(end->qp, id, region_sge(end->mr, id % RECEIVE_DEPTH * slot_size(), slot_size())));
}

static void receive_one(struct end *ends, struct ibv_cq *cq, double work)
{
    struct ibv_wc wc = next_completion(cq);
    struct end *end = &ends[wc.wr_id / RECEIVE_DEPTH];
    size_t offset = type == IBV_QPT_UD ? GRH_BYTES : 0;

    CHECK_EQUAL(wc.status, IBV_WC_SUCCESS);
    CHECK_EQUAL(wc.imm_data, end->received);
    CHECK_EQUAL(wc.byte_len, offset + size);
    CHECK_PATTERN(region_at(end->mr, wc.wr_id % RECEIVE_DEPTH * slot_size() + offset), size,
                  end->received % SEND_DEPTH);
    end->received++;
    for (double until = now() + work; now() < until;)
        continue;
    post_slot(ends, wc.wr_id);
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

    CHECK(senders <= MAX_SENDERS && count >= SEND_DEPTH);
    for (unsigned i = 0; i < senders; i++) {
        peers[i] = peer_fork(&children[i]);
        if (!children[i]) {
            send_all(peers[i]);
            return 0;
        }
    }
    struct adapter adapter = adapter_open(0);
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, MAX_SENDERS * RECEIVE_DEPTH, NULL, NULL, 0));
    for (unsigned i = 0; i < senders; i++)
        ends[i] = open_end(peers[i], &adapter, cq);
    for (uint64_t id = 0; id < (uint64_t)senders * RECEIVE_DEPTH; id++)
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
