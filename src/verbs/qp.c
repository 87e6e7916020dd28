/* Creating and destroying QPs. */
#include "verbs/qp.h"

#include <stdlib.h>

#include "diag/check/check.h"
#include "engine/multicast.h"
#include "os/clock.h"
#include "os/guard.h"
#include "verbs/adapter.h"
#include "verbs/leaks.h"
#include "verbs/mr.h"
#include "verbs/observe.h"
#include "verbs/pinning.h"
#include "verbs/profile.h"
#include "verbs/qp_sizes.h"

#define VERB "ibv_create_qp"

/* A further handle of an XRC target. */
struct opened_handle {
    struct ibv_qp ibv;
    struct object object;
    struct verbs_qp *vqp;
};

static int destroy_qp(struct object *object)
{
    struct verbs_qp *vqp = CONTAINER_OF(object, struct verbs_qp, object);
    struct worker *worker = vqp->engine.worker;

    worker_lock(worker);
    multicast_detach_all(&vqp->engine);
    worker_unlock_and_wake(worker);
    return device_destroy_qp(&vqp->ibv);
}

static int destroy_handle(struct object *object)
{
    return device_destroy_qp(&CONTAINER_OF(object, struct opened_handle, object)->ibv);
}

/* The child's copy can only be queried and destroyed. The engine has forgotten it. */
static void inherit(struct object *object)
{
    struct verbs_qp *vqp = CONTAINER_OF(object, struct verbs_qp, object);

    lock_reset(&vqp->engine.lock);
    pthread_mutex_init(&vqp->building.lock, NULL);
    vqp->inherited = true;
    if (vqp->diag.checks)
        checks_inherit(vqp->diag.checks);
    vqp->engine.groups = 0;
    vqp->engine.qp.state = IBV_QPS_ERR;
    vqp->async_events.acknowledged = vqp->async_events.delivered;
    memset(vqp->engine.counters, 0, sizeof vqp->engine.counters);
}

static const struct object_class qp_class = {"QP", OBJECT_QP, LIMIT_QP, destroy_qp, inherit};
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
static struct pd *pd_used_by(const struct verbs_qp *vqp)
{
    return sends(vqp->ibv.qp_type) ? pd_of(vqp->ibv.pd) : NULL;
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
    if (init->srq && srq_of(init->srq)->xrcd)
        return refuse(EINVAL, VERB, "srq is for XRC");
    return 0;
}

static int check_features(const struct ibv_qp_init_attr_ex *init)
{
    /* FLUSH and ATOMIC WRITE are newer than the oldest headers that we build with. */
    static const struct {
        uint64_t operations;
        enum property feature;
    } needs[] = {
        {IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, PROFILE_ATOMICS},
        {IBV_QP_EX_WITH_BIND_MW, PROFILE_MEMORY_WINDOWS},
        {1 << 11 | 1 << 12, PROFILE_FLUSH},
    };

    if (init->qp_type == IBV_QPT_UC && profile_require(VERB, PROFILE_UC))
        return errno;
    if (!receives(init->qp_type) && profile_require(VERB, PROFILE_XRC))
        return errno;
    if (!(init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
        return 0;
    int error = profile_require(VERB, PROFILE_WR_BUILDERS);
    for (size_t i = 0; !error && i < ARRAY_SIZE(needs); i++)
        if (init->send_ops_flags & needs[i].operations)
            error = profile_require(VERB, needs[i].feature);
    return error;
}

/* Leaves out the queues that the QP does not have, whose sizes are ignored. */
static int settle_sizes(struct qp_sizes *sizes, const struct ibv_qp_init_attr_ex *init)
{
    sizes->cap = sends(init->qp_type) ? init->cap : (struct ibv_qp_cap){0};
    if (!receives(init->qp_type) || init->srq)
        sizes->cap.max_recv_wr = sizes->cap.max_recv_sge = 0;
    return qp_sizes_settle(sizes, init);
}

static void count_uses(struct verbs_qp *vqp, int change)
{
    struct object *used[] = {
        pd_used_by(vqp) ? &pd_used_by(vqp)->object : NULL,
        vqp->send_cq ? &vqp->send_cq->object : NULL,
        vqp->receive_cq ? &vqp->receive_cq->object : NULL,
        vqp->srq ? &vqp->srq->object : NULL,
        vqp->xrcd ? &vqp->xrcd->object : NULL,
    };
    for (size_t i = 0; i < ARRAY_SIZE(used); i++)
        if (used[i])
            used[i]->users += (uint32_t)change;
}

static void connect_objects(struct verbs_qp *vqp, struct ibv_context *context, const struct ibv_qp_init_attr_ex *init)
{
    enum ibv_qp_type type = init->qp_type;

    vqp->ibv = (struct ibv_qp){.context = context,
                               .qp_context = init->qp_context,
                               .pd = init->comp_mask & IBV_QP_INIT_ATTR_PD ? init->pd : NULL,
                               .send_cq = sends(type) ? init->send_cq : NULL,
                               .recv_cq = receives(type) ? init->recv_cq : NULL,
                               .srq = receives(type) ? init->srq : NULL,
                               .handle = vqp->object.handle,
                               .qp_type = type};
    vqp->device = context_of(context)->device;
    vqp->engine.port = &vqp->device->port;
    vqp->send_cq = vqp->ibv.send_cq ? cq_of(vqp->ibv.send_cq) : NULL;
    vqp->receive_cq = vqp->ibv.recv_cq ? cq_of(vqp->ibv.recv_cq) : NULL;
    vqp->srq = vqp->ibv.srq ? srq_of(vqp->ibv.srq) : NULL;
    vqp->xrcd = sends(type) ? NULL : xrcd_of(init->xrcd);
    vqp->async_events.element = &vqp->ibv;
    vqp->engine.route.tx_queue = vqp->send_cq ? vqp->send_cq->tx_queue : 0;
    count_uses(vqp, 1);
}

static int set_up(struct verbs_qp *vqp, const struct ibv_qp_init_attr_ex *init, const struct ibv_qp_cap *cap)
{
    struct qp *qp = &vqp->engine.qp;
    struct pd *pd = pd_used_by(vqp);
    size_t send_size = send_queue_layout(&qp->sq, cap->max_send_wr, cap->max_send_sge, cap->max_inline_data);
    size_t receive_size = receive_queue_layout(&qp->rq, cap->max_recv_wr, cap->max_recv_sge);

    qp->keys = mr_keys();
    if (!qp->keys || !queue_memory_alloc(&vqp->send_memory, pd, send_size) ||
        !queue_memory_alloc(&vqp->receive_memory, pd, receive_size))
        return ENOMEM;
    qp->sq.ring.entries = vqp->send_memory.bytes;
    qp->rq.ring.entries = vqp->receive_memory.bytes;
    qp->ops = observe_operations();
    qp->pd = pd ? pd->id : 0;
    qp->type = init->qp_type;
    qp->signal_all = init->sq_sig_all;
    qp->shares_receives = vqp->srq;
    qp->mtu = device_mtu(vqp->device);
    qp_reset(qp);
    vqp->read_depths = read_depths_of_new_qp();
    vqp->observed = observe_is_on();
    vqp->diag.engine = &vqp->engine;
    if (settings()->check)
        vqp->diag.checks = checks_for_qp(&vqp->diag);

    if (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        if (!builders_supported(qp, init->send_ops_flags))
            return refuse(EOPNOTSUPP, VERB, "send_ops_flags has an operation that this type of QP does not");
        vqp->building.extended = true;
        vqp->building.enabled = init->send_ops_flags;
        builders_install(&vqp->builders);
    }
    int error = engine_qp_add(&vqp->engine, adapter_worker(), cq_choose_shard(vqp->receive_cq, vqp->send_cq));
    if (error)
        return error;
    vqp->ibv.qp_num = qp->number;
    cq_join_shard(vqp->receive_cq, qpn_shard(qp->number));
    cq_join_shard(vqp->send_cq, qpn_shard(qp->number));
    return 0;
}

static void release(struct verbs_qp *vqp)
{
    if (vqp->diag.checks)
        leaks_exempt_spare_cq(vqp);
    checks_free(vqp->diag.checks);
    free(vqp->placement);
    memlock_release(vqp->pinned_bytes);
    queue_memory_free(&vqp->send_memory);
    queue_memory_free(&vqp->receive_memory);
    count_uses(vqp, -1);
    for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
        port_count(&vqp->device->port, counter, vqp->engine.counters[counter]);
    OBJECT_DELETE(vqp);
}

struct ibv_qp *verbs_qp_create_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
    CONTROL_SCOPE();
    struct qp_sizes sizes;

    if (check_objects(context, init) || check_features(init) || settle_sizes(&sizes, init))
        return NULL;
    errno = device_start(context_of(context)->device);
    if (errno)
        return NULL;
    struct verbs_qp *vqp = OBJECT_NEW(struct verbs_qp, &qp_class, context);
    if (!vqp)
        return NULL;
    connect_objects(vqp, context, init);
    int error = rings_pin(&vqp->pinned_bytes, sizes.ring_bytes, VERB) ?: set_up(vqp, init, &sizes.cap);
    if (error) {
        release(vqp);
        errno = error;
        return NULL;
    }
    init->cap = sizes.cap;
    return &vqp->ibv;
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
    struct ibv_qp *qp = verbs_qp_create_ex(pd->context, &extended);
    init->cap = extended.cap;
    return qp;
}

struct ibv_qp *verbs_qp_open(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    CONTROL_SCOPE();
    const uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;

    if (needed & ~attr->comp_mask || attr->comp_mask >= IBV_QP_OPEN_ATTR_RESERVED || !attr->xrcd ||
        sends(attr->qp_type))
        return REFUSE_NULL(EINVAL, "ibv_open_qp", "it needs the number, xrcd and type of an XRC target");
    if (object_check(attr->xrcd, OBJECT_XRCD, "ibv_open_qp"))
        return NULL;
    struct verbs_qp *vqp = verbs_qp_find(attr->qp_num);
    if (!vqp || !vqp->xrcd || vqp->xrcd->id != xrcd_of(attr->xrcd)->id)
        return REFUSE_NULL(EINVAL, "ibv_open_qp", "this process has no XRC target %#x in that domain", attr->qp_num);
    struct opened_handle *handle = OBJECT_NEW(struct opened_handle, &handle_class, context);
    if (!handle)
        return NULL;
    handle->ibv = (struct ibv_qp){.context = context,
                                  .qp_context = attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL,
                                  .handle = handle->object.handle,
                                  .qp_num = attr->qp_num,
                                  .state = vqp->ibv.state,
                                  .qp_type = attr->qp_type};
    handle->vqp = vqp;
    vqp->object.users++;
    return &handle->ibv;
}

struct verbs_qp *verbs_qp_resolve(struct ibv_qp *qp)
{
    /* Only XRC targets are opened, and they take no posts. So the data path never pays for the look-up. */
    if (qp->qp_type != IBV_QPT_XRC_RECV)
        return verbs_qp_of(qp);
    const struct object *object = object_find(qp);
    if (object && object->class == &handle_class)
        return CONTAINER_OF(qp, struct opened_handle, ibv)->vqp;
    return verbs_qp_of(qp);
}

struct ibv_qp_ex *device_qp_to_qp_ex(struct ibv_qp *qp)
{
    struct verbs_qp *vqp = verbs_qp_resolve(qp);
    return qp == &vqp->ibv && vqp->building.extended ? &vqp->builders.known : NULL;
}

struct verbs_qp *verbs_qp_find(uint32_t number)
{
    struct engine_qp *eqp = worker_find_qp(adapter_worker(), number);
    return eqp ? verbs_qp_around(&eqp->qp) : NULL;
}

uint64_t verbs_qp_counter(struct verbs_qp *vqp, enum counter counter)
{
    /* A signal handler that exits may have interrupted the lock's holder. */
    struct timespec limit = clock_real_time_after(MILLISECONDS(10));
    bool locked = lock_take_until(&vqp->engine.lock, &limit);
    uint64_t value = vqp->engine.counters[counter];
    if (locked)
        lock_give(&vqp->engine.lock);
    return value;
}

/* Gives up one handle. Returns the QP, now cut off from all traffic, if that was its last. */
static struct verbs_qp *close_handle(struct ibv_qp *qp)
{
    struct verbs_qp *vqp = verbs_qp_resolve(qp);

    if (qp == &vqp->ibv) {
        vqp->creator_closed = true;
    } else {
        vqp->object.users--;
        OBJECT_DELETE(CONTAINER_OF(qp, struct opened_handle, ibv));
    }
    if (!vqp->creator_closed || vqp->object.users)
        return NULL;
    /* The engine has forgotten an inherited QP, and one whose destroy was cancelled while it waited. */
    if (verbs_qp_find(vqp->engine.qp.number) == vqp) {
        GUARD_SCOPE();
        engine_qp_remove(&vqp->engine);
    }
    cq_purge(vqp->send_cq, vqp->engine.qp.number);
    cq_purge(vqp->receive_cq, vqp->engine.qp.number);
    return vqp;
}

int device_destroy_qp(struct ibv_qp *qp)
{
    if (object_check(qp, OBJECT_QP, "ibv_destroy_qp"))
        return errno;
    const struct context *handle_context = object_find(qp)->context;

    control_lock();
    bool attached = verbs_qp_resolve(qp)->engine.groups;
    struct verbs_qp *vqp = attached ? NULL : close_handle(qp);
    control_unlock();
    if (!vqp)
        return attached ? refuse(EBUSY, "ibv_destroy_qp", "the QP is still attached to a multicast group") : 0;

    struct context *context = vqp->object.context;
    event_source_retire(&context->async, &vqp->async_events, !context->closing);
    CONTROL_SCOPE();
    release(vqp);
    /* An XRC target may have been all that kept a closed context. */
    if (context != handle_context && context->closing)
        device_close(&context->verbs.context);
    return 0;
}
