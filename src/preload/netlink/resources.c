/* What `rdma resource` asks for. An entry has the attributes that Linux gives it. */
#include <errno.h>
#include <stdlib.h>

#include "diag/resources.h"
#include "preload/netlink/nldev.h"

/* An SRQ's entry must fit one message. `rdma` prints fewer still. */
enum { MAX_QPS_OF_SRQ = 256 };

static void put_pd(const struct resource *pd, const struct resources *all, struct reply *reply)
{
    reply_u64(reply, RDMA_NLDEV_ATTR_RES_USECNT, pd->users);
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_CTXN, pd->context);
}

static void put_cq(const struct resource *cq, const struct resources *all, struct reply *reply)
{
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_CQE, cq->cq.entries);
    reply_u64(reply, RDMA_NLDEV_ATTR_RES_USECNT, cq->users);
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_CTXN, cq->context);
}

static void put_qp(const struct resource *qp, const struct resources *all, struct reply *reply)
{
    if (qp->qp.type == IBV_QPT_RC || qp->qp.type == IBV_QPT_UC) {
        reply_u32(reply, RDMA_NLDEV_ATTR_RES_RQPN, qp->qp.peer_number);
        reply_u32(reply, RDMA_NLDEV_ATTR_RES_RQ_PSN, qp->qp.rq_psn);
    }
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_SQ_PSN, qp->qp.sq_psn);
    if (qp->qp.type != IBV_QPT_UD)
        reply_u8(reply, RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE, qp->qp.migration_state);
    reply_u8(reply, RDMA_NLDEV_ATTR_RES_TYPE, qp->qp.type);
    reply_u8(reply, RDMA_NLDEV_ATTR_RES_STATE, qp->qp.state);
    if (qp->qp.type != IBV_QPT_XRC_RECV)
        reply_u32(reply, RDMA_NLDEV_ATTR_RES_PDN, qp->pd);
}

static void put_address(struct reply *reply, uint16_t type, const struct sockaddr_in6 *address)
{
    struct sockaddr_storage storage = {0};

    memcpy(&storage, address, sizeof *address);
    if (storage.ss_family != AF_UNSPEC)
        reply_put(reply, type, &storage, sizeof storage);
}

static void put_cm_id(const struct resource *id, const struct resources *all, struct reply *reply)
{
    if (id->cm_id.qp_number) {
        reply_u32(reply, RDMA_NLDEV_ATTR_RES_LQPN, id->cm_id.qp_number);
        reply_u8(reply, RDMA_NLDEV_ATTR_RES_TYPE, id->cm_id.qp_type);
    }
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_PS, id->cm_id.port_space);
    reply_u8(reply, RDMA_NLDEV_ATTR_RES_STATE, id->cm_id.state);
    put_address(reply, RDMA_NLDEV_ATTR_RES_SRC_ADDR, &id->cm_id.source);
    put_address(reply, RDMA_NLDEV_ATTR_RES_DST_ADDR, &id->cm_id.destination);
}

static void put_mr(const struct resource *mr, const struct resources *all, struct reply *reply)
{
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_RKEY, mr->mr.rkey);
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_LKEY, mr->mr.lkey);
    reply_u64(reply, RDMA_NLDEV_ATTR_RES_MRLEN, mr->mr.length);
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_PDN, mr->pd);
}

static void put_qps_of_srq(const struct resource *srq, const struct resources *all, struct reply *reply)
{
    size_t table = reply_start_nest(reply, RDMA_NLDEV_ATTR_RES_QP);
    unsigned listed = 0;

    for (const struct resource *qp = all->items; qp < all->items + all->count && listed < MAX_QPS_OF_SRQ; qp++) {
        if (qp->kind != RESOURCE_QP || qp->pid != srq->pid || qp->qp.srq != srq->number)
            continue;
        size_t entry = reply_start_nest(reply, RDMA_NLDEV_ATTR_RES_QP_ENTRY);
        reply_u32(reply, RDMA_NLDEV_ATTR_RES_LQPN, qp->number);
        reply_end_nest(reply, entry);
        listed++;
    }
    reply_end_nest(reply, table);
}

static void put_srq(const struct resource *srq, const struct resources *all, struct reply *reply)
{
    reply_u8(reply, RDMA_NLDEV_ATTR_RES_TYPE, srq->srq.type);
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_PDN, srq->pd);
    if (srq->srq.type == IBV_SRQT_XRC)
        reply_u32(reply, RDMA_NLDEV_ATTR_RES_CQN, srq->srq.cq);
    put_qps_of_srq(srq, all, reply);
}

#define FORMAT(name, NAME, NUMBER, put)                                                                                \
    {                                                                                                                  \
        name, RDMA_NLDEV_CMD_RES_##NAME##_GET, RDMA_NLDEV_ATTR_RES_##NAME, RDMA_NLDEV_ATTR_RES_##NAME##_ENTRY,         \
            RDMA_NLDEV_ATTR_RES_##NUMBER, put                                                                          \
    }

static const struct format {
    const char *name;
    uint16_t command, table, entry, number;
    void (*put)(const struct resource *resource, const struct resources *all, struct reply *reply); /* may be NULL */
} formats[RESOURCE_KINDS] = {
    [RESOURCE_PD] = FORMAT("pd", PD, PDN, put_pd),      [RESOURCE_CQ] = FORMAT("cq", CQ, CQN, put_cq),
    [RESOURCE_QP] = FORMAT("qp", QP, LQPN, put_qp),     [RESOURCE_CM_ID] = FORMAT("cm_id", CM_ID, CM_IDN, put_cm_id),
    [RESOURCE_MR] = FORMAT("mr", MR, MRN, put_mr),      [RESOURCE_CONTEXT] = FORMAT("ctx", CTX, CTXN, NULL),
    [RESOURCE_SRQ] = FORMAT("srq", SRQ, SRQN, put_srq),
};

static void put_resource(const struct resource *resource, const struct resources *all, struct reply *reply)
{
    const struct format *format = &formats[resource->kind];

    if (resource->port)
        reply_u32(reply, RDMA_NLDEV_ATTR_PORT_INDEX, resource->port);
    reply_u32(reply, format->number, resource->number);
    reply_u32(reply, RDMA_NLDEV_ATTR_RES_PID, (uint32_t)resource->pid);
    if (format->put)
        format->put(resource, all, reply);
}

static void put_entry(const struct resource *resource, const struct resources *all, struct reply *reply)
{
    size_t entry = reply_start_nest(reply, formats[resource->kind].entry);
    put_resource(resource, all, reply);
    reply_end_nest(reply, entry);
}

/* Each message holds a table of as many entries as fit. A `port` of 0 takes those of any port, or of none. */
static void dump(const struct nlmsghdr *request, const struct device *device, enum resource_kind kind, uint32_t port,
                 const struct resources *all, struct reply *reply)
{
    bool has_port = kind == RESOURCE_QP || kind == RESOURCE_CM_ID;
    size_t table = 0;

    for (const struct resource *resource = all->items; resource < all->items + all->count; resource++) {
        if (resource->kind != kind || (has_port && port && resource->port != port))
            continue;
        if (table) {
            size_t length = reply->length;
            put_entry(resource, all, reply);
            if (reply->length - reply->message <= MAX_MESSAGE_LENGTH) {
                reply_end_nest(reply, table);
                continue;
            }
            reply_truncate(reply, length);
        }
        nldev_start(reply, request, device);
        table = reply_start_nest(reply, formats[kind].table);
        put_entry(resource, all, reply);
        reply_end_nest(reply, table);
    }
}

static int describe_one(const struct nlmsghdr *request, const struct device *device, enum resource_kind kind,
                        const struct resources *all, struct reply *reply)
{
    uint32_t number;

    if (!request_u32(request, formats[kind].number, &number))
        return EINVAL;
    for (const struct resource *resource = all->items; resource < all->items + all->count; resource++) {
        if (resource->kind == kind && resource->number == number) {
            nldev_start(reply, request, device);
            put_resource(resource, all, reply);
            return 0;
        }
    }
    return ENOENT;
}

int nldev_resources(const struct nlmsghdr *request, struct reply *reply)
{
    enum resource_kind kind = 0;
    while (kind < RESOURCE_KINDS && formats[kind].command != RDMA_NL_GET_OP(request->nlmsg_type))
        kind++;
    if (kind == RESOURCE_KINDS)
        return EOPNOTSUPP;

    struct device *device = nldev_device(request);
    uint32_t port = 0;
    if (!device || (request_u32(request, RDMA_NLDEV_ATTR_PORT_INDEX, &port) && port != DEVICE_PORT))
        return EINVAL;

    struct resources all = {0};
    int error = resources_of_fabric(device->label, &all);
    if (!error && request_is_dump(request))
        dump(request, device, kind, port, &all, reply);
    else if (!error)
        error = describe_one(request, device, kind, &all, reply);
    free(all.items);
    return error;
}

int nldev_resource_summary(const struct nlmsghdr *request, struct device *device, struct reply *reply)
{
    struct resources all = {0};
    uint64_t counts[RESOURCE_KINDS] = {0};

    int error = resources_of_fabric(device->label, &all);
    for (size_t i = 0; i < all.count; i++)
        counts[all.items[i].kind]++;
    free(all.items);
    if (error)
        return error;

    nldev_start(reply, request, device);
    size_t table = reply_start_nest(reply, RDMA_NLDEV_ATTR_RES_SUMMARY);
    for (enum resource_kind kind = 0; kind < RESOURCE_KINDS; kind++) {
        size_t entry = reply_start_nest(reply, RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY);
        reply_string(reply, RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, formats[kind].name);
        reply_u64(reply, RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, counts[kind]);
        reply_end_nest(reply, entry);
    }
    reply_end_nest(reply, table);
    return 0;
}
