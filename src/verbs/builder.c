/* The ibv_wr_* way of posting. Requests are built in the queue's free slots, and posted together or not at all. */
#include "verbs/adapter.h"
#include "verbs/faults.h"
#include "verbs/qp.h"

#define VERB "ibv_wr_complete"

/* The bits of ibv_qp_create_send_ops_flags follow the opcodes, apart from the two newest. */
static uint64_t flag_of(unsigned opcode)
{
    return 1ULL << (opcode >= WR_FLUSH ? opcode - 3 : opcode);
}

bool builders_supported(const struct qp *qp, uint64_t operations)
{
    for (unsigned opcode = 0; opcode < WR_OPCODE_COUNT; opcode++)
        if (qp_supports(qp, opcode))
            operations &= ~flag_of(opcode);
    return operations == 0;
}

static struct verbs_qp *vqp_of(struct ibv_qp_ex *qp)
{
    return verbs_qp_of(&qp->qp_base);
}

static void start(struct ibv_qp_ex *qp)
{
    struct verbs_qp *vqp = vqp_of(qp);

    pthread_mutex_lock(&vqp->building.lock);
    vqp->building.wqe = NULL;
    vqp->building.count = 0;
    vqp->building.error = 0;
}

static void abort_batch(struct ibv_qp_ex *qp)
{
    pthread_mutex_unlock(&vqp_of(qp)->building.lock);
}

/* A UD request's address comes in a call of its own, which the program may have left out. */
static void check_last(struct verbs_qp *vqp)
{
    const struct send_wqe *wqe = vqp->building.wqe;
    if (!vqp->building.error && wqe && vqp->engine.qp.service == SERVICE_UD && wqe->datagram.path.hop_limit == 0)
        vqp->building.error = refuse(EINVAL, VERB, "a UD request needs ibv_wr_set_ud_addr");
}

static int complete(struct ibv_qp_ex *qp)
{
    DEFER_SIGNALS_SCOPE();
    struct verbs_qp *vqp = vqp_of(qp);

    check_last(vqp);
    lock_take(&vqp->engine.lock);
    int error = vqp->building.error ? vqp->building.error : wqe_check_state(vqp);
    if (!error && faults_strike(vqp->engine.worker, FAULT_FAIL))
        error = fault_in_wr_complete(vqp);
    verbs_qp_post_and_unlock(vqp, error ? 0 : vqp->building.count);
    abort_batch(qp);
    return error;
}

/* The request that setters apply to, or NULL after an error. */
static struct send_wqe *current(struct ibv_qp_ex *qp)
{
    struct verbs_qp *vqp = vqp_of(qp);
    if (!vqp->building.error && !vqp->building.wqe)
        vqp->building.error = refuse(EINVAL, VERB, "data or an address was set before any operation");
    return vqp->building.error ? NULL : vqp->building.wqe;
}

/* Only --check looks at a free slot, so only then does taking one need the QP's lock. */
static int start_request(struct verbs_qp *vqp, unsigned opcode)
{
    if (vqp->diag.checks)
        lock_take(&vqp->engine.lock);
    int error = wqe_start(vqp, vqp->building.count++, opcode, &vqp->building.wqe);
    if (vqp->diag.checks)
        lock_give(&vqp->engine.lock);
    return error;
}

static struct send_wqe *add(struct ibv_qp_ex *qp, unsigned opcode, uint32_t immediate)
{
    struct verbs_qp *vqp = vqp_of(qp);

    check_last(vqp);
    if (!vqp->building.error && !(vqp->building.enabled & flag_of(opcode)))
        vqp->building.error = refuse(EINVAL, VERB, "%s is not in the QP's send_ops_flags", wr_table[opcode].name);
    if (!vqp->building.error)
        vqp->building.error = start_request(vqp, opcode);
    struct send_wqe *wqe = current(qp);
    if (wqe) {
        wqe->wr_id = qp->wr_id;
        wqe->flags = qp->wr_flags & (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
        wqe->immediate = immediate;
    }
    return wqe;
}

static struct send_wqe *add_remote(struct ibv_qp_ex *qp, unsigned opcode, uint32_t rkey, uint64_t address,
                                   uint32_t immediate)
{
    struct send_wqe *wqe = add(qp, opcode, immediate);
    if (wqe) {
        wqe->remote.rkey = rkey;
        wqe->remote.address = address;
    }
    return wqe;
}

static void compare_swap(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, uint64_t compare, uint64_t swap)
{
    struct send_wqe *wqe = add_remote(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address, 0);
    if (wqe) {
        wqe->remote.compare = compare;
        wqe->remote.swap_add = swap;
    }
}

static void fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, uint64_t addend)
{
    struct send_wqe *wqe = add_remote(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address, 0);
    if (wqe)
        wqe->remote.swap_add = addend;
}

static void atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, const void *value)
{
    struct send_wqe *wqe = add_remote(qp, WR_ATOMIC_WRITE, rkey, address, 0);
    if (wqe)
        vqp_of(qp)->building.error = wqe_add_inline(vqp_of(qp), wqe, value, sizeof(uint64_t));
}

static void flush(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, size_t length, uint8_t type, uint8_t level)
{
    struct send_wqe *wqe = add_remote(qp, WR_FLUSH, rkey, address, 0);
    if (!wqe)
        return;
    if (type == 0 || type > (FLUSH_GLOBAL | FLUSH_PERSISTENT) || level > 1)
        vqp_of(qp)->building.error = refuse(EINVAL, VERB, "FLUSH has an unknown type or level");
    wqe->length = (uint32_t)MIN(length, UINT32_MAX);
    wqe->remote.flush = type | (level ? FLUSH_WHOLE_REGION : 0);
}

static void bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
    struct send_wqe *wqe = add(qp, IBV_WR_BIND_MW, 0);
    if (wqe)
        vqp_of(qp)->building.error = wqe_set_bind(wqe, mw, IBV_MW_TYPE_2, rkey, info);
}

static void local_invalidate(struct ibv_qp_ex *qp, uint32_t rkey)
{
    add(qp, IBV_WR_LOCAL_INV, rkey);
}

static void rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
    add_remote(qp, IBV_WR_RDMA_READ, rkey, address, 0);
}

static void rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
    add_remote(qp, IBV_WR_RDMA_WRITE, rkey, address, 0);
}

static void rdma_write_immediate(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, __be32 immediate)
{
    add_remote(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address, immediate);
}

static void send_plain(struct ibv_qp_ex *qp)
{
    add(qp, IBV_WR_SEND, 0);
}

static void send_immediate(struct ibv_qp_ex *qp, __be32 immediate)
{
    add(qp, IBV_WR_SEND_WITH_IMM, immediate);
}

static void send_invalidate(struct ibv_qp_ex *qp, uint32_t rkey)
{
    add(qp, IBV_WR_SEND_WITH_INV, rkey);
}

static void send_segmented(struct ibv_qp_ex *qp, void *header, uint16_t header_size, uint16_t segment_size)
{
    vqp_of(qp)->building.error = refuse(EOPNOTSUPP, VERB, "TSO is not supported");
}

static void set_destination(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qp_number, uint32_t qkey)
{
    struct send_wqe *wqe = current(qp);
    if (wqe && vqp_of(qp)->engine.qp.service == SERVICE_UD)
        vqp_of(qp)->building.error = wqe_set_destination(vqp_of(qp), wqe, ah, qp_number, qkey);
}

static void set_srq_number(struct ibv_qp_ex *qp, uint32_t number)
{
    struct send_wqe *wqe = current(qp);
    if (wqe)
        wqe->srq_number = number;
}

/* The request that takes data, or NULL. Data set on any other is ignored, as on an adapter. */
static struct send_wqe *current_with_data(struct ibv_qp_ex *qp)
{
    struct send_wqe *wqe = current(qp);
    return wqe && wqe->opcode < WR_FLUSH && !(wr_table[wqe->opcode].traits & WR_LOCAL) ? wqe : NULL;
}

static void set_inline_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *list)
{
    struct send_wqe *wqe = current_with_data(qp);
    if (!wqe)
        return;
    if (wr_table[wqe->opcode].traits & WR_SCATTERS)
        vqp_of(qp)->building.error = refuse(EINVAL, VERB, "a READ or atomic cannot be inline");
    wqe->length = wqe->sge_count = 0;
    for (size_t i = 0; i < count && !vqp_of(qp)->building.error; i++)
        vqp_of(qp)->building.error = wqe_add_inline(vqp_of(qp), wqe, list[i].addr, list[i].length);
}

static void set_inline(struct ibv_qp_ex *qp, void *data, size_t length)
{
    set_inline_list(qp, 1, &(struct ibv_data_buf){data, length});
}

static void set_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
    struct send_wqe *wqe = current_with_data(qp);
    if (!wqe)
        return;
    wqe->flags &= ~IBV_SEND_INLINE;
    vqp_of(qp)->building.error = wqe_set_list(vqp_of(qp), wqe, list, count);
}

static void set_element(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length)
{
    set_list(qp, 1, &(struct ibv_sge){address, length, lkey});
}

void builders_install(struct qp_builders *builders)
{
    struct ibv_qp_ex *qp = &builders->known;

    qp->wr_start = start;
    qp->wr_complete = complete;
    qp->wr_abort = abort_batch;
    qp->wr_atomic_cmp_swp = compare_swap;
    qp->wr_atomic_fetch_add = fetch_add;
    qp->wr_atomic_write = atomic_write;
    qp->wr_bind_mw = bind_mw;
    qp->wr_local_inv = local_invalidate;
    qp->wr_rdma_read = rdma_read;
    qp->wr_rdma_write = rdma_write;
    qp->wr_rdma_write_imm = rdma_write_immediate;
    qp->wr_send = send_plain;
    qp->wr_send_imm = send_immediate;
    qp->wr_send_inv = send_invalidate;
    qp->wr_send_tso = send_segmented;
    qp->wr_set_ud_addr = set_destination;
    qp->wr_set_xrc_srqn = set_srq_number;
    qp->wr_set_inline_data = set_inline;
    qp->wr_set_inline_data_list = set_inline_list;
    qp->wr_set_sge = set_element;
    qp->wr_set_sge_list = set_list;
    /* Wherever the headers end, FLUSH follows ATOMIC WRITE. */
    __typeof__(builders->wr_flush) flush_builder = flush;
    memcpy((char *)builders + offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof flush_builder, &flush_builder,
           sizeof flush_builder);
}
