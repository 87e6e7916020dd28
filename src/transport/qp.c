/* Where work requests and packets enter a QP. */
#include <errno.h>

#include "transport/internal.h"
#include "transport/rxe.h"

#define CNP_INTERVAL MICROSECONDS(50)

bool qp_accepts_sends(const struct qp *qp)
{
    return qp->state >= IBV_QPS_RTS && qp->type != IBV_QPT_XRC_RECV;
}

bool qp_supports(const struct qp *qp, unsigned wr_opcode)
{
    if (wr_opcode >= WR_OPCODE_COUNT || !wr_table[wr_opcode].name)
        return false;
    switch (qp->service) {
    case SERVICE_UC:
        return wr_table[wr_opcode].traits & WR_ON_UC;
    case SERVICE_UD:
        return wr_table[wr_opcode].traits & WR_ON_UD;
    case SERVICE_XRC:
        return wr_table[wr_opcode].traits & WR_ON_XRC;
    default:
        return true;
    }
}

ALWAYS_INLINE void qp_post_sends(struct qp *qp, uint32_t count)
{
    qp->sq.posted += count;
    assert(qp->sq.posted - qp->sq.oldest <= qp->sq.ring.max_wr);
}

void qp_flush_if_failed(struct qp *qp)
{
    if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_SQE)
        flush_sends(qp);
}

int qp_post_receive(struct qp *qp, const struct ibv_recv_wr *wr)
{
    if (qp->state == IBV_QPS_RESET || qp->shares_receives || qp->service == SERVICE_XRC)
        return EINVAL;
    /* The responder's current receive has left the queue but has not completed, so it still counts. */
    if (qp->responder.has_receive && receive_queue_count(&qp->rq) + 1 >= qp->rq.ring.max_wr)
        return ENOMEM;
    int error = receive_queue_post(&qp->rq, wr);
    if (qp->state == IBV_QPS_ERR)
        flush_receives(qp);
    return error;
}

void qp_start_packet(const struct qp *qp, struct packet *packet, uint8_t opcode, uint64_t psn)
{
    packet->opcode = opcode;
    packet->solicited = packet->ack_request = packet->fecn = packet->becn = false;
    packet->signaled = packet->resent = false;
    packet->opfn = qp->extension.ops;
    packet->migrated = qp->attr.path_mig_state == IBV_MIG_MIGRATED;
    packet->pkey = DEFAULT_PKEY;
    packet->mtu = (uint16_t)qp->mtu;
    packet->dest_qp = qp->attr.dest_qp_num;
    packet->psn = psn & PSN_MASK;
    packet->length = 0;
    packet->payload = NULL;
}

int qp_emit(struct qp *qp, const struct path *path, const struct packet *run, struct span *payload)
{
    int taken = qp->ops->emit(qp, path, run, payload);
    span_release(payload);
    if (taken == EMIT_FAULT)
        diagnose(&qp->why, CAUSE_MEMORY_FAULT, 0, 0);
    return taken;
}

bool qp_emit_bare(struct qp *qp, const struct packet *packet)
{
    static const struct span nothing;
    return qp->ops->emit(qp, &qp->path, packet, &nothing) == 1;
}

static enum cause check_address(struct qp *qp, const struct path *path, const struct packet *packet,
                                struct diagnosis *why)
{
    if (qp->attr.path_mig_state == IBV_MIG_ARMED && packet->migrated && is_reverse_path(path, &qp->alternate_path))
        qp_migrate(qp);
    if (!is_reverse_path(path, &qp->path))
        return diagnose(why, CAUSE_ADDRESS, 0, 0);
    return CAUSE_NONE;
}

static uint8_t service_of(const struct qp *qp, const struct packet *packet)
{
    if (opcode_is_manufacturer_specific(packet->opcode) && qp->extension.ops &&
        qp->extension.ops->recognises(qp, packet))
        return SERVICE_RC;
    return packet->opcode & SERVICE_MASK;
}

/* A packet that fails these checks is dropped without a NAK. */
static enum cause admit(struct qp *qp, const struct path *path, const struct packet *packet, struct diagnosis *why)
{
    uint8_t service = service_of(qp, packet);
    bool is_response = opcode_has(packet->opcode, IS_RESPONSE);
    bool is_cnp = opcode_table[packet->opcode].operation == OPERATION_CNP;
    enum ibv_qp_state first_state = is_response ? IBV_QPS_RTS : IBV_QPS_RTR;
    enum ibv_qp_type wrong_xrc_end = is_response ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND;

    if (qp->state < first_state || qp->state == IBV_QPS_ERR)
        return diagnose(why, CAUSE_QP_STATE, qp->state, 0);
    if (!is_cnp && (service != qp->service || qp->type == wrong_xrc_end))
        return diagnose(why, CAUSE_SERVICE, service, qp->service);
    /* Ours is the full member's key, so either kind of membership matches. */
    if ((packet->pkey | 0x8000) != DEFAULT_PKEY) {
        qp->ops->count(qp, COUNTER_BAD_PKEY, 1);
        return diagnose(why, CAUSE_PKEY, packet->pkey, DEFAULT_PKEY);
    }
    return qp->service == SERVICE_UD ? CAUSE_NONE : check_address(qp, path, packet, why);
}

/* A switch or the sender has marked this packet as having met congestion. */
static void notice_mark(struct qp *qp, const struct path *path, const struct packet *packet, uint64_t now)
{
    struct responder *responder = &qp->responder;
    enum operation operation = opcode_table[packet->opcode].operation;
    bool is_response = opcode_has(packet->opcode, IS_RESPONSE);

    qp->ops->count(qp, COUNTER_ECN_MARKED, 1);
    if (operation == OPERATION_ACKNOWLEDGE || operation == OPERATION_CNP || qp->service == SERVICE_UD)
        return;
    /* Our own requests set the pace of responses, so it is our window that must shrink. */
    if (is_response)
        congestion_marked(qp->congestion, now);
    if (path->format != LINK_ROCE && qp_is_reliable(qp) && !is_response &&
        !opcode_is_manufacturer_specific(packet->opcode)) {
        responder->becn_owed = true;
    } else if (now >= responder->cnp_at) {
        responder->cnp_owed = true;
        responder->cnp_at = now + CNP_INTERVAL;
    }
}

static void receive(struct qp *qp, const struct path *path, struct packet *packet, bool known_opcode, uint64_t now)
{
    struct diagnosis why;
    enum cause cause = admit(qp, path, packet, &why);

    /* Only RC answers an unknown opcode with a NAK. */
    if (!cause && !known_opcode && qp->service != SERVICE_RC)
        cause = diagnose(&why, CAUSE_OPCODE_UNKNOWN, packet->opcode, 0);
    if (cause) {
        qp->ops->dropped(qp, &why, path, packet);
        return;
    }

    rxe_note_packet(qp, packet);
    bool is_cnp = opcode_table[packet->opcode].operation == OPERATION_CNP;
    bool marked = packet->fecn || (path->traffic_class & ECN_MASK) == ECN_CONGESTED;
    if (marked)
        notice_mark(qp, path, packet, now);
    if ((packet->becn || is_cnp) && qp->congestion) {
        qp->ops->count(qp, COUNTER_CNPS_HANDLED, 1);
        congestion_marked(qp->congestion, now);
    }
    if (is_cnp)
        return;
    if (qp->congestion && (packet->length >= qp->mtu || opcode_table[packet->opcode].operation == OPERATION_READ))
        qp->congestion->rtt.busy_at = now;
    if (qp->extension.ops && qp->extension.ops->receive(qp, packet, marked, now))
        return;
    if (opcode_has(packet->opcode, IS_RESPONSE)) {
        completer_receive(qp, packet, now);
        return;
    }
    if (qp->service == SERVICE_UD) {
        ud_receive(qp, path, packet);
        return;
    }

    if (qp->state == IBV_QPS_RTR && !qp->responder.established) {
        qp->responder.established = true;
        qp->ops->raise(qp, IBV_EVENT_COMM_EST);
    }
    if (qp->service == SERVICE_UC)
        uc_receive(qp, path, packet);
    else
        responder_receive(qp, path, packet, now);
}

void qp_receive(struct qp *qp, const struct path *path, struct packet *packet, bool known_opcode, uint64_t now)
{
    receive(qp, path, packet, known_opcode, now);
    qp_assert_invariants(qp);
}

enum transmit_result qp_grant(struct qp *qp, bool may_spend, uint64_t now)
{
    return qp->extension.ops ? qp->extension.ops->send_grants(qp, may_spend, now) : TRANSMIT_IDLE;
}
