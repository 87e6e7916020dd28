/* Listing this process's resources. */
#include "diag/resources.h"

#include <stdlib.h>

#include "ucma/id.h"
#include "verbs/mr.h"
#include "verbs/qp.h"

/* librdmacm cannot use a larger one. */
enum { MAX_ID_HANDLE = 65535 };

/* Linux's enum rdma_cm_state, which is in no header for programs. */
enum {
    RDMA_CM_IDLE = 0,
    RDMA_CM_ADDR_RESOLVED = 2,
    RDMA_CM_ROUTE_RESOLVED = 4,
    RDMA_CM_CONNECT = 5,
    RDMA_CM_DISCONNECT = 6,
    RDMA_CM_ADDR_BOUND = 7,
    RDMA_CM_LISTEN = 8,
};

bool resources_add(struct resources *list, const struct resource *resource)
{
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 1;
        struct resource *items = reallocarray(list->items, capacity, sizeof *items);
        if (!items)
            return false;
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = *resource;
    return true;
}

/*
 * Handles count from 1 in each process, but a device's numbers should differ between processes. Multiplying by the
 * golden ratio starts the ranges of nearby process IDs far apart. `rdma` reads a number as an int.
 */
static uint32_t number_on_device(uint32_t handle)
{
    return ((uint32_t)getpid() * 0x4f1bbcdd + handle) & INT32_MAX;
}

static void describe_qp(struct verbs_qp *vqp, struct resource *resource)
{
    struct ibv_qp_attr attr;

    lock_take(&vqp->engine.lock);
    qp_query(&vqp->engine.qp, &attr);
    lock_give(&vqp->engine.lock);
    resource->kind = RESOURCE_QP;
    resource->number = vqp->engine.qp.number;
    resource->port = attr.port_num;
    resource->pd = number_on_device(vqp->engine.qp.pd);
    resource->qp.type = (uint8_t)vqp->engine.qp.type;
    resource->qp.state = (uint8_t)attr.qp_state;
    resource->qp.migration_state = (uint8_t)attr.path_mig_state;
    resource->qp.peer_number = attr.dest_qp_num;
    resource->qp.sq_psn = attr.sq_psn;
    resource->qp.rq_psn = attr.rq_psn;
    resource->qp.srq = vqp->srq ? number_on_device(vqp->srq->object.handle) : NO_RESOURCE;
}

static void describe_srq(const struct srq *srq, struct resource *resource)
{
    resource->kind = RESOURCE_SRQ;
    resource->number = number_on_device(srq->object.handle);
    resource->pd = number_on_device(srq->pd);
    resource->srq.type = srq->xrcd ? IBV_SRQT_XRC : IBV_SRQT_BASIC;
    resource->srq.cq = srq->cq ? number_on_device(srq->cq->object.handle) : NO_RESOURCE;
}

static void describe_cq(const struct cq *cq, struct resource *resource)
{
    resource->kind = RESOURCE_CQ;
    resource->number = number_on_device(cq->object.handle);
    resource->cq.entries = (uint32_t)cq->ibv.cqe;
}

static void describe_mr(const struct mr *region, struct resource *resource)
{
    resource->kind = RESOURCE_MR;
    resource->number = number_on_device(region->object.handle);
    resource->pd = number_on_device(region->key->grant.pd);
    resource->mr.lkey = region->ibv.lkey;
    resource->mr.rkey = region->ibv.rkey;
    resource->mr.length = region->ibv.length;
}

/* False for an object that Linux does not track, and for a QP that is still the parent process's. */
static bool describe_object(struct object *object, struct resource *resource)
{
    switch (object->class->kind) {
    case OBJECT_PD:
        resource->kind = RESOURCE_PD;
        resource->number = number_on_device(CONTAINER_OF(object, struct pd, object)->id);
        return true;
    case OBJECT_CQ:
        describe_cq(CONTAINER_OF(object, struct cq, object), resource);
        return true;
    case OBJECT_MR:
        describe_mr(CONTAINER_OF(object, struct mr, object), resource);
        return true;
    case OBJECT_SRQ:
        describe_srq(CONTAINER_OF(object, struct srq, object), resource);
        return true;
    case OBJECT_QP:
        if (CONTAINER_OF(object, struct verbs_qp, object)->inherited)
            return false;
        describe_qp(CONTAINER_OF(object, struct verbs_qp, object), resource);
        return true;
    default:
        return false;
    }
}

/* A context has no handle, but it has a descriptor of its own. */
static bool add_context(struct context *context, struct resources *list)
{
    uint32_t number = number_on_device((uint32_t)context->verbs.context.async_fd);

    if (!resources_add(list, &(struct resource){.kind = RESOURCE_CONTEXT, .number = number}))
        return false;
    LIST_EACH (struct object, object, &context->objects, node) {
        struct resource resource = {.context = number, .users = object->users};
        if (describe_object(object, &resource) && !resources_add(list, &resource))
            return false;
    }
    return true;
}

static uint8_t state_of_id(const struct cm_id *id)
{
    switch (id->state) {
    case ID_BOUND:
        return RDMA_CM_ADDR_BOUND;
    case ID_ADDRESS_RESOLVED:
        return RDMA_CM_ADDR_RESOLVED;
    case ID_ROUTE_RESOLVED:
        return RDMA_CM_ROUTE_RESOLVED;
    case ID_LISTENING:
        return RDMA_CM_LISTEN;
    case ID_CONNECTING:
        return id->connection && id->connection->was_disconnected ? RDMA_CM_DISCONNECT : RDMA_CM_CONNECT;
    default:
        return RDMA_CM_IDLE;
    }
}

static bool add_id(const struct cm_id *id, struct resources *list)
{
    struct resource resource = {
        .kind = RESOURCE_CM_ID,
        .number = number_on_device(id->handle),
        .port = id->device ? DEVICE_PORT : 0,
        .cm_id = {.source = id->source.ipv6,
                  .destination = id->destination.ipv6,
                  .qp_number = id->connection ? cm_local_qpn(id->connection) : 0,
                  .port_space = id->space,
                  .qp_type = id->qp_type,
                  .state = state_of_id(id)},
    };
    return resources_add(list, &resource);
}

bool resources_of_process(struct device *device, struct resources *list)
{
    LIST_EACH (struct context, context, &device->contexts, node)
        if (!add_context(context, list))
            return false;
    for (uint32_t handle = 1; handle <= MAX_ID_HANDLE; handle++) {
        const struct cm_id *id = id_find(handle);
        if (!id)
            continue;
        /* A listener on the wildcard address is on every device. */
        bool is_on_device = id->device ? id->device == device : id->state == ID_LISTENING;
        if (is_on_device && !add_id(id, list))
            return false;
    }
    return true;
}
