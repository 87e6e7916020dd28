#include "verbs/observe.h"

#include <stdlib.h>

#include "diag/check/check.h"
#include "diag/trace.h"
#include "os/clock.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/placement.h"
#include "verbs/profile.h"

static int emit(struct qp *qp, const struct path *path, const struct packet *run, const struct span *payload)
{
    uint64_t before = clock_now(); /* the peer may have it before we print */
    int taken = verbs_qp_ops.emit(qp, path, run, payload);
    if (taken <= 0)
        return taken;
    struct packet sent = *run;
    if ((uint32_t)taken < packet_count(run))
        packet_narrow(&sent, 0, (uint32_t)taken);
    trace_packet(before, qp->number, link_is_shared(&engine_qp_of(qp)->route) ? "output shm" : "output udp", path,
                 &sent, true);
    return taken;
}

/* Those of the queue that a receive came from. NULL if that was an XRC SRQ which has gone since. */
static struct checks *receiving_checks(const struct verbs_qp *vqp, const struct completion *completion)
{
    if (!vqp->srq && !vqp->xrcd)
        return vqp->diag.checks;
    const struct srq *srq = vqp->srq ?: srq_find(vqp->xrcd, completion->srq_number);
    return srq ? srq->checks : NULL;
}

static bool complete(struct qp *qp, const struct completion *completion)
{
    struct checks *checks = verbs_qp_around(qp)->diag.checks;

    trace_completion(qp, completion);
    if (completion->is_receive && checks)
        check_receive_completed(checks, receiving_checks(verbs_qp_around(qp), completion), &completion->wc);
    return verbs_qp_ops.complete(qp, completion);
}

static void raise_event(struct qp *qp, enum ibv_event_type event)
{
    trace_async_event(qp, event);
    verbs_qp_ops.raise(qp, event);
}

static void count(struct qp *qp, enum counter counter, uint32_t amount)
{
    if (amount)
        trace_counter(qp, counter);
    verbs_qp_ops.count(qp, counter, amount);
}

static void failed(struct qp *qp, const struct send_wqe *request, const struct packet *packet)
{
    trace_state(qp, request && (qp->service == SERVICE_UC || qp->service == SERVICE_UD) ? IBV_QPS_SQE : IBV_QPS_ERR);
    verbs_qp_ops.failed(qp, request, packet);
}

static void receive(struct links *links, struct arrival *arrival, uint64_t now)
{
    const struct packet *packet = &arrival->packet;
    uint32_t number = arrival->known_opcode ? packet_qpn(packet) : packet->dest_qp;
    bool is_response = opcode_has(packet->opcode, IS_RESPONSE);
    struct verbs_qp *vqp = verbs_qp_find(number);

    if (log_enabled(LOG_TRACE))
        trace_packet(clock_now(), number, "input", &arrival->path, packet, arrival->known_opcode);
    if (vqp && vqp->diag.checks && !is_response && arrival->known_opcode)
        check_peer_request(vqp->diag.checks, packet, now);
    if (vqp && vqp->placement) {
        struct arriving arriving = {.placement = vqp->placement, .qp = &vqp->engine.qp, .packet = packet};
        placement_begin(&arriving);
        worker_receive(links, arrival, now);
        placement_end();
    } else {
        worker_receive(links, arrival, now);
    }
    if (vqp && log_enabled(LOG_TRACE)) {
        lock_take(&vqp->engine.lock);
        if (is_response)
            trace_requester(&vqp->engine.qp, "ack");
        else
            trace_responder(&vqp->engine.qp, vqp->engine.held.packets.first ? "held" : "responder");
        lock_give(&vqp->engine.lock);
    }
}

bool observe_is_on(void)
{
    return log_enabled(LOG_TRACE) || settings()->check || profile_is_on();
}

const struct transport_ops *observe_operations(void)
{
    static struct transport_ops operations;

    if (!observe_is_on())
        return &verbs_qp_ops;
    if (!operations.emit) {
        operations = verbs_qp_ops;
        operations.complete = complete;
    }
    if (log_enabled(LOG_TRACE) && operations.emit != emit) {
        operations.emit = emit;
        operations.raise = raise_event;
        operations.count = count;
        operations.failed = failed;
    }
    return &operations;
}

void observe_worker(struct worker *worker)
{
    if (observe_is_on())
        worker->links.receiver = receive;
}

int observe_request(struct verbs_qp *vqp, uint32_t ahead, unsigned opcode)
{
    bool is_atomic = opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    bool is_flush = opcode == WR_FLUSH || opcode == WR_ATOMIC_WRITE;
    enum property feature = is_atomic ? PROFILE_ATOMICS : PROFILE_FLUSH;

    /* Libraries refuse an opcode that they lack with EINVAL. */
    if ((is_atomic || is_flush) && !profile_get(feature))
        return refuse(EINVAL, "ibv_post_send", "%s has no %s", profile_origin(feature), wr_table[opcode].name);
    if (vqp->diag.checks)
        check_slot_claimed(vqp->diag.checks, vqp->engine.qp.sq.posted + ahead);
    return 0;
}

void observe_post_and_unlock(struct verbs_qp *vqp, uint32_t count)
{
    trace_posts(&vqp->engine.qp, count);
    bool asks_peer = vqp->diag.checks && check_sends(vqp->diag.checks, count);
    engine_qp_post_and_unlock(&vqp->engine, count, &this_caller);
    if (asks_peer)
        check_ask_peer(vqp->diag.checks);
}

void observe_modified(struct verbs_qp *vqp, int mask)
{
    struct qp *qp = &vqp->engine.qp;

    if (vqp->diag.checks)
        check_modified(vqp->diag.checks, mask, device_mtu(vqp->device));
    if (!profile_is_on() || qp->state != IBV_QPS_INIT)
        return;
    qp->max_message_size = (uint32_t)profile_get(PROFILE_MAX_MSG_SIZE);
    free(vqp->placement);
    vqp->placement = placement_new();
}
