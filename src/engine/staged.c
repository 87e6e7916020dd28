#include "engine/staged.h"

#include "engine/engine.h"
#include "link/capture/recorder.h"
#include "link/fault/stage.h"

/* False if the request has been held off, and is not to be delivered. */
static bool judge(struct verbs_qp *vqp, struct packet *request, uint64_t now)
{
    struct qp *qp = &vqp->qp;
    struct verdict verdict = {0};
    bool is_tid_request = opcode_has(request->opcode, HAS_KDETH) && opcode_has(request->opcode, HAS_RETH);
    uint8_t service = is_tid_request ? SERVICE_RC : request->opcode & SERVICE_MASK;

    lock_take(&vqp->lock);
    if (qp->state >= IBV_QPS_RTR && qp->state != IBV_QPS_ERR && qp->service == service &&
        request->psn == qp->responder.expected_psn)
        verdict = stage_judge_request(&vqp->route, qp->attr.dest_qp_num, request);
    if (verdict_has(&verdict, FAULT_ACCESS))
        request->rkey = SPOILT_KEY;
    bool held_off = verdict_has(&verdict, FAULT_RNR);
    if (held_off) {
        vqp->counters[COUNTER_RECEIVED_PACKETS]++;
        qp_hold_off(qp);
        engine_transmit(vqp, now);
    }
    lock_give(&vqp->lock);
    return !held_off;
}

bool staged_receive(struct arrival *arrival, uint64_t now)
{
    const struct packet *run = &arrival->packet;

    /* These alone may be held back and offered again, and nothing answers them. */
    if (opcode_is_unreliable(run->opcode)) {
        struct arrival copy = *arrival;
        bool taken = engine_receive_unstaged(&copy, now);
        if (taken)
            recorder_arrived(arrival);
        return taken;
    }
    recorder_arrived(arrival);

    bool is_request = arrival->known_opcode && !opcode_has(run->opcode, IS_RESPONSE);
    struct verbs_qp *vqp = is_request && stage_judges_requests() ? engine_find_qp(packet_qpn(run)) : NULL;
    if (!vqp)
        return engine_receive_unstaged(arrival, now);
    for (uint32_t i = 0; i < packet_count(run); i++) {
        struct arrival single = *arrival;
        packet_narrow(&single.packet, i, 1);
        if (judge(vqp, &single.packet, now))
            engine_receive_unstaged(&single, now);
    }
    return true;
}
