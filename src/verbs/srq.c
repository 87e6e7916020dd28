#include "verbs/srq.h"

#include "diag/check/check.h"
#include "os/sys.h"
#include "verbs/adapter.h"
#include "verbs/mr.h"
#include "verbs/pinning.h"
#include "verbs/profile.h"
#include "verbs/qp_sizes.h"

/* Changed only with both the control lock and the worker's. */
static struct table xrc_queues;

static int destroy(struct object *object)
{
    return device_destroy_srq(&CONTAINER_OF(object, struct srq, object)->ibv);
}

static void inherit(struct object *object)
{
    struct srq *srq = CONTAINER_OF(object, struct srq, object);
    lock_reset(&srq->lock);
    srq->async_events.acknowledged = srq->async_events.delivered;
}

static const struct object_class srq_class = {"shared receive queue", OBJECT_SRQ, LIMIT_SRQ, destroy, inherit};

struct srq *srq_find(const struct xrcd *xrcd, uint32_t number)
{
    struct srq *srq = TABLE_FIND(&xrc_queues, number, struct srq, number);
    return srq && srq->xrcd->id == xrcd->id ? srq : NULL;
}

/* Moves the receives to a new ring. */
static int resize(struct srq *srq, uint32_t max_wr, uint32_t max_sge)
{
    struct receive_queue queue;
    struct queue_memory memory;

    if (!queue_memory_alloc(&memory, pd_of(srq->ibv.pd), receive_queue_layout(&queue, max_wr, max_sge)))
        return ENOMEM;
    queue.ring.entries = memory.bytes;
    lock_take(&srq->lock);
    bool fits = receive_queue_count(&srq->queue) <= max_wr;
    if (fits) {
        struct queue_memory old = srq->memory;
        while (receive_queue_take(&srq->queue, ring_entry(&queue.ring, queue.posted)))
            queue.posted++;
        srq->queue = queue;
        srq->memory = memory;
        memory = old;
    }
    lock_give(&srq->lock);
    queue_memory_free(&memory);
    return fits ? 0 : refuse(EINVAL, "ibv_modify_srq", "more than %u receives are posted", max_wr);
}

static int check_attributes(struct ibv_context *context, const struct ibv_srq_init_attr_ex *init, bool is_xrc)
{
    const char *verb = "ibv_create_srq";
    uint32_t needed = IBV_SRQ_INIT_ATTR_PD | (is_xrc ? IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ : 0);

    if (profile_require(verb, PROFILE_SRQ))
        return errno;
    if (init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE && init->srq_type > IBV_SRQT_XRC)
        return refuse(EOPNOTSUPP, verb, "tag matching is not supported");
    if (needed & ~init->comp_mask || init->comp_mask >= IBV_SRQ_INIT_ATTR_RESERVED || !init->pd ||
        (is_xrc && !(init->xrcd && init->cq)))
        return refuse(EINVAL, verb, "it needs a pd, and for XRC an xrcd and a cq, each named in comp_mask");
    if (object_check(init->pd, OBJECT_PD, verb))
        return errno;
    if (init->pd->context != context)
        return refuse(EINVAL, verb, "pd is of another context");
    if (is_xrc && (object_check(init->xrcd, OBJECT_XRCD, verb) || object_check(init->cq, OBJECT_CQ, verb)))
        return errno;
    if (init->attr.max_wr == 0)
        return refuse(EINVAL, verb, "max_wr is 0");
    return profile_check_limit(verb, "max_wr", init->attr.max_wr, PROFILE_MAX_SRQ_WR)
               ?: profile_check_limit(verb, "max_sge", init->attr.max_sge, PROFILE_MAX_SRQ_SGE);
}

static void join_xrcd(struct srq *srq, const struct ibv_srq_init_attr_ex *init)
{
    uint64_t state = sys_random(); /* the same every time, where getrandom is refused */
    uint32_t number;

    srq->xrcd = xrcd_of(init->xrcd);
    srq->xrcd->object.users++;
    srq->cq = cq_of(init->cq);
    srq->cq->object.users++;
    do
        number = random_next(&state) & QPN_MASK;
    while (number == 0 || table_find(&xrc_queues, number));
    worker_lock(adapter_worker());
    table_insert(&xrc_queues, &srq->number, number);
    worker_unlock(adapter_worker());
}

struct ibv_srq *srq_create_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *init)
{
    CONTROL_SCOPE();
    bool is_xrc = init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE && init->srq_type == IBV_SRQT_XRC;

    struct srq *srq = check_attributes(context, init, is_xrc) ? NULL : OBJECT_NEW(struct srq, &srq_class, context);
    if (!srq)
        return NULL;
    srq->ibv = (struct ibv_srq){
        .context = context, .srq_context = init->srq_context, .pd = init->pd, .handle = srq->object.handle};
    init->attr.max_wr = srq_depth(init->attr.max_wr);
    init->attr.max_sge = MAX(init->attr.max_sge, 1);
    size_t ring_bytes = (size_t)init->attr.max_wr * init->attr.max_sge * sizeof(struct ibv_sge);
    if (rings_pin(&srq->pinned_bytes, ring_bytes, "ibv_create_srq") ||
        resize(srq, init->attr.max_wr, init->attr.max_sge)) {
        memlock_release(srq->pinned_bytes);
        OBJECT_DELETE(srq);
        return NULL;
    }
    srq->pd = pd_of(init->pd)->id;
    srq->async_events.element = &srq->ibv;
    if (settings()->check && mr_keys())
        srq->checks = checks_for_srq(mr_keys(), srq->pd, &srq->object.users);
    pd_of(init->pd)->object.users++;
    if (is_xrc)
        join_xrcd(srq, init);
    return &srq->ibv;
}

struct ibv_srq *device_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    struct ibv_srq_init_attr_ex extended = {
        .srq_context = init->srq_context, .attr = init->attr, .comp_mask = IBV_SRQ_INIT_ATTR_PD, .pd = pd};
    struct ibv_srq *srq = srq_create_ex(pd->context, &extended);
    init->attr = extended.attr;
    return srq;
}

int srq_get_number(struct ibv_srq *ibv, uint32_t *number)
{
    if (object_check(ibv, OBJECT_SRQ, "ibv_get_srq_num"))
        return errno;
    if (!srq_of(ibv)->xrcd)
        return refuse(EOPNOTSUPP, "ibv_get_srq_num", "only an XRC SRQ has a number");
    *number = (uint32_t)srq_of(ibv)->number.key;
    return 0;
}

int device_modify_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr, int mask)
{
    CONTROL_SCOPE();
    if (object_check(ibv, OBJECT_SRQ, "ibv_modify_srq"))
        return errno;
    struct srq *srq = srq_of(ibv);
    uint32_t max_wr = mask & IBV_SRQ_MAX_WR ? attr->max_wr : srq->queue.ring.max_wr;

    if (mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT))
        return refuse(EINVAL, "ibv_modify_srq", "srq_attr_mask %#x has unknown bits", mask);
    if (max_wr == 0)
        return refuse(EINVAL, "ibv_modify_srq", "max_wr is 0");
    if (mask & IBV_SRQ_MAX_WR && profile_check_limit("ibv_modify_srq", "max_wr", max_wr, PROFILE_MAX_SRQ_WR))
        return EINVAL;
    if (mask & IBV_SRQ_LIMIT && attr->srq_limit > max_wr)
        return refuse(EINVAL, "ibv_modify_srq", "srq_limit is %u, but the queue holds %u", attr->srq_limit, max_wr);
    int error = mask & IBV_SRQ_MAX_WR ? resize(srq, srq_depth(max_wr), srq->queue.ring.max_sge) : 0;
    if (!error && mask & IBV_SRQ_LIMIT) {
        lock_take(&srq->lock);
        srq->limit = attr->srq_limit;
        lock_give(&srq->lock);
    }
    return error;
}

int device_query_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr)
{
    struct srq *srq = srq_of(ibv);

    if (object_check(ibv, OBJECT_SRQ, "ibv_query_srq"))
        return errno;
    lock_take(&srq->lock);
    *attr = (struct ibv_srq_attr){srq->queue.ring.max_wr, srq->queue.ring.max_sge, srq->limit};
    lock_give(&srq->lock);
    return 0;
}

static int withdraw(struct srq *srq)
{
    CONTROL_SCOPE();
    if (object_check_unused(&srq->object, "ibv_destroy_srq"))
        return EBUSY;
    worker_lock(adapter_worker());
    table_remove(&xrc_queues, &srq->number);
    worker_unlock(adapter_worker());
    return 0;
}

int device_destroy_srq(struct ibv_srq *ibv)
{
    struct srq *srq = srq_of(ibv);

    if (object_check(ibv, OBJECT_SRQ, "ibv_destroy_srq"))
        return errno;
    if (withdraw(srq))
        return EBUSY;
    event_source_retire(&srq->object.context->async, &srq->async_events, !srq->object.context->closing);

    CONTROL_SCOPE();
    checks_free(srq->checks);
    memlock_release(srq->pinned_bytes);
    queue_memory_free(&srq->memory);
    pd_of(ibv->pd)->object.users--;
    if (srq->xrcd) {
        srq->xrcd->object.users--;
        srq->cq->object.users--;
    }
    OBJECT_DELETE(srq);
    return 0;
}

int srq_post(struct ibv_srq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct srq *srq = srq_of(ibv);
    const struct ibv_recv_wr *first = wr;
    int error = 0;

    lock_take(&srq->lock);
    while (wr && !(error = receive_queue_post(&srq->queue, wr)))
        wr = wr->next;
    if (srq->checks)
        check_receives(srq->checks, first, wr);
    struct ring_layout ring = srq->queue.ring;
    lock_give(&srq->lock);
    if (!error)
        return 0;
    if (bad_wr)
        *bad_wr = wr;
    if (error == ENOMEM)
        return refuse_harmless(error, "ibv_post_srq_recv", "the queue is full (max_wr is %u)", ring.max_wr);
    return refuse(error, "ibv_post_srq_recv", "num_sge is %d, but max_sge is %u", wr->num_sge, ring.max_sge);
}

bool srq_take(struct srq *srq, struct receive_wqe *out)
{
    lock_take(&srq->lock);
    bool taken = receive_queue_take(&srq->queue, out);
    bool reached = taken && receive_queue_count(&srq->queue) < srq->limit;
    if (reached)
        srq->limit = 0;
    if (srq->checks && taken)
        check_receive_taken(srq->checks);
    lock_give(&srq->lock);
    if (reached)
        event_raise(&srq->object.context->async, &srq->async_events, IBV_EVENT_SRQ_LIMIT_REACHED);
    return taken;
}

bool srq_is_empty(struct srq *srq)
{
    lock_take(&srq->lock);
    bool empty = receive_queue_count(&srq->queue) == 0;
    lock_give(&srq->lock);
    return empty;
}
