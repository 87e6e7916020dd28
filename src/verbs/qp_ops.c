/* What the transport asks of its host. Each of these runs under the QP's lock. */
#include "diag/explain.h"
#include "diag/first_message.h"
#include "engine/peer.h"
#include "link/counters.h"
#include "verbs/mr.h"

static int emit(struct qp *qp, const struct path *path, const struct packet *run, const struct span *payload)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);

    if (atomic_load_explicit(&vqp->device->down, memory_order_relaxed) ||
        (qp->service == SERVICE_UD && !link_find_route(&vqp->route, path, run->dest_qp)))
        return (int)packet_count(run);
    if (!vqp->counters[COUNTER_SENT_PACKETS] && (qp->service == SERVICE_UC || qp->service == SERVICE_UD))
        first_message_check(vqp, path, run->dest_qp);
    int taken = link_send(&vqp->route, path, run, payload);
    if (taken > 0) {
        uint32_t bytes = MIN(run->length, (uint32_t)taken * qp->mtu);
        vqp->counters[COUNTER_SENT_PACKETS] += (uint32_t)taken;
        vqp->counters[COUNTER_SENT_BYTES] += bytes;
        vqp->counters[COUNTER_SHARED_MEMORY_BYTES] += link_is_shared(&vqp->route) ? bytes : 0;
    }
    return taken;
}

static struct srq *shared_queue(struct qp *qp, uint32_t srq_number)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);
    return vqp->xrcd ? srq_find(vqp->xrcd, srq_number) : vqp->srq;
}

static bool complete(struct qp *qp, const struct completion *completion)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);

    if (!completion->is_receive)
        return cq_push(vqp->send_cq, completion, &qp->sq);
    if (vqp->receive_cq)
        return cq_push(vqp->receive_cq, completion, NULL);
    struct srq *srq = shared_queue(qp, completion->srq_number);
    return !srq || cq_push(srq->cq, completion, NULL);
}

static void raise_event(struct qp *qp, enum ibv_event_type event)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);
    event_raise(&vqp->object.context->async, &vqp->async_events, event);
}

static void count(struct qp *qp, enum counter counter, uint32_t amount)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);

    /* These two are the port's, which ibv_query_port reports without visiting every QP. */
    if (counter == COUNTER_BAD_PKEY || counter == COUNTER_BAD_QKEY)
        counter_add(vqp->device->index, counter, amount);
    else
        vqp->counters[counter] += amount;

    if (counter == COUNTER_RNR_NAKS_RECEIVED)
        explain_rnr(vqp);
    else if (counter == COUNTER_PROBES)
        explain_silence(vqp);
}

static void failed(struct qp *qp, const struct send_wqe *request, const struct packet *packet)
{
    explain_failure(verbs_qp_around(qp), request, packet);
}

static void dropped(struct qp *qp, const struct diagnosis *why, const struct path *path, const struct packet *packet)
{
    if (why->cause != CAUSE_PSN_MISMATCH &&
        (why->cause != CAUSE_NO_RECEIVE || qp->service == SERVICE_UC || qp->service == SERVICE_UD))
        count(qp, COUNTER_DROPPED_PACKETS, packet_count(packet));
    explain_drop(verbs_qp_around(qp), why, path, packet);
}

static bool take_shared_receive(struct qp *qp, uint32_t srq_number, struct receive_wqe *out)
{
    struct srq *srq = shared_queue(qp, srq_number);
    return srq && srq_take(srq, out);
}

static uint32_t shared_domain(struct qp *qp, uint32_t srq_number)
{
    const struct srq *srq = shared_queue(qp, srq_number);
    return srq ? srq->pd : 0;
}

static bool peer_is_behind(struct qp *qp)
{
    const struct verbs_qp *vqp = verbs_qp_around(qp);
    return !vqp->device->down &&
           link_peer_is_behind(&vqp->route, &qp->path, qp->attr.dest_qp_num, qp->requester.heard_at);
}

static void migrated(struct qp *qp)
{
    struct verbs_qp *vqp = verbs_qp_around(qp);

    /* The alternate path stays set, and may be armed again. */
    vqp->alternate_peer->users++;
    peer_put(peer_connect(vqp, vqp->alternate_peer));
}

const struct transport_ops verbs_qp_ops = {
    .emit = emit,
    .complete = complete,
    .raise = raise_event,
    .count = count,
    .failed = failed,
    .dropped = dropped,
    .take_shared_receive = take_shared_receive,
    .shared_domain = shared_domain,
    .peer_is_behind = peer_is_behind,
    .migrated = migrated,
    .persist = mr_persist,
};
