#include "verbs/qp_sizes.h"

#include <errno.h>

#include "base/util.h"
#include "diag/refuse.h"
#include "verbs/pinning.h"
#include "verbs/profile.h"

#define VERB "ibv_create_qp"

enum { SGE_BYTES = sizeof(struct ibv_sge) };

/* From mlx5_calc_sq_size and mlx5_calc_rq_size in rdma-core, for the 1024-byte WQEs of a ConnectX-4 or later. */
enum {
    MLX5_BLOCK = 64,
    MLX5_MAX_WQE = 1024,
    MLX5_MAX_RING = 2 << 20,
    MLX5_INLINE_HEADER = 4,
    MLX5_BIND_HEADER = 192,
    MLX5_DATAGRAM_HEADER = 64,
    MLX5_PLAIN_HEADER = 48,
};

/* From irdma_get_wqe_shift, irdma_get_sqdepth and irdma_get_rqdepth in Linux, which count in quanta of 32 bytes. */
enum {
    IRDMA_QUANTUM = 32,
    IRDMA_MAX_RING = 32768,
    IRDMA_SEND_RESERVE = 258,
    IRDMA_RECEIVE_RESERVE = 1,
    IRDMA_MIN_DEPTH = 8,
    IRDMA_SHORT_INLINE = 39,
};

/* No query reports these limits, so programs find them by trying. */
static int check_inline(const struct ibv_qp_cap *cap, uint32_t limit)
{
    if (cap->max_inline_data <= limit)
        return 0;
    return refuse_probe(EINVAL, VERB, "cap.max_inline_data is %u, but may be at most %u on %s", cap->max_inline_data,
                        limit, profile_origin(PROFILE_MAX_INLINE));
}

static int check_depth(enum adapter adapter, const char *field, uint32_t depth, uint32_t limit)
{
    if (depth <= limit)
        return 0;
    return refuse_probe(EINVAL, VERB, "%s is %u, but %s's ring holds only %u requests with these SGEs and inline data",
                        field, depth, profile_title(adapter), limit);
}

static int check_elements(const struct ibv_qp_cap *cap)
{
    return profile_check_limit(VERB, "cap.max_send_sge", cap->max_send_sge, PROFILE_MAX_SGE)
               ?: profile_check_limit(VERB, "cap.max_recv_sge", cap->max_recv_sge, PROFILE_MAX_SGE);
}

/*
 * An E810's max_qp_wr is what fits with the largest requests, and only its rings set a limit. UCX counts on that for
 * its 4096 receives, so `portable` leaves the receive queue to the rings too.
 */
static int check_max_qp_wr(const struct ibv_qp_cap *cap, enum adapter adapter)
{
    if (adapter == ADAPTER_E810)
        return 0;
    if (profile_check_limit(VERB, "cap.max_send_wr", cap->max_send_wr, PROFILE_MAX_QP_WR))
        return EINVAL;
    return adapter == ADAPTER_PORTABLE
               ? 0
               : profile_check_limit(VERB, "cap.max_recv_wr", cap->max_recv_wr, PROFILE_MAX_QP_WR);
}

static uint32_t mlx5_header(const struct ibv_qp_init_attr_ex *init)
{
    bool may_bind = !(init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) ||
                    init->send_ops_flags & (IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV);

    if (init->qp_type == IBV_QPT_UD)
        return MLX5_DATAGRAM_HEADER;
    return may_bind ? MLX5_BIND_HEADER : MLX5_PLAIN_HEADER;
}

static int settle_as_mlx5(struct qp_sizes *sizes, const struct ibv_qp_init_attr_ex *init)
{
    struct ibv_qp_cap *cap = &sizes->cap;
    uint32_t header = mlx5_header(init);

    if (cap->max_send_wr) {
        if (check_inline(cap, MLX5_MAX_WQE - header - MLX5_INLINE_HEADER))
            return EINVAL;
        uint32_t data = MAX(cap->max_send_sge * SGE_BYTES, cap->max_inline_data + MLX5_INLINE_HEADER);
        uint32_t wqe = DIV_ROUND_UP(header + data, MLX5_BLOCK) * MLX5_BLOCK;
        if (check_depth(ADAPTER_CONNECTX, "cap.max_send_wr", cap->max_send_wr, MLX5_MAX_RING / wqe))
            return EINVAL;
        uint32_t ring = round_up_power_of_two(cap->max_send_wr * wqe);
        cap->max_send_wr = ring / wqe;
        cap->max_inline_data = wqe - header - MLX5_INLINE_HEADER;
        sizes->ring_bytes += ring;
    } else {
        cap->max_inline_data = 0;
    }
    if (cap->max_recv_wr) {
        cap->max_recv_sge = round_up_power_of_two(cap->max_recv_sge);
        cap->max_recv_wr = MAX(round_up_power_of_two(cap->max_recv_wr), MLX5_BLOCK / (cap->max_recv_sge * SGE_BYTES));
        sizes->ring_bytes += (size_t)cap->max_recv_wr * cap->max_recv_sge * SGE_BYTES;
    }
    return 0;
}

static uint32_t irdma_quanta(uint32_t elements, uint32_t inline_bytes)
{
    if (elements <= 1 && inline_bytes == 0)
        return 1;
    if (elements < 4 && inline_bytes <= IRDMA_SHORT_INLINE)
        return 2;
    return elements < 8 ? 4 : 8;
}

static int settle_irdma_ring(struct qp_sizes *sizes, const char *field, uint32_t *depth, uint32_t quanta,
                             uint32_t reserve)
{
    if (*depth == 0)
        return 0;
    if (check_depth(ADAPTER_E810, field, *depth, (IRDMA_MAX_RING - reserve) / quanta))
        return EINVAL;
    uint32_t ring = MAX(round_up_power_of_two(*depth * quanta + reserve), IRDMA_MIN_DEPTH * quanta);
    *depth = (ring - reserve) / quanta;
    sizes->ring_bytes += (size_t)ring * IRDMA_QUANTUM;
    return 0;
}

/* Immediate data takes an element's place. */
static int settle_as_irdma(struct qp_sizes *sizes)
{
    struct ibv_qp_cap *cap = &sizes->cap;

    return settle_irdma_ring(sizes, "cap.max_send_wr", &cap->max_send_wr,
                             irdma_quanta(cap->max_send_sge + 1, cap->max_inline_data), IRDMA_SEND_RESERVE)
               ?: settle_irdma_ring(sizes, "cap.max_recv_wr", &cap->max_recv_wr, irdma_quanta(cap->max_recv_sge, 0),
                                    IRDMA_RECEIVE_RESERVE);
}

static uint32_t rxe_depth(uint32_t depth)
{
    return round_up_power_of_two(depth + 1) - 1;
}

/* The room for elements can take inline data. */
static void share_inline_room(struct ibv_qp_cap *cap)
{
    cap->max_inline_data = MAX(cap->max_inline_data, cap->max_send_sge * SGE_BYTES);
}

static void settle_as_rxe(struct ibv_qp_cap *cap)
{
    cap->max_send_wr = rxe_depth(cap->max_send_wr);
    cap->max_recv_wr = rxe_depth(cap->max_recv_wr);
    share_inline_room(cap);
    cap->max_send_sge = cap->max_inline_data / SGE_BYTES;
}

/* The least that any ring can take: the requests' elements or inline data. */
static size_t plain_ring_bytes(const struct ibv_qp_cap *cap)
{
    return (size_t)cap->max_send_wr * MAX(cap->max_send_sge * SGE_BYTES, cap->max_inline_data) +
           (size_t)cap->max_recv_wr * cap->max_recv_sge * SGE_BYTES;
}

/* The queues must fit the cards' rings, and pin as much as the largest. But they get no more than was asked for. */
static int settle_as_portable(struct qp_sizes *sizes, const struct ibv_qp_init_attr_ex *init)
{
    struct qp_sizes on_irdma = *sizes, on_mlx5 = *sizes;

    if (settle_as_irdma(&on_irdma) || settle_as_mlx5(&on_mlx5, init))
        return EINVAL;
    sizes->ring_bytes = MAX(on_mlx5.ring_bytes, on_irdma.ring_bytes);
    return 0;
}

int qp_sizes_settle(struct qp_sizes *sizes, const struct ibv_qp_init_attr_ex *init)
{
    enum adapter adapter = settings()->adapter;
    struct ibv_qp_cap *cap = &sizes->cap;

    if (check_max_qp_wr(cap, adapter) || check_elements(cap) ||
        (adapter != ADAPTER_CONNECTX && check_inline(cap, (uint32_t)profile_get(PROFILE_MAX_INLINE))))
        return EINVAL;
    /* As on an adapter, a queue has room for one element. */
    if (cap->max_send_wr)
        cap->max_send_sge = MAX(cap->max_send_sge, 1);
    if (cap->max_recv_wr)
        cap->max_recv_sge = MAX(cap->max_recv_sge, 1);

    sizes->ring_bytes = 0;
    switch (adapter) {
    case ADAPTER_CONNECTX:
        return settle_as_mlx5(sizes, init);
    case ADAPTER_E810:
        return settle_as_irdma(sizes);
    case ADAPTER_RXE:
        settle_as_rxe(cap);
        return 0;
    case ADAPTER_PORTABLE:
        return settle_as_portable(sizes, init);
    default:
        share_inline_room(cap);
        sizes->ring_bytes = plain_ring_bytes(cap);
        return 0;
    }
}

uint32_t srq_depth(uint32_t max_wr)
{
    return settings()->adapter == ADAPTER_RXE ? rxe_depth(max_wr) : max_wr;
}

int rings_pin(size_t *pinned_bytes, size_t bytes, const char *verb)
{
    if (bytes == 0 || !profile_get(PROFILE_RINGS_ARE_PINNED))
        return 0;
    int error = memlock_charge(bytes, verb);
    if (!error)
        *pinned_bytes = bytes;
    return error;
}
