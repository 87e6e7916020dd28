/* A QP's owner, which does what verbs/ does around the engine. */
#include <stdlib.h>

#include "sim.h"

static bool complete(struct qp *qp, const struct completion *completion)
{
    model_complete(node_of(qp), completion);
    program_complete(node_of(qp), completion);
    return true;
}

static void raise_event(struct qp *qp, enum ibv_event_type event)
{
    struct node *node = node_of(qp);

    if (event != IBV_EVENT_SQ_DRAINED)
        return;
    node->drained = true;
    thread_wake(&node->process->program.thread);
}

static bool take_shared_receive(struct qp *qp, uint32_t srq_number, struct receive_wqe *out)
{
    return receive_queue_take(&node_of(qp)->srq, out);
}

static uint32_t shared_domain(struct qp *qp, uint32_t srq_number)
{
    return qp->shares_receives || srq_number == SIM_SRQ_NUMBER ? SIM_PD : 0;
}

static bool persist(void *memory, uint64_t length)
{
    return true;
}

static const struct transport_ops ops = {
    ENGINE_TRANSPORT_OPS,           .complete = complete,
    .raise = raise_event,           .take_shared_receive = take_shared_receive,
    .shared_domain = shared_domain, .persist = persist,
};

void node_open(struct node *node, enum ibv_qp_type type, uint32_t depth, bool shares_receives)
{
    struct process *process = node->process;
    struct qp *qp = &node->eqp.qp;

    *qp = (struct qp){
        .ops = &ops, .keys = &process->keys, .pd = SIM_PD, .type = type, .shares_receives = shares_receives};
    qp->sq.ring.entries = malloc(send_queue_layout(&qp->sq, depth, SIM_MAX_SGE, SIM_MAX_INLINE));
    qp->rq.ring.entries = malloc(receive_queue_layout(&qp->rq, MAX_REQUESTS, SIM_MAX_SGE));
    node->srq.ring.entries = malloc(receive_queue_layout(&node->srq, MAX_REQUESTS, SIM_MAX_SGE));
    qp_reset(qp);
    node->eqp.port = &process->port;
    REQUIRE(engine_qp_add(&node->eqp, &process->worker) == 0, "a QP could not be added");
}

void node_modify(struct node *node, const struct ibv_qp_attr *attr, int mask)
{
    struct engine_qp *eqp = &node->eqp;
    const struct path *path = mask & IBV_QP_AV ? &node->path : NULL;
    struct modify_refusal refusal;

    worker_lock(eqp->worker);
    lock_take(&eqp->lock);
    REQUIRE(qp_may_modify(&eqp->qp, attr, mask, &refusal), "QP %#x may not enter state %d", eqp->qp.number,
            attr->qp_state);
    if (path)
        worker_prepare_path(eqp->worker, path, 0);
    REQUIRE(engine_qp_set_peers(eqp, path, NULL, attr->dest_qp_num) == 0, "QP %#x has no peer", eqp->qp.number);
    engine_qp_modify(eqp, attr, mask, path, NULL);
    lock_give(&eqp->lock);
    worker_unlock(eqp->worker);
}

void node_connect(struct node *node, struct ibv_qp_attr attr)
{
    struct qp *qp = &node->eqp.qp;

    if (qp->type == IBV_QPT_UD)
        qp->mtu = 128U << attr.path_mtu;
    while (qp->state < IBV_QPS_RTS) {
        struct modify_refusal missing = {0};
        attr.qp_state = qp->state + 1;
        qp_may_modify(qp, &attr, IBV_QP_STATE, &missing);
        node_modify(node, &attr, IBV_QP_STATE | missing.attributes);
    }
}

static bool uses_srq(const struct qp *qp)
{
    return qp->shares_receives || qp->type == IBV_QPT_XRC_RECV;
}

void node_post_receive(struct node *node, const struct ibv_recv_wr *wr)
{
    struct qp *qp = &node->eqp.qp;

    lock_take(&node->eqp.lock);
    int error = uses_srq(qp) ? receive_queue_post(&node->srq, wr) : qp_post_receive(qp, wr);
    lock_give(&node->eqp.lock);
    REQUIRE(!error, "a receive was refused");
}

bool node_has_receive(struct node *node)
{
    struct qp *qp = &node->eqp.qp;

    return receive_queue_count(uses_srq(qp) ? &node->srq : &qp->rq);
}

void node_close(struct node *node)
{
    struct qp *qp = &node->eqp.qp;

    engine_qp_remove(&node->eqp);
    for (unsigned i = 0; i < COUNTER_COUNT; i++)
        world.counters[i] += node->eqp.counters[i];
    free(qp->sq.ring.entries);
    free(qp->rq.ring.entries);
    free(node->srq.ring.entries);
}
