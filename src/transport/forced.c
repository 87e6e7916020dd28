#include "transport/forced.h"

#include "transport/internal.h"

static bool takes_receive(const struct packet *packet)
{
    if (opcode_table[packet->opcode].operation == OPERATION_SEND)
        return opcode_has(packet->opcode, STARTS_MESSAGE);
    return opcode_has(packet->opcode, HAS_IMMEDIATE);
}

static bool is_expected(const struct qp *qp, const struct path *path, const struct packet *packet)
{
    if (qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR || qp->type == IBV_QPT_XRC_SEND)
        return false;
    if ((packet->opcode & SERVICE_MASK) != qp->service)
        return false;
    if (qp->service == SERVICE_UD)
        return packet->qkey == qp->attr.qkey;
    if (!gid_equal(&path->source, &qp->path.destination))
        return false;
    return packet->psn == qp->responder.expected_psn ||
           (!qp_is_reliable(qp) && opcode_has(packet->opcode, STARTS_MESSAGE));
}

bool qp_take_receive_for(struct qp *qp, const struct path *path, const struct packet *packet)
{
    if (!takes_receive(packet) || !is_expected(qp, path, packet) || qp->responder.has_receive)
        return false;
    return !message_find_pd(qp, packet) && !message_take_receive(qp);
}

static uint8_t nak_for(enum ibv_wc_status status)
{
    switch (status) {
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
        return NAK_INVALID_REQUEST;
    case IBV_WC_LOC_ACCESS_ERR:
        return NAK_REMOTE_ACCESS;
    default:
        return NAK_REMOTE_OPERATION;
    }
}

void qp_fail_receive(struct qp *qp, const struct packet *packet, enum ibv_wc_status status)
{
    assert(qp->responder.has_receive);
    diagnose(&qp->why, CAUSE_FORCED, 0, 0);
    if (qp_is_reliable(qp))
        responder_owe_nak(&qp->responder, nak_for(status), packet->psn);
    fail_receive(qp, status, IBV_EVENT_QP_FATAL, packet);
}
