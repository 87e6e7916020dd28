#include "engine/faults.h"

#include "engine/worker.h"
#include "transport/forced.h"

struct fault_subject engine_qp_subject(const struct engine_qp *eqp)
{
    const struct qp *qp = &eqp->qp;
    struct fault_subject subject = {.qp_number = qp->number,
                                    .peer_number = qp->attr.dest_qp_num,
                                    .qp_ordinal = eqp->route.qp_ordinal,
                                    .peer = eqp->peer ? &qp->path.destination : NULL};

    stage_set_device(&subject, eqp->port);
    return subject;
}

static bool is_next_request(const struct qp *qp, const struct packet *request)
{
    bool is_tid_request = opcode_has(request->opcode, HAS_KDETH) && opcode_has(request->opcode, HAS_RETH);
    uint8_t service = is_tid_request ? SERVICE_RC : request->opcode & SERVICE_MASK;

    return qp->state >= IBV_QPS_RTR && qp->state != IBV_QPS_ERR && qp->service == service &&
           request->psn == qp->responder.expected_psn;
}

bool faults_admit_request(struct engine_qp *eqp, struct packet *request, uint64_t now)
{
    struct qp *qp = &eqp->qp;
    unsigned faults = 0;

    lock_take(&eqp->lock);
    struct fault_subject subject = engine_qp_subject(eqp);
    if (is_next_request(qp, request))
        faults = stage_match_arrival(&eqp->route, &subject, request);
    if (faults & FAULT_BIT(FAULT_ACCESS))
        request->rkey = FAULT_BAD_RKEY;
    if (faults & FAULT_BIT(FAULT_RNR)) {
        eqp->counters[COUNTER_RECEIVED_PACKETS]++;
        qp_hold_off(qp);
        engine_qp_transmit(eqp, now);
    }
    lock_give(&eqp->lock);
    return !(faults & FAULT_BIT(FAULT_RNR));
}

/* Only a message that finds a receive counts, so one that is held back or sent again counts once. */
static int status_of_receive(struct engine_qp *eqp, const struct arrival *arrival)
{
    struct qp *qp = &eqp->qp;
    bool is_shared = qp->shares_receives || qp->service == SERVICE_XRC;
    struct fault_call call = {FAULT_RECEIVE_STATUS, is_shared ? VERB_POST_SRQ_RECV : VERB_POST_RECV, NO_OPCODE,
                              engine_qp_subject(eqp)};

    if (!qp_take_receive_for(qp, &arrival->path, &arrival->packet))
        return 0;
    call.subject.peer = &arrival->path.source;
    if (qp->service == SERVICE_UD)
        call.subject.peer_number = arrival->packet.source_qp;
    return stage_match_call(&eqp->worker->links, &call, &eqp->route);
}

bool faults_admit_message(struct worker *worker, const struct arrival *arrival, uint64_t now)
{
    const struct packet *packet = &arrival->packet;

    if (!stage_has(&worker->links.stage, FAULT_BIT(FAULT_RECEIVE_STATUS)) || !arrival->known_opcode)
        return true;
    struct engine_qp *eqp = worker_find_qp(worker, packet_qpn(packet));
    if (!eqp || eqp->port != arrival->port || arrival->path.format != worker->config.format)
        return true;

    lock_take(&eqp->lock);
    int status = status_of_receive(eqp, arrival);
    if (status) {
        eqp->counters[COUNTER_RECEIVED_PACKETS] += packet_count(packet);
        qp_fail_receive(&eqp->qp, packet, (enum ibv_wc_status)status);
        engine_qp_transmit(eqp, now);
    }
    lock_give(&eqp->lock);
    return !status;
}
