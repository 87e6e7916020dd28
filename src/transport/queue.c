#include "transport/queue.h"

#include <errno.h>

#include "base/util.h"
#include "wire/packet.h"

enum { CONNECTED = WR_ON_UC | WR_ON_XRC, FETCHES = WR_RD_ATOMIC | WR_SCATTERS | WR_ON_XRC };

const struct wr_info wr_table[WR_OPCODE_COUNT] = {
    [IBV_WR_RDMA_WRITE] = {"RDMA WRITE", OPCODE_WRITE_ONLY, IBV_WC_RDMA_WRITE, CONNECTED},
    [IBV_WR_RDMA_WRITE_WITH_IMM] = {"RDMA WRITE with immediate", OPCODE_WRITE_ONLY_IMMEDIATE, IBV_WC_RDMA_WRITE,
                                    CONNECTED | WR_TAKES_RECEIVE},
    [IBV_WR_SEND] = {"SEND", OPCODE_SEND_ONLY, IBV_WC_SEND, CONNECTED | WR_ON_UD | WR_TAKES_RECEIVE},
    [IBV_WR_SEND_WITH_IMM] = {"SEND with immediate", OPCODE_SEND_ONLY_IMMEDIATE, IBV_WC_SEND,
                              CONNECTED | WR_ON_UD | WR_TAKES_RECEIVE},
    [IBV_WR_RDMA_READ] = {"RDMA READ", OPCODE_READ_REQUEST, IBV_WC_RDMA_READ, FETCHES},
    [IBV_WR_ATOMIC_CMP_AND_SWP] = {"compare-and-swap", OPCODE_COMPARE_SWAP, IBV_WC_COMP_SWAP, FETCHES},
    [IBV_WR_ATOMIC_FETCH_AND_ADD] = {"fetch-and-add", OPCODE_FETCH_ADD, IBV_WC_FETCH_ADD, FETCHES},
    [IBV_WR_LOCAL_INV] = {"local invalidate", 0, IBV_WC_LOCAL_INV, CONNECTED | WR_LOCAL},
    [IBV_WR_BIND_MW] = {"window bind", 0, IBV_WC_BIND_MW, CONNECTED | WR_LOCAL},
    [IBV_WR_SEND_WITH_INV] = {"SEND with invalidate", OPCODE_SEND_ONLY_INVALIDATE, IBV_WC_SEND,
                              WR_ON_XRC | WR_TAKES_RECEIVE},
    [WR_FLUSH] = {"FLUSH", OPCODE_FLUSH, WC_FLUSH, WR_RD_ATOMIC},
    [WR_ATOMIC_WRITE] = {"ATOMIC WRITE", OPCODE_ATOMIC_WRITE, WC_ATOMIC_WRITE, WR_RD_ATOMIC},
};

static size_t lay_out(struct ring_layout *ring, uint32_t slots, size_t stride)
{
    ring->stride = (uint32_t)DIV_ROUND_UP(stride, 8) * 8;
    ring->mask = round_up_power_of_two(slots) - 1;
    return ((size_t)ring->mask + 1) * ring->stride;
}

size_t send_queue_layout(struct send_queue *queue, uint32_t max_wr, uint32_t max_sge, uint32_t max_inline)
{
    *queue = (struct send_queue){.ring = {.max_wr = max_wr, .max_sge = max_sge}, .max_inline = max_inline};
    size_t tail = MAX(MAX(max_sge, 1) * sizeof(struct ibv_sge), max_inline);
    /* The internal WQE, which has no list, follows the ring. */
    return lay_out(&queue->ring, max_wr, sizeof(struct send_wqe) + tail) + sizeof(struct send_wqe);
}

size_t receive_queue_layout(struct receive_queue *queue, uint32_t max_wr, uint32_t max_sge)
{
    *queue = (struct receive_queue){.ring = {.max_wr = max_wr, .max_sge = max_sge}};
    return lay_out(&queue->ring, max_wr, offsetof(struct receive_wqe, sges) + max_sge * sizeof(struct ibv_sge));
}

int receive_queue_post(struct receive_queue *queue, const struct ibv_recv_wr *wr)
{
    if ((uint32_t)wr->num_sge > queue->ring.max_sge)
        return EINVAL;
    if (receive_queue_count(queue) >= queue->ring.max_wr)
        return ENOMEM;

    struct receive_wqe *wqe = ring_entry(&queue->ring, queue->posted++);
    uint64_t length = 0;
    for (int i = 0; i < wr->num_sge; i++) {
        wqe->sges[i] = wr->sg_list[i];
        length += wr->sg_list[i].length;
    }
    wqe->wr_id = wr->wr_id;
    wqe->length = (uint32_t)MIN(length, MAX_MESSAGE_SIZE);
    wqe->sge_count = (uint32_t)wr->num_sge;
    return 0;
}

bool receive_queue_take(struct receive_queue *queue, struct receive_wqe *out)
{
    if (receive_queue_count(queue) == 0)
        return false;
    const struct receive_wqe *wqe = ring_entry(&queue->ring, queue->oldest++);
    out->wr_id = wqe->wr_id;
    out->length = wqe->length;
    out->sge_count = wqe->sge_count;
    for (uint32_t i = 0; i < wqe->sge_count; i++)
        out->sges[i] = wqe->sges[i];
    return true;
}
