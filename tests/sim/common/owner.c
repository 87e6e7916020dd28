#include "owner.h"

#include <stdlib.h>

#include "seed.h"

void owner_open(struct engine_qp *eqp, struct worker *worker, struct port *port, struct ibv_qp_cap cap)
{
    struct qp *qp = &eqp->qp;

    qp->sq.ring.entries = malloc(send_queue_layout(&qp->sq, cap.max_send_wr, cap.max_send_sge, cap.max_inline_data));
    qp->rq.ring.entries = malloc(receive_queue_layout(&qp->rq, cap.max_recv_wr, cap.max_recv_sge));
    qp_reset(qp);
    eqp->port = port;
    unsigned shard = worker->config.predicts ? ONE_OF(0, 0, 1, SHARDS - 1) : 0;
    REQUIRE(engine_qp_add(eqp, worker, shard) == 0, "a QP could not be added");
}

void owner_modify(struct engine_qp *eqp, const struct path *path, const struct ibv_qp_attr *attr, int mask)
{
    struct modify_refusal refusal;

    if (!(mask & IBV_QP_AV))
        path = NULL;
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

void owner_connect(struct engine_qp *eqp, struct ibv_qp_attr attr, const struct path *path)
{
    struct qp *qp = &eqp->qp;

    if (qp->type == IBV_QPT_UD)
        qp->mtu = 128U << attr.path_mtu;
    while (qp->state < IBV_QPS_RTS) {
        struct modify_refusal missing = {0};
        attr.qp_state = qp->state + 1;
        qp_may_modify(qp, &attr, IBV_QP_STATE, &missing);
        owner_modify(eqp, path, &attr, IBV_QP_STATE | missing.attributes);
    }
}

void owner_close(struct engine_qp *eqp, uint64_t counters[COUNTER_COUNT])
{
    engine_qp_remove(eqp);
    for (unsigned i = 0; i < COUNTER_COUNT; i++)
        counters[i] += eqp->counters[i];
    free(eqp->qp.sq.ring.entries);
    free(eqp->qp.rq.ring.entries);
}
