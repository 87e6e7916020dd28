#include "verbs/resources.h"

#include <unistd.h>

#include "verbs/mr.h"
#include "verbs/qp.h"

static resource_lister *list_ids;

/*
 * Handles count from 1 in each process, but a device's numbers should differ between processes. Multiplying by the
 * golden ratio starts the ranges of nearby process IDs far apart. `rdma` reads a number as an int.
 */
uint32_t resource_number(uint32_t handle)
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
    resource->pd = resource_number(vqp->engine.qp.pd);
    resource->qp.type = (uint8_t)vqp->engine.qp.type;
    resource->qp.state = (uint8_t)attr.qp_state;
    resource->qp.migration_state = (uint8_t)attr.path_mig_state;
    resource->qp.peer_number = attr.dest_qp_num;
    resource->qp.sq_psn = attr.sq_psn;
    resource->qp.rq_psn = attr.rq_psn;
    resource->qp.srq = vqp->srq ? resource_number(vqp->srq->object.handle) : NO_RESOURCE;
}

static void describe_srq(const struct srq *srq, struct resource *resource)
{
    resource->kind = RESOURCE_SRQ;
    resource->number = resource_number(srq->object.handle);
    resource->pd = resource_number(srq->pd);
    resource->srq.type = srq->xrcd ? IBV_SRQT_XRC : IBV_SRQT_BASIC;
    resource->srq.cq = srq->cq ? resource_number(srq->cq->object.handle) : NO_RESOURCE;
}

static void describe_cq(const struct cq *cq, struct resource *resource)
{
    resource->kind = RESOURCE_CQ;
    resource->number = resource_number(cq->object.handle);
    resource->cq.entries = (uint32_t)cq->ibv.cqe;
}

static void describe_mr(const struct mr *mr, struct resource *resource)
{
    resource->kind = RESOURCE_MR;
    resource->number = resource_number(mr->object.handle);
    resource->pd = resource_number(mr->key->grant.pd);
    resource->mr.lkey = mr->ibv.lkey;
    resource->mr.rkey = mr->ibv.rkey;
    resource->mr.length = mr->ibv.length;
}

/* False for an object that Linux does not track, and for a QP that is still the parent process's. */
static bool describe_object(struct object *object, struct resource *resource)
{
    switch (object->class->kind) {
    case OBJECT_PD:
        resource->kind = RESOURCE_PD;
        resource->number = resource_number(CONTAINER_OF(object, struct pd, object)->id);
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
    uint32_t number = resource_number((uint32_t)context->verbs.context.async_fd);

    if (!resources_add(list, &(struct resource){.kind = RESOURCE_CONTEXT, .number = number}))
        return false;
    LIST_EACH (struct object, object, &context->objects, node) {
        struct resource resource = {.context = number, .users = object->users};
        if (describe_object(object, &resource) && !resources_add(list, &resource))
            return false;
    }
    return true;
}

bool resources_of_device(struct device *device, struct resources *list)
{
    LIST_EACH (struct context, context, &device->contexts, node)
        if (!add_context(context, list))
            return false;
    return !list_ids || list_ids(device, list);
}

void resources_set_id_lister(resource_lister *lister)
{
    list_ids = lister;
}
