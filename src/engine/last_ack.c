#include "engine/last_ack.h"

#include "wire/aeth.h"

/* A UD QP's route changes without the worker's lock. */
static bool gets_acks(const struct engine_qp *eqp)
{
    return eqp->qp.type == IBV_QPT_RC || eqp->qp.type == IBV_QPT_XRC_SEND;
}

void last_ack_collect(struct engine_qp *eqp)
{
    assert(worker_is_locked(eqp->worker));
    if (gets_acks(eqp) && link_take_recorded_ack(&eqp->route, &eqp->last_ack.psn) && !eqp->last_ack.node.linked)
        list_append(&eqp->worker->last_acks, &eqp->last_ack.node);
}

void last_acks_collect(struct links *links, const struct link_channel *channel)
{
    LIST_EACH (struct engine_qp, eqp, &worker_of(links)->all_qps, in_worker)
        if (gets_acks(eqp) && eqp->route.channels[0] == channel)
            last_ack_collect(eqp);
}

void last_ack_discard(struct engine_qp *eqp)
{
    list_remove(&eqp->worker->last_acks, &eqp->last_ack.node);
}

static void deliver(struct engine_qp *eqp, uint64_t now)
{
    const struct qp *qp = &eqp->qp;
    struct arrival arrival = {.path = qp->path,
                              .packet = {.opcode = qp->service | OPCODE_ACKNOWLEDGE,
                                         .syndrome = SYNDROME_ACK | CREDITS_NOT_COUNTED,
                                         .pkey = DEFAULT_PKEY,
                                         .dest_qp = qp->number,
                                         .psn = eqp->last_ack.psn},
                              .port = eqp->port,
                              .known_opcode = true};
    bool is_sending = qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_SQD;

    arrival.path.source = qp->path.destination;
    arrival.path.destination = qp->path.source;
    arrival.path.traffic_class = 0;
    if (is_sending && !port_is_down(eqp->port) &&
        psn_distance(eqp->last_ack.psn, (uint32_t)qp->requester.unacknowledged) >= 0)
        receive_locked(eqp, &arrival, now);
}

void last_acks_deliver(struct worker *worker, uint64_t now)
{
    /* An ACK must not overtake the responses that were sent. */
    worker->round.packets += link_drain(&worker->links, now);
    LIST_EACH (struct engine_qp, eqp, &worker->last_acks, last_ack.node) {
        last_ack_discard(eqp);
        lock_take(&eqp->lock);
        deliver(eqp, now);
        lock_give(&eqp->lock);
        worker->round.packets++;
    }
}
