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
    node->srq.ring.entries = malloc(receive_queue_layout(&node->srq, MAX_REQUESTS, SIM_MAX_SGE));
    owner_open(&node->eqp, &process->worker, &process->port,
               (struct ibv_qp_cap){depth, MAX_REQUESTS, SIM_MAX_SGE, SIM_MAX_SGE, SIM_MAX_INLINE});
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
    owner_close(&node->eqp, world.counters);
    free(node->srq.ring.entries);
}
