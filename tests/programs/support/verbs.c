#include "verbs.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

struct adapter adapter_open(int gid_index)
{
    struct ibv_device **devices = MUST(ibv_get_device_list(NULL));
    if (!devices[0])
        FAIL("no RDMA device");
    struct adapter adapter = {.context = MUST(ibv_open_device(devices[0])), .gid_index = gid_index, .timeout = 14};
    const char *timeout = getenv("QP_TIMEOUT");
    if (timeout)
        adapter.timeout = atoi(timeout);
    ibv_free_device_list(devices);
    adapter.pd = MUST(ibv_alloc_pd(adapter.context));
    CHECK_OK(ibv_query_port(adapter.context, 1, &adapter.port));
    CHECK_OK(ibv_query_gid(adapter.context, 1, gid_index, &adapter.gid));
    return adapter;
}

void adapter_close(struct adapter *adapter)
{
    CHECK_OK(ibv_dealloc_pd(adapter->pd));
    CHECK_OK(ibv_close_device(adapter->context));
}

struct ibv_mr *region_new(struct ibv_pd *pd, size_t size, unsigned access)
{
    return MUST(ibv_reg_mr(pd, map_memory(size), size, access));
}

void region_free(struct ibv_mr *mr)
{
    struct ibv_mr old = *mr;
    CHECK_OK(ibv_dereg_mr(mr));
    CHECK_OK(munmap(old.addr, old.length));
}

struct ibv_qp *qp_new(struct ibv_pd *pd, enum ibv_qp_type type, struct ibv_cq *cq, unsigned depth)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = {depth, depth, 4, 4, 64}};
    return MUST(ibv_create_qp(pd, &init));
}

struct ibv_qp *builder_qp_new(struct ibv_pd *pd, struct ibv_cq *cq, unsigned depth, uint64_t operations)
{
    struct ibv_qp_init_attr_ex init = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {depth, depth, 4, 4, 64},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = operations,
    };
    return MUST(ibv_create_qp_ex(pd->context, &init));
}

struct ibv_xrcd *xrcd_open(struct ibv_context *context, int fd, int flags)
{
    struct ibv_xrcd_init_attr init = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    return MUST(ibv_open_xrcd(context, &init));
}

struct ibv_qp *xrc_target_new(struct ibv_xrcd *xrcd)
{
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    return MUST(ibv_create_qp_ex(xrcd->context, &init));
}

static uint32_t first_psn(const struct ibv_qp *qp)
{
    return 0xffffff - qp->qp_num % 16;
}

struct qp_address qp_address(const struct adapter *adapter, const struct ibv_qp *qp)
{
    return (struct qp_address){adapter->gid, qp->qp_num, first_psn(qp), adapter->port.lid};
}

struct ibv_ah_attr address_vector(const struct adapter *adapter, const struct qp_address *peer)
{
    return (struct ibv_ah_attr){
        .grh = {.dgid = peer->gid, .sgid_index = adapter->gid_index, .hop_limit = 64},
        .dlid = peer->lid,
        .is_global = 1,
        .port_num = 1,
    };
}

struct ibv_qp_attr qp_attributes(const struct adapter *adapter, const struct ibv_qp *qp, const struct qp_address *peer)
{
    return (struct ibv_qp_attr){
        .port_num = 1,
        .qp_access_flags = REMOTE_ACCESS,
        .qkey = TEST_QKEY,
        .ah_attr = address_vector(adapter, peer),
        .path_mtu = adapter->port.active_mtu,
        .dest_qp_num = peer->qpn,
        .rq_psn = peer->psn,
        .sq_psn = first_psn(qp),
        .max_dest_rd_atomic = 8,
        .max_rd_atomic = 8,
        .min_rnr_timer = 12,
        .timeout = adapter->timeout,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
}

int qp_required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
    bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    int retries = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

    if (state == IBV_QPS_INIT)
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR)
        return (type == IBV_QPT_UD ? 0 : path) | (responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    return IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0) | (requests ? retries : 0);
}

void qp_raise(struct ibv_qp *qp, struct ibv_qp_attr attributes, enum ibv_qp_state state)
{
    for (attributes.qp_state = qp_state(qp) + 1; attributes.qp_state <= state; attributes.qp_state++)
        CHECK_OK(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | qp_required_mask(qp->qp_type, attributes.qp_state)));
}

void qp_connect(const struct adapter *adapter, struct ibv_qp *qp, const struct qp_address *peer)
{
    qp_raise(qp, qp_attributes(adapter, qp, peer), IBV_QPS_RTS);
}

struct ibv_qp *looped_qp_new(const struct adapter *adapter)
{
    struct ibv_qp *qp = qp_new(adapter->pd, IBV_QPT_RC, MUST(ibv_create_cq(adapter->context, 4, NULL, NULL, 0)), 1);
    struct qp_address self = qp_address(adapter, qp);

    qp_connect(adapter, qp, &self);
    return qp;
}

enum ibv_qp_state qp_state(struct ibv_qp *qp)
{
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr init;
    CHECK_OK(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &init));
    return attributes.qp_state;
}

void qp_move(struct ibv_qp *qp, enum ibv_qp_state state)
{
    CHECK_OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

int post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge)
{
    struct ibv_recv_wr request = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *refused;
    return ibv_post_recv(qp, &request, &refused);
}

int post_srq_receive(struct ibv_srq *srq, uint64_t id, struct ibv_sge sge)
{
    struct ibv_recv_wr request = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *refused;
    return ibv_post_srq_recv(srq, &request, &refused);
}

int post_request(struct ibv_qp *qp, struct ibv_send_wr request)
{
    struct ibv_send_wr *refused;
    return ibv_post_send(qp, &request, &refused);
}

struct ibv_send_wr make_request(enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge *sge, uint64_t address,
                                uint32_t rkey)
{
    struct ibv_send_wr request = {
        .wr_id = id, .opcode = opcode, .sg_list = sge, .num_sge = sge != NULL, .send_flags = IBV_SEND_SIGNALED};
    if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.wr.atomic.remote_addr = address;
        request.wr.atomic.rkey = rkey;
    } else {
        request.wr.rdma.remote_addr = address;
        request.wr.rdma.rkey = rkey;
    }
    return request;
}

int window_bind(struct ibv_qp *qp, struct ibv_mw *window, struct ibv_mw_bind_info range)
{
    if (window->type == IBV_MW_TYPE_1)
        return ibv_bind_mw(qp, window, &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED, .bind_info = range});
    uint32_t rkey = ibv_inc_rkey(window->rkey);
    int result = post_request(qp, (struct ibv_send_wr){.opcode = IBV_WR_BIND_MW,
                                                       .send_flags = IBV_SEND_SIGNALED,
                                                       .bind_mw = {window, rkey, range}});
    window->rkey = rkey;
    return result;
}

struct ibv_wc completion_within(struct ibv_cq *cq, double seconds)
{
    struct ibv_wc completion;
    for (double deadline = now() + seconds; now() < deadline;) {
        int count = ibv_poll_cq(cq, 1, &completion);
        CHECK(count >= 0);
        if (count)
            return completion;
    }
    FAIL("no completion came");
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
    return completion_within(cq, TIMEOUT_SECONDS);
}

struct ibv_wc expect_completion_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
                                   enum ibv_wc_status status)
{
    struct ibv_wc completion = next_completion(cq);
    if (completion.wr_id != id || completion.status != status)
        fail_at(file, line, "request %llu ended with \"%s\"; expected %llu with \"%s\"",
                (unsigned long long)completion.wr_id, ibv_wc_status_str(completion.status), (unsigned long long)id,
                ibv_wc_status_str(status));
    return completion;
}

bool stays_empty(struct ibv_cq *cq, double seconds)
{
    for (double deadline = now() + seconds; now() < deadline; sched_yield())
        if (ibv_poll_cq(cq, 1, &(struct ibv_wc){0}))
            return false;
    return true;
}

struct ibv_cq *next_cq_event(struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq;
    void *context;
    CHECK(readable_within(channel->fd, TIMEOUT_SECONDS * 1000));
    CHECK_OK(ibv_get_cq_event(channel, &cq, &context));
    CHECK(context == cq->cq_context);
    ibv_ack_cq_events(cq, 1);
    return cq;
}

bool readable_within(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

struct ibv_async_event next_event(struct ibv_context *context)
{
    struct ibv_async_event event;
    CHECK(readable_within(context->async_fd, TIMEOUT_SECONDS * 1000));
    CHECK_OK(ibv_get_async_event(context, &event));
    ibv_ack_async_event(&event);
    return event;
}
