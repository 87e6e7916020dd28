/*
 * Asks a device what differs between adapters, and prints the answer. A refusal prints its errno, and the status is 1.
 *
 *   imitation limits
 *   imitation qp rc|uc|ud SEND_WR RECV_WR SEND_SGE RECV_SGE INLINE [SEND_OPS_FLAGS]
 *   imitation srq WR SGE
 *   imitation depths MAX_RD_ATOMIC MAX_DEST_RD_ATOMIC
 *   imitation rtr|ah GID_INDEX ADDRESS
 *   imitation resolve ADDRESS [SOURCE]
 *   imitation between DEVICE GID_INDEX DEVICE GID_INDEX
 *   imitation assume|ask FEATURE
 */
#include <arpa/inet.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "imitation/features.h"

enum { RESOLVE_TIMEOUT_MS = 300 };

static uint32_t number(const char *text)
{
    return (uint32_t)strtoul(text, NULL, 0);
}

static int print_limits(char **arguments)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_device_attr_ex extended;
    const struct ibv_device_attr *attr = &extended.orig_attr;

    CHECK_OK(ibv_query_device_ex(adapter.context, NULL, &extended));
#define SHOW(structure, field) printf(#field " %llu\n", (unsigned long long)(structure)->field)
    SHOW(attr, vendor_id);
    SHOW(attr, max_qp_wr);
    SHOW(attr, max_sge);
    SHOW(attr, max_cqe);
    SHOW(attr, max_qp_rd_atom);
    SHOW(attr, max_qp_init_rd_atom);
    SHOW(attr, max_mr_size);
    SHOW(attr, max_srq_sge);
    SHOW(attr, max_mcast_qp_attach);
    SHOW(attr, atomic_cap);
    SHOW(&extended, max_dm_size);
    SHOW(&extended.odp_caps, general_caps);
    SHOW(&adapter.port, max_msg_sz);
    SHOW(&adapter.port, gid_tbl_len);
    return 0;
}

static enum ibv_qp_type type_named(const char *name)
{
    if (strcmp(name, "rc") == 0)
        return IBV_QPT_RC;
    return strcmp(name, "uc") == 0 ? IBV_QPT_UC : IBV_QPT_UD;
}

/* The receive queue must hold what was written back, and no more. */
static void check_receive_depth(struct adapter *adapter, struct ibv_qp *qp, uint32_t depth)
{
    struct qp_address self = qp_address(adapter, qp);
    struct ibv_sge sge = region_sge(region_new(adapter->pd, 64, IBV_ACCESS_LOCAL_WRITE), 0, 64);

    qp_raise(qp, qp_attributes(adapter, qp, &self), IBV_QPS_INIT);
    for (uint32_t i = 0; i < depth; i++)
        CHECK_OK(post_receive(qp, i, sge));
    CHECK(post_receive(qp, depth, sge));
}

static int print_qp(char **arguments)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, 1, NULL, NULL, 0));
    struct ibv_qp_init_attr_ex init = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {number(arguments[1]), number(arguments[2]), number(arguments[3]), number(arguments[4]),
                number(arguments[5])},
        .qp_type = type_named(arguments[0]),
        .comp_mask = IBV_QP_INIT_ATTR_PD | (arguments[6] ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .pd = adapter.pd,
        .send_ops_flags = arguments[6] ? number(arguments[6]) : 0,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(adapter.context, &init);
    if (!qp)
        return errno;

    struct ibv_qp_attr attr;
    CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_CAP, &(struct ibv_qp_init_attr){0}));
    CHECK(memcmp(&attr.cap, &init.cap, sizeof attr.cap) == 0);
    check_receive_depth(&adapter, qp, init.cap.max_recv_wr);
    printf("%u %u %u %u %u\n", init.cap.max_send_wr, init.cap.max_recv_wr, init.cap.max_send_sge, init.cap.max_recv_sge,
           init.cap.max_inline_data);
    return 0;
}

static int print_srq(char **arguments)
{
    struct ibv_srq_init_attr init = {.attr = {number(arguments[0]), number(arguments[1]), 0}};

    if (!ibv_create_srq(adapter_open(0).pd, &init))
        return errno;
    printf("%u %u\n", init.attr.max_wr, init.attr.max_sge);
    return 0;
}

static struct ibv_qp *new_qp(const struct adapter *adapter, enum ibv_qp_type type, unsigned depth)
{
    return qp_new(adapter->pd, type, MUST(ibv_create_cq(adapter->context, (int)depth + 1, NULL, NULL, 0)), depth);
}

/* Posts more READs at once than any depth allows. */
static int print_depths(char **arguments)
{
    enum { READS = 300, SIZE = 256 };
    struct adapter adapter = adapter_open(0);
    struct ibv_qp *qp = new_qp(&adapter, IBV_QPT_RC, READS);
    struct qp_address self = qp_address(&adapter, qp);
    struct ibv_qp_attr attr = qp_attributes(&adapter, qp, &self);

    attr.max_rd_atomic = (uint8_t)number(arguments[0]);
    attr.max_dest_rd_atomic = (uint8_t)number(arguments[1]);
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++) {
        int error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | qp_required_mask(IBV_QPT_RC, attr.qp_state));
        if (error)
            return error;
    }
    struct ibv_mr *from = region_new(adapter.pd, (size_t)READS * SIZE, IBV_ACCESS_REMOTE_READ);
    struct ibv_mr *to = region_new(adapter.pd, (size_t)READS * SIZE, IBV_ACCESS_LOCAL_WRITE);
    pattern_fill(from->addr, from->length, 1);
    for (size_t i = 0; i < READS; i++) {
        struct ibv_sge sge = region_sge(to, i * SIZE, SIZE);
        CHECK_OK(post_request(
            qp, make_request(IBV_WR_RDMA_READ, i, &sge, (uintptr_t)region_at(from, i * SIZE), from->rkey)));
    }
    for (size_t i = 0; i < READS; i++)
        if (next_completion(qp->send_cq).status)
            return EREMOTEIO;
    CHECK_PATTERN(to->addr, to->length, 1);
    CHECK_OK(
        ibv_query_qp(qp, &attr, IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC, &(struct ibv_qp_init_attr){0}));
    printf("%u %u\n", attr.max_rd_atomic, attr.max_dest_rd_atomic);
    return 0;
}

static struct qp_address peer_at(const char *address)
{
    struct qp_address peer = {.gid.raw = {[10] = 0xff, 0xff}, .qpn = 99};

    CHECK(inet_pton(AF_INET, address, peer.gid.raw + 12) || inet_pton(AF_INET6, address, peer.gid.raw));
    return peer;
}

static int go_to_rtr(char **arguments)
{
    struct adapter adapter = adapter_open((int)number(arguments[0]));
    struct ibv_qp *qp = new_qp(&adapter, IBV_QPT_RC, 1);
    struct qp_address peer = peer_at(arguments[1]);
    struct ibv_qp_attr attr = qp_attributes(&adapter, qp, &peer);

    qp_raise(qp, attr, IBV_QPS_INIT);
    attr.qp_state = IBV_QPS_RTR;
    int error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | qp_required_mask(IBV_QPT_RC, IBV_QPS_RTR));
    CHECK_EQUAL(qp_state(qp), error ? IBV_QPS_INIT : IBV_QPS_RTR);
    return error;
}

static int create_ah(char **arguments)
{
    struct adapter adapter = adapter_open((int)number(arguments[0]));
    struct qp_address peer = peer_at(arguments[1]);
    struct ibv_ah_attr attr = address_vector(&adapter, &peer);

    return ibv_create_ah(adapter.pd, &attr) ? 0 : errno;
}

static struct sockaddr *socket_address(const char *text)
{
    struct addrinfo *found;

    if (!text)
        return NULL;
    CHECK_OK(getaddrinfo(text, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found));
    return found->ai_addr;
}

/* A second ID is destroyed while it may still be waiting, and must leave no event. */
static int resolve(char **arguments)
{
    struct rdma_event_channel *channel = MUST(rdma_create_event_channel());
    struct rdma_cm_id *ids[2];
    struct rdma_cm_event *event;

    for (size_t i = 0; i < LENGTH_OF(ids); i++) {
        CHECK_OK(rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
        if (rdma_resolve_addr(ids[i], socket_address(arguments[1]), socket_address(arguments[0]), RESOLVE_TIMEOUT_MS))
            return errno;
    }
    CHECK_OK(rdma_destroy_id(ids[0]));
    CHECK_OK(rdma_get_cm_event(channel, &event));
    CHECK(event->id == ids[1]);
    printf("%s ", rdma_event_str(event->event));
    if (!event->status)
        printf("%s\n", ibv_get_device_name(ids[1]->verbs->device));
    return -event->status;
}

static struct adapter open_numbered(const char *device, const char *gid_index)
{
    struct ibv_device **devices = MUST(ibv_get_device_list(NULL));
    struct adapter adapter = {
        .context = MUST(ibv_open_device(devices[number(device)])), .gid_index = (int)number(gid_index), .timeout = 14};

    adapter.pd = MUST(ibv_alloc_pd(adapter.context));
    CHECK_OK(ibv_query_port(adapter.context, 1, &adapter.port));
    CHECK_OK(ibv_query_gid(adapter.context, 1, adapter.gid_index, &adapter.gid));
    return adapter;
}

static void send_both_ways(struct adapter ends[2], enum ibv_qp_type type, size_t size)
{
    struct ibv_qp *qps[2] = {new_qp(&ends[0], type, 1), new_qp(&ends[1], type, 1)};
    struct qp_address addresses[2] = {qp_address(&ends[0], qps[0]), qp_address(&ends[1], qps[1])};
    size_t header = type == IBV_QPT_UD ? GRH_BYTES : 0;

    for (int i = 0; i < 2; i++)
        qp_connect(&ends[i], qps[i], &addresses[!i]);
    for (int i = 0; i < 2; i++) {
        struct ibv_mr *from = region_new(ends[i].pd, size, 0);
        struct ibv_mr *to = region_new(ends[!i].pd, header + size, IBV_ACCESS_LOCAL_WRITE);
        struct ibv_sge sge = region_sge(from, 0, size);
        struct ibv_send_wr request = make_request(IBV_WR_SEND, 1, &sge, 0, 0);
        struct ibv_ah_attr vector = address_vector(&ends[i], &addresses[!i]);

        if (type == IBV_QPT_UD) {
            request.wr.ud.ah = MUST(ibv_create_ah(ends[i].pd, &vector));
            request.wr.ud.remote_qpn = addresses[!i].qpn;
            request.wr.ud.remote_qkey = TEST_QKEY;
        }
        pattern_fill(from->addr, size, i);
        CHECK_OK(post_receive(qps[!i], 2, region_sge(to, 0, to->length)));
        CHECK_OK(post_request(qps[i], request));
        EXPECT_COMPLETION(qps[i]->send_cq, 1, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(qps[!i]->recv_cq, 2, IBV_WC_SUCCESS);
        CHECK_PATTERN(region_at(to, header), size, i);
    }
}

static int send_between(char **arguments)
{
    struct adapter ends[2] = {open_numbered(arguments[0], arguments[1]), open_numbered(arguments[2], arguments[3])};

    send_both_ways(ends, IBV_QPT_RC, 100000);
    send_both_ways(ends, IBV_QPT_UD, 1000);
    return 0;
}

static int assume(char **arguments)
{
    return feature_use(arguments[0], false);
}

static int ask(char **arguments)
{
    return feature_use(arguments[0], true);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        int argument_count;
        int (*run)(char **arguments);
    } commands[] = {
        {"limits", 0, print_limits}, {"qp", 6, print_qp},  {"srq", 2, print_srq},   {"depths", 2, print_depths},
        {"rtr", 2, go_to_rtr},       {"ah", 2, create_ah}, {"resolve", 1, resolve}, {"between", 4, send_between},
        {"assume", 1, assume},       {"ask", 1, ask},
    };

    for (size_t i = 0; i < LENGTH_OF(commands); i++) {
        if (argc < 2 + commands[i].argument_count || strcmp(argv[1], commands[i].name) != 0)
            continue;
        int error = commands[i].run(argv + 2);
        if (error)
            puts(strerrorname_np(error));
        return error != 0;
    }
    FAIL("see the top of this file for the commands");
}
