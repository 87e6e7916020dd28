/* The receiving side of UC and UD, which drop what RC would refuse. */
#include "transport/internal.h"

/*
 * A receive that cannot be written is the receiver's own mistake, and fails the QP. One that is too small waits for the
 * next message, unless it came from an SRQ. It cannot go back there, so it completes in error and the QP carries on.
 */
static void drop_or_fail(struct qp *qp, const struct path *path, const struct packet *packet)
{
    enum cause cause = qp->why.cause;

    if (cause >= CAUSE_KEY_UNKNOWN && cause <= CAUSE_MEMORY_FAULT && !qp->why.access.remote) {
        fail_receive(qp, IBV_WC_LOC_PROT_ERR, IBV_EVENT_QP_FATAL, packet);
        return;
    }
    qp->ops->dropped(qp, &qp->why, path, packet);
    if (cause == CAUSE_RECEIVE_TOO_SMALL && qp->shares_receives)
        complete_receive(qp, &(struct completion){.wc = {.status = IBV_WC_LOC_LEN_ERR, .opcode = IBV_WC_RECV}});
}

void uc_receive(struct qp *qp, const struct path *path, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    bool starts = opcode_has(packet->opcode, STARTS_MESSAGE);

    /* A gap abandons the message, whose receive is kept for the next. */
    if (starts || packet->psn != responder->expected_psn)
        responder->operation = OPERATION_UNKNOWN;
    responder->expected_psn = (packet->psn + packet_count(packet)) & PSN_MASK;
    responder->pd = qp->pd;
    if (check_opcode_order(qp, packet) || message_place(qp, packet)) {
        responder->operation = OPERATION_UNKNOWN;
        drop_or_fail(qp, path, packet);
    } else if (opcode_has(packet->opcode, ENDS_MESSAGE)) {
        message_complete(qp, packet);
    }
}

static enum cause check_datagram(struct qp *qp, const struct packet *packet)
{
    if (packet->qkey != qp->attr.qkey) {
        qp->ops->count(qp, COUNTER_BAD_QKEY, 1);
        return diagnose(&qp->why, CAUSE_QKEY, packet->qkey, qp->attr.qkey);
    }
    if (packet->length > MAX_MTU)
        return diagnose(&qp->why, CAUSE_PACKET_LENGTH, packet->length, MAX_MTU);
    return message_take_receive(qp);
}

/* The first 40 bytes of the receive take the GRH; an IPv4 header stands at their end. */
static enum cause place_network_header(struct qp *qp, const struct path *path, const struct packet *packet)
{
    uint8_t header[2 * GRH_SIZE] = {0};
    uint16_t length = (uint16_t)(opcode_table[packet->opcode].header_size + (packet->length + 3) / 4 * 4 + 4);

    if (path->format == LINK_ROCE)
        return message_fill_receive(qp, 0, header + ip_header_build(header + GRH_SIZE, path, length, 0), GRH_SIZE);
    grh_build(header, path, length, NEXT_HEADER_BTH);
    return path->global ? message_fill_receive(qp, 0, header, GRH_SIZE) : CAUSE_NONE;
}

/* On RoCE, adapters report the network type in place of the service level, and UCX depends on it. */
static uint8_t reported_service_level(const struct path *path)
{
    if (path->format != LINK_ROCE)
        return path->service_level;
    return gid_is_ipv4(&path->source) ? 2 : 1;
}

void ud_receive(struct qp *qp, const struct path *path, const struct packet *packet)
{
    if (check_datagram(qp, packet) || message_fill_receive(qp, GRH_SIZE, packet->payload, packet->length) ||
        place_network_header(qp, path, packet)) {
        drop_or_fail(qp, path, packet);
        return;
    }

    bool immediate = opcode_has(packet->opcode, HAS_IMMEDIATE);
    struct completion completion = {
        .wc = {.opcode = IBV_WC_RECV,
               .byte_len = GRH_SIZE + packet->length,
               .imm_data = immediate ? packet->immediate : 0,
               .src_qp = packet->source_qp,
               .wc_flags = (path->global ? IBV_WC_GRH : 0) | (immediate ? IBV_WC_WITH_IMM : 0),
               .slid = path->source_lid,
               .sl = reported_service_level(path)},
        .solicited = packet->solicited};
    complete_receive(qp, &completion);
}
