/* Creating and destroying QPs. */
#include "verbs/qp.h"

#include "diag/check/check.h"
#include "diag/observe.h"
#include "engine/engine.h"
#include "link/counters.h"
#include "os/clock.h"
#include "verbs/mr.h"
#include "verbs/multicast.h"

#define VERB "ibv_create_qp"

/* A further handle of an XRC target. */
struct opened_handle {
    struct ibv_qp ibv;
    struct object object;
    struct queue_pair *pair;
};

static int destroy_pair(struct object *object)
{
    struct queue_pair *pair = CONTAINER_OF(object, struct queue_pair, object);
    multicast_detach_all(pair);
    return device_destroy_qp(&pair->ibv);
}

static int destroy_handle(struct object *object)
{
    return device_destroy_qp(&CONTAINER_OF(object, struct opened_handle, object)->ibv);
}

/* The child's copy can only be queried and destroyed. The engine has forgotten it. */
static void inherit(struct object *object)
{
    struct queue_pair *pair = CONTAINER_OF(object, struct queue_pair, object);

    lock_reset(&pair->lock);
    pthread_mutex_init(&pair->building.lock, NULL);
    pair->inherited = true;
    pair->groups = 0;
    pair->qp.state = IBV_QPS_ERR;
    pair->async_events.acknowledged = pair->async_events.delivered;
    memset(pair->counters, 0, sizeof pair->counters);
}

static const struct object_class pair_class = {"QP", OBJECT_QP, LIMIT_QP, destroy_pair, inherit};
static const struct object_class handle_class = {"QP handle", OBJECT_QP_HANDLE, LIMIT_OTHER, destroy_handle, NULL};

static bool sends(enum ibv_qp_type type)
{
    return type != IBV_QPT_XRC_RECV;
}

static bool receives(enum ibv_qp_type type)
{
    return type != IBV_QPT_XRC_RECV && type != IBV_QPT_XRC_SEND;
}

/* An XRC target has no use for a PD, but librdmacm reads back the one that it gave. */
static struct domain *domain_used_by(const struct queue_pair *pair)
{
    return sends(pair->ibv.qp_type) ? domain_of(pair->ibv.pd) : NULL;
}

/* `field` names the member of the attributes that holds the object. */
static int check_member(struct ibv_context *context, const void *ibv, enum object_kind kind, const char *field)
{
    if (!ibv)
        return refuse(EINVAL, VERB, "%s is missing", field);
    if (object_check(ibv, kind, VERB))
        return errno;
    if (object_find(ibv)->context != context_of(context))
        return refuse(EINVAL, VERB, "%s is of another context", field);
    return 0;
}

static int check_objects(struct ibv_context *context, const struct ibv_qp_init_attr_ex *init)
{
    enum ibv_qp_type type = init->qp_type;
    const uint32_t known =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;

    if (type != IBV_QPT_RC && type != IBV_QPT_UC && type != IBV_QPT_UD && receives(type))
        return refuse(type == IBV_QPT_RAW_PACKET || type == IBV_QPT_DRIVER ? EOPNOTSUPP : EINVAL, VERB,
                      "qp_type %d is not RC, UC, UD or XRC", type);
    if (init->comp_mask & ~known)
        return refuse(EOPNOTSUPP, VERB, "comp_mask %#x is not supported", init->comp_mask & ~known);
    if (init->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS && init->create_flags)
        return refuse(EOPNOTSUPP, VERB, "create_flags %#x are not supported", init->create_flags);
    if (!sends(type))
        return init->comp_mask & IBV_QP_INIT_ATTR_XRCD && init->xrcd
                   ? object_check(init->xrcd, OBJECT_XRCD, VERB)
                   : refuse(EINVAL, VERB, "an XRC target needs an xrcd");
    if (check_member(context, init->comp_mask & IBV_QP_INIT_ATTR_PD ? init->pd : NULL, OBJECT_PD, "pd") ||
        check_member(context, init->send_cq, OBJECT_CQ, "send_cq"))
        return errno;
    if (!receives(type))
        return 0;
    if (check_member(context, init->recv_cq, OBJECT_CQ, "recv_cq") ||
        (init->srq && check_member(context, init->srq, OBJECT_SRQ, "srq")))
        return errno;
    if (init->srq && srq_of(init->srq)->xrc_domain)
        return refuse(EINVAL, VERB, "srq is for XRC");
    return 0;
}

/* Leaves out the queues that the QP does not have, whose sizes are ignored. */
static int settle_sizes(struct ibv_qp_cap *cap, const struct ibv_qp_init_attr_ex *init)
{
    *cap = sends(init->qp_type) ? init->cap : (struct ibv_qp_cap){0};
    if (!receives(init->qp_type) || init->srq)
        cap->max_recv_wr = cap->max_recv_sge = 0;
    if (check_limit(VERB, "cap.max_send_wr", cap->max_send_wr, "max_qp_wr", LIMIT_QP_WR) ||
        check_limit(VERB, "cap.max_recv_wr", cap->max_recv_wr, "max_qp_wr", LIMIT_QP_WR) ||
        check_limit(VERB, "cap.max_send_sge", cap->max_send_sge, "max_sge", MAX_SGE) ||
        check_limit(VERB, "cap.max_recv_sge", cap->max_recv_sge, "max_sge", MAX_SGE))
        return EINVAL;
    if (cap->max_inline_data > LIMIT_INLINE)
        return refuse_probe(EINVAL, VERB, "cap.max_inline_data is %u, but may be at most %d", cap->max_inline_data,
                            LIMIT_INLINE);
    /* As on an adapter, a queue has room for one element, and the room for elements can take inline data. */
    cap->max_send_sge = MAX(cap->max_send_sge, cap->max_send_wr > 0);
    cap->max_recv_sge = MAX(cap->max_recv_sge, cap->max_recv_wr > 0);
    cap->max_inline_data = MAX(cap->max_inline_data, cap->max_send_sge * (uint32_t)sizeof(struct ibv_sge));
    return 0;
}

static void count_uses(struct queue_pair *pair, int change)
{
    struct object *used[] = {
        domain_used_by(pair) ? &domain_used_by(pair)->object : NULL, pair->send_cq ? &pair->send_cq->object : NULL,
        pair->receive_cq ? &pair->receive_cq->object : NULL,         pair->srq ? &pair->srq->object : NULL,
        pair->xrc_domain ? &pair->xrc_domain->object : NULL,
    };
    for (size_t i = 0; i < ARRAY_SIZE(used); i++)
        if (used[i])
            used[i]->users += (uint32_t)change;
}

static void connect_objects(struct queue_pair *pair, struct ibv_context *context,
                            const struct ibv_qp_init_attr_ex *init)
{
    enum ibv_qp_type type = init->qp_type;

    pair->ibv = (struct ibv_qp){.context = context,
                                .qp_context = init->qp_context,
                                .pd = init->comp_mask & IBV_QP_INIT_ATTR_PD ? init->pd : NULL,
                                .send_cq = sends(type) ? init->send_cq : NULL,
                                .recv_cq = receives(type) ? init->recv_cq : NULL,
                                .srq = receives(type) ? init->srq : NULL,
                                .handle = pair->object.handle,
                                .qp_type = type};
    pair->device = context_of(context)->device;
    pair->send_cq = pair->ibv.send_cq ? cq_of(pair->ibv.send_cq) : NULL;
    pair->receive_cq = pair->ibv.recv_cq ? cq_of(pair->ibv.recv_cq) : NULL;
    pair->srq = pair->ibv.srq ? srq_of(pair->ibv.srq) : NULL;
    pair->xrc_domain = sends(type) ? NULL : xrc_domain_of(init->xrcd);
    pair->async_events.element = &pair->ibv;
    pair->route.lane = pair->send_cq ? pair->send_cq->lane : 0;
    count_uses(pair, 1);
}

static int set_up(struct queue_pair *pair, const struct ibv_qp_init_attr_ex *init, const struct ibv_qp_cap *cap)
{
    struct qp *qp = &pair->qp;
    struct domain *domain = domain_used_by(pair);

    if (!(qp->keys = region_keys()) ||
        !queue_memory_alloc(&pair->send_memory, domain,
                            send_queue_layout(&qp->sq, cap->max_send_wr, cap->max_send_sge, cap->max_inline_data)) ||
        !queue_memory_alloc(&pair->receive_memory, domain,
                            receive_queue_layout(&qp->rq, cap->max_recv_wr, cap->max_recv_sge)))
        return ENOMEM;
    qp->sq.ring.entries = pair->send_memory.bytes;
    qp->rq.ring.entries = pair->receive_memory.bytes;
    qp->ops = observe_operations();
    qp->pd = domain ? domain->id : 0;
    qp->type = init->qp_type;
    qp->signal_all = init->sq_sig_all;
    qp->shares_receives = pair->srq;
    qp->mtu = device_mtu(pair->device);
    qp_reset(qp);
    pair->observed = observe_is_on();
    pair->checks = checks_new(pair, NULL);

    if (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        if (!builders_supported(qp, init->send_ops_flags))
            return refuse(EOPNOTSUPP, VERB, "send_ops_flags has an operation that this type of QP does not");
        pair->building.extended = true;
        pair->building.enabled = init->send_ops_flags;
        builders_install(&pair->builders);
    }
    return engine_add_qp(pair);
}

static void release(struct queue_pair *pair)
{
    checks_free(pair->checks);
    queue_memory_free(&pair->send_memory);
    queue_memory_free(&pair->receive_memory);
    count_uses(pair, -1);
    for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
        counter_add(pair->device->index, counter, pair->counters[counter]);
    OBJECT_DELETE(pair);
}

struct ibv_qp *queue_pair_create_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
    CONTROL_SCOPE();
    struct ibv_qp_cap cap;

    if (check_objects(context, init) || settle_sizes(&cap, init) || (errno = device_start(context_of(context)->device)))
        return NULL;
    struct queue_pair *pair = OBJECT_NEW(struct queue_pair, &pair_class, context);
    if (!pair)
        return NULL;
    connect_objects(pair, context, init);
    int error = set_up(pair, init, &cap);
    if (error) {
        release(pair);
        errno = error;
        return NULL;
    }
    init->cap = cap;
    return &pair->ibv;
}

struct ibv_qp *device_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    struct ibv_qp_init_attr_ex extended = {.qp_context = init->qp_context,
                                           .send_cq = init->send_cq,
                                           .recv_cq = init->recv_cq,
                                           .srq = init->srq,
                                           .cap = init->cap,
                                           .qp_type = init->qp_type,
                                           .sq_sig_all = init->sq_sig_all,
                                           .comp_mask = IBV_QP_INIT_ATTR_PD,
                                           .pd = pd};
    struct ibv_qp *qp = queue_pair_create_ex(pd->context, &extended);
    init->cap = extended.cap;
    return qp;
}

struct ibv_qp *queue_pair_open(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    CONTROL_SCOPE();
    const uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;

    if (needed & ~attr->comp_mask || attr->comp_mask >= IBV_QP_OPEN_ATTR_RESERVED || !attr->xrcd ||
        sends(attr->qp_type))
        return REFUSE_NULL(EINVAL, "ibv_open_qp", "it needs the number, xrcd and type of an XRC target");
    if (object_check(attr->xrcd, OBJECT_XRCD, "ibv_open_qp"))
        return NULL;
    struct queue_pair *pair = engine_find_qp(attr->qp_num);
    if (!pair || !pair->xrc_domain || pair->xrc_domain->id != xrc_domain_of(attr->xrcd)->id)
        return REFUSE_NULL(EINVAL, "ibv_open_qp", "this process has no XRC target %#x in that domain", attr->qp_num);
    struct opened_handle *handle = OBJECT_NEW(struct opened_handle, &handle_class, context);
    if (!handle)
        return NULL;
    handle->ibv = (struct ibv_qp){.context = context,
                                  .qp_context = attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL,
                                  .handle = handle->object.handle,
                                  .qp_num = attr->qp_num,
                                  .state = pair->ibv.state,
                                  .qp_type = attr->qp_type};
    handle->pair = pair;
    pair->object.users++;
    return &handle->ibv;
}

struct queue_pair *queue_pair_resolve(struct ibv_qp *qp)
{
    /* Only XRC targets are opened, and they take no posts. So the data path never pays for the look-up. */
    if (qp->qp_type != IBV_QPT_XRC_RECV)
        return queue_pair_of(qp);
    const struct object *object = object_find(qp);
    if (object && object->class == &handle_class)
        return CONTAINER_OF(qp, struct opened_handle, ibv)->pair;
    return queue_pair_of(qp);
}

struct ibv_qp_ex *device_qp_to_qp_ex(struct ibv_qp *qp)
{
    struct queue_pair *pair = queue_pair_resolve(qp);
    return qp == &pair->ibv && pair->building.extended ? &pair->builders.known : NULL;
}

uint64_t queue_pair_counter(struct queue_pair *pair, enum counter counter)
{
    /* A signal handler that exits may have interrupted the lock's holder. */
    struct timespec limit = clock_timespec(clock_read(CLOCK_REALTIME) + MILLISECONDS(10));
    bool locked = lock_take_until(&pair->lock, &limit);
    uint64_t value = pair->counters[counter];
    if (locked)
        lock_give(&pair->lock);
    return value;
}

/* Gives up one handle. Returns the QP, now cut off from all traffic, if that was its last. */
static struct queue_pair *close_handle(struct ibv_qp *qp)
{
    struct queue_pair *pair = queue_pair_resolve(qp);

    if (qp == &pair->ibv) {
        pair->abandoned = true;
    } else {
        pair->object.users--;
        OBJECT_DELETE(CONTAINER_OF(qp, struct opened_handle, ibv));
    }
    if (!pair->abandoned || pair->object.users)
        return NULL;
    /* The engine has forgotten an inherited QP, and one whose destroy was cancelled while it waited. */
    if (engine_find_qp(pair->qp.number) == pair)
        engine_remove_qp(pair);
    cq_purge(pair->send_cq, pair->qp.number);
    cq_purge(pair->receive_cq, pair->qp.number);
    return pair;
}

int device_destroy_qp(struct ibv_qp *qp)
{
    if (object_check(qp, OBJECT_QP, "ibv_destroy_qp"))
        return errno;
    const struct context *handle_context = object_find(qp)->context;

    control_lock();
    bool attached = queue_pair_resolve(qp)->groups;
    struct queue_pair *pair = attached ? NULL : close_handle(qp);
    control_unlock();
    if (!pair)
        return attached ? refuse(EBUSY, "ibv_destroy_qp", "the QP is still attached to a multicast group") : 0;

    struct context *context = pair->object.context;
    event_source_retire(&context->async, &pair->async_events, !context->closing);
    CONTROL_SCOPE();
    release(pair);
    /* An XRC target may have been all that kept a closed context. */
    if (context != handle_context && context->closing)
        device_close(&context->verbs.context);
    return 0;
}
