#include "verbs/faults.h"

#include "engine/faults.h"
#include "os/log.h"
#include "transport/forced.h"
#include "verbs/ah.h"
#include "verbs/hotplug.h"

static int match(const struct fault_call *call, struct link_route *route)
{
    int error = stage_match_call(&adapter_worker()->links, call, route);
    const char *name = error ? strerrorname_np(error) : NULL;

    if (!error)
        return 0;
    return refuse(error, verb_table[call->verb].name, "the failure (%s) was injected. See --fault and `uroce fault`",
                  name ?: "an unknown errno");
}

static struct fault_call call_on(enum verb verb, const struct device *device, const struct gid *peer)
{
    struct fault_call call = {FAULT_FAIL, verb, NO_OPCODE, {.peer = peer}};

    stage_set_device(&call.subject, device ? &device->port : NULL);
    return call;
}

int fault_on_device(enum verb verb, const struct device *device, const struct gid *peer)
{
    CONTROL_SCOPE();

    /* The connection manager can be used before any device has been opened. */
    int error = settings()->fault ? adapter_start() : 0;
    if (error)
        return errno = error;
    struct fault_call call = call_on(verb, device, peer);
    return faults_strike(adapter_worker(), FAULT_FAIL) ? match(&call, NULL) : 0;
}

/* A control verb, with what its arguments add to its object. */
struct control_call {
    enum verb verb;
    const void *ibv;
    const struct gid *peer; /* that it sets, or NULL */
    bool tears_down;
};

/*
 * Once a driver has gone, Linux only destroys. A ConnectX that has failed also takes a QP to ERR or RESET, so that the
 * usual teardown works.
 */
static int check_health(const struct context *context, const struct control_call *call)
{
    const struct verb_info *verb = &verb_table[call->verb];
    const char *name = context->device->ibv.name;

    if (context->health == CONTEXT_WORKING || verb->traits & VERB_RELEASES)
        return 0;
    if (context->health == CONTEXT_DISASSOCIATED)
        return refuse(EIO, verb->name, "%s was removed by `uroce fault` while this context was open", name);
    if (verb->traits & VERB_ONLY_READS || call->tears_down)
        return 0;
    return refuse(EIO, verb->name, "%s was failed by `uroce fault` while this context was open", name);
}

static int match_on_qp(const struct control_call *control, struct verbs_qp *vqp)
{
    lock_take(&vqp->engine.lock);
    struct fault_call call = {FAULT_FAIL, control->verb, NO_OPCODE, engine_qp_subject(&vqp->engine)};
    if (control->peer)
        call.subject.peer = control->peer;
    int error = match(&call, NULL);
    lock_give(&vqp->engine.lock);
    return error;
}

static bool calls_may_fail(void)
{
    return faults_strike(adapter_worker(), FAULT_FAIL) || hotplug_has_failed_contexts();
}

static int check_call(const struct control_call *control)
{
    CONTROL_SCOPE();
    struct object *object = object_find(control->ibv);

    if (!object && !context_is_open(control->ibv))
        return 0;
    const struct context *context = object ? object->context : context_of((struct ibv_context *)control->ibv);
    int error = check_health(context, control);
    if (error || !faults_strike(adapter_worker(), FAULT_FAIL))
        return error;
    if (object && object->class->kind == OBJECT_QP)
        return match_on_qp(control, CONTAINER_OF(object, struct verbs_qp, object));
    struct fault_call call = call_on(control->verb, context->device, control->peer);
    return match(&call, NULL);
}

int fault_in_call(enum verb verb, const void *ibv)
{
    return calls_may_fail() ? check_call(&(struct control_call){.verb = verb, .ibv = ibv}) : 0;
}

/* NULL if the attributes name nobody. On `--link ib` and `opa` a LID is enough. */
static const struct gid *peer_in(const struct ibv_ah_attr *attr, const void *ibv, struct gid *out)
{
    const struct object *object = object_find(ibv);

    if (attr->is_global)
        return memcpy(out, &attr->grh.dgid, sizeof *out);
    return object && netdev_gid_of_lid(&object->context->device->netdev, attr->dlid, out) ? out : NULL;
}

int fault_in_modify_qp(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    struct control_call call = {.verb = VERB_MODIFY_QP, .ibv = qp};
    struct gid peer;

    if (!calls_may_fail())
        return 0;
    CONTROL_SCOPE();
    if (mask & IBV_QP_AV)
        call.peer = peer_in(&attr->ah_attr, qp, &peer);
    call.tears_down = mask & IBV_QP_STATE && (attr->qp_state == IBV_QPS_ERR || attr->qp_state == IBV_QPS_RESET);
    return check_call(&call);
}

int fault_in_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *attr)
{
    struct gid peer;

    if (!calls_may_fail())
        return 0;
    CONTROL_SCOPE();
    return check_call(&(struct control_call){.verb = VERB_CREATE_AH, .ibv = pd, .peer = peer_in(attr, pd, &peer)});
}

static bool names_a_device(const struct fault_target *target)
{
    for (unsigned i = 0; i < device_count(); i++) {
        struct fault_subject subject = {0};
        stage_set_device(&subject, &device_at(i)->port);
        if (fault_device_fits(target, &subject))
            return true;
    }
    return false;
}

void faults_check_devices(void)
{
    static bool checked;
    const struct fault_target *target;

    /* The control lock is enough to read the spec, since it is held to change it. */
    for (unsigned i = 0; !checked && (target = fault_spec_target(&adapter_worker()->links.stage.spec, i)); i++)
        if (!names_a_device(target))
            log_print(LOG_WARN, "--fault: device=%s is none of this process's devices, so that fault never strikes",
                      target->device);
    checked = true;
}

static struct fault_call request_on(struct verbs_qp *vqp, enum fault_action action, enum verb verb, unsigned opcode)
{
    const struct qp *qp = &vqp->engine.qp;
    bool is_sent = qp_supports(qp, opcode) && !(wr_table[opcode].traits & WR_LOCAL);

    return (struct fault_call){action, verb, is_sent ? qp->service | wr_table[opcode].opcode : NO_OPCODE,
                               engine_qp_subject(&vqp->engine)};
}

static struct fault_call request_in(struct verbs_qp *vqp, enum fault_action action, const struct send_wqe *wqe)
{
    struct fault_call call = request_on(vqp, action, VERB_POST_SEND, wqe->opcode);

    if (vqp->engine.qp.service == SERVICE_UD) {
        call.subject.peer = &wqe->datagram.path.destination;
        call.subject.peer_number = wqe->datagram.qp_number;
    }
    return call;
}

int fault_in_post_send(struct verbs_qp *vqp, enum verb verb, const struct ibv_send_wr *wr)
{
    if (!wr)
        return 0;
    struct fault_call call = request_on(vqp, FAULT_FAIL, verb, wr->opcode);
    if (vqp->engine.qp.service == SERVICE_UD && call.opcode != NO_OPCODE && wr->wr.ud.ah) {
        call.subject.peer = &ah_path(wr->wr.ud.ah)->destination;
        call.subject.peer_number = wr->wr.ud.remote_qpn & QPN_MASK;
    }
    return match(&call, &vqp->engine.route);
}

int fault_in_wr_complete(struct verbs_qp *vqp)
{
    const struct send_queue *sq = &vqp->engine.qp.sq;

    if (!vqp->building.count)
        return 0;
    struct fault_call call = request_in(vqp, FAULT_FAIL, send_queue_at(sq, sq->posted));
    return match(&call, &vqp->engine.route);
}

int fault_in_post_recv(struct verbs_qp *vqp)
{
    struct fault_call call = {FAULT_FAIL, VERB_POST_RECV, NO_OPCODE, engine_qp_subject(&vqp->engine)};
    return match(&call, &vqp->engine.route);
}

int fault_in_queue(enum verb verb, const struct object *queue)
{
    struct fault_call call = call_on(verb, queue->context->device, NULL);
    return match(&call, NULL);
}

void faults_force_statuses(struct verbs_qp *vqp, uint32_t count)
{
    struct qp *qp = &vqp->engine.qp;

    /* In the other states the requests are flushed at once. */
    if (qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_SQD)
        return;
    for (uint32_t i = 0; i < count; i++) {
        struct send_wqe *wqe = send_queue_at(&qp->sq, qp->sq.posted + i);
        struct fault_call call = request_in(vqp, FAULT_SEND_STATUS, wqe);
        if (wqe->opcode == IBV_WR_BIND_MW)
            call.verb = VERB_BIND_MW;
        wqe->status = (uint8_t)stage_match_call(&vqp->engine.worker->links, &call, &vqp->engine.route);
        if (wqe->status)
            wqe->flags |= WQE_FORCED;
    }
}
