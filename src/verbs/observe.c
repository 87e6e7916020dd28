#include "verbs/observe.h"

#include "diag/check/check.h"
#include "diag/trace.h"
#include "os/clock.h"
#include "os/log.h"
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

static bool complete(struct qp *qp, const struct completion *completion)
{
    struct checks *checks = verbs_qp_around(qp)->diag.checks;

    trace_completion(qp, completion);
    if (completion->is_receive && qp->rq.ring.max_wr && checks)
        check_receive_taken(checks);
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

    trace_packet(clock_now(), number, "input", &arrival->path, packet, arrival->known_opcode);
    if (vqp && vqp->diag.checks && !is_response)
        check_peer_request(vqp->diag.checks);
    worker_receive(links, arrival, now);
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
    return log_enabled(LOG_TRACE) || settings()->check;
}

const struct transport_ops *observe_operations(void)
{
    static struct transport_ops operations;

    if (!observe_is_on())
        return &verbs_qp_ops;
    if (!operations.emit) {
        operations = verbs_qp_ops;
        operations.emit = emit;
        operations.complete = complete;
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

void observe_posts(struct verbs_qp *vqp, uint32_t count)
{
    trace_posts(&vqp->engine.qp, count);
    if (vqp->diag.checks)
        check_sends(vqp->diag.checks, count);
}

void observe_modified(struct verbs_qp *vqp, int mask)
{
    vqp->engine.qp.max_message_size = (uint32_t)profile_get(PROFILE_MAX_MSG_SIZE);
}
