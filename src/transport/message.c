/* Checks and places the packets of an incoming SEND or WRITE. */
#include "transport/internal.h"

enum cause check_opcode_order(struct qp *qp, const struct packet *packet)
{
    const struct opcode_info *info = &opcode_table[packet->opcode];
    if (!info->name)
        return diagnose(&qp->why, CAUSE_OPCODE_UNKNOWN, packet->opcode, 0);
    if (qp->responder.operation != (info->traits & STARTS_MESSAGE ? OPERATION_UNKNOWN : info->operation))
        return diagnose(&qp->why, CAUSE_OPCODE_ORDER, packet->opcode, qp->responder.operation);
    return CAUSE_NONE;
}

enum cause check_qp_rights(struct qp *qp, uint32_t rights)
{
    if (rights & ~qp->attr.qp_access_flags)
        return diagnose(&qp->why, CAUSE_QP_RIGHTS, qp->attr.qp_access_flags, rights);
    return CAUSE_NONE;
}

enum cause message_find_pd(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;

    responder->pd = qp->pd;
    if (qp->service != SERVICE_XRC)
        return CAUSE_NONE;
    responder->srq_number = packet->srq_number;
    responder->pd = qp->ops->shared_domain(qp, packet->srq_number);
    return responder->pd ? CAUSE_NONE : diagnose(&qp->why, CAUSE_XRC_SRQ, packet->srq_number, 0);
}

static bool uses_shared_queue(const struct qp *qp)
{
    return qp->shares_receives || qp->service == SERVICE_XRC;
}

enum cause message_take_receive(struct qp *qp)
{
    struct responder *responder = &qp->responder;

    if (responder->has_receive)
        return CAUSE_NONE;
    if (uses_shared_queue(qp))
        responder->has_receive = qp->ops->take_shared_receive(qp, responder->srq_number, &responder->receive);
    else
        responder->has_receive = receive_queue_take(&qp->rq, &responder->receive);
    return responder->has_receive ? CAUSE_NONE : diagnose(&qp->why, CAUSE_NO_RECEIVE, 0, 0);
}

enum cause message_write(struct qp *qp, struct span *span, const void *data, unsigned placing)
{
    bool written = span_write(span, data, placing);
    span_release(span);
    return written ? CAUSE_NONE : diagnose(&qp->why, CAUSE_MEMORY_FAULT, 0, 0);
}

enum cause message_fill_receive(struct qp *qp, uint32_t offset, const void *data, uint32_t length)
{
    const struct responder *responder = &qp->responder;
    uint32_t pd = uses_shared_queue(qp) ? qp->ops->shared_domain(qp, responder->srq_number) : qp->pd;
    struct sge_request request = {responder->receive.sges, offset, length, pd, IBV_ACCESS_LOCAL_WRITE};
    struct span span;

    if ((uint64_t)offset + length > responder->receive.length)
        return diagnose(&qp->why, CAUSE_RECEIVE_TOO_SMALL, (uint64_t)offset + length, responder->receive.length);
    if (span_of_sges(&span, qp->keys, &request, &qp->why))
        return qp->why.cause;
    qp->why.access.remote = false;
    return message_write(qp, &span, data, PLACE_ANY_ORDER);
}

static enum cause check_packet_length(struct qp *qp, const struct packet *packet)
{
    uint32_t count = packet_count(packet), size = count > 1 ? packet->mtu : packet->length;
    bool valid;

    if (count > 1)
        valid = size == qp->mtu && (opcode_has(packet->opcode, ENDS_MESSAGE) || packet->length == count * size);
    else if (opcode_has(packet->opcode, ENDS_MESSAGE))
        valid = size <= qp->mtu && (size > 0 || opcode_has(packet->opcode, STARTS_MESSAGE));
    else
        valid = size == qp->mtu;
    return valid ? CAUSE_NONE : diagnose(&qp->why, CAUSE_PACKET_LENGTH, size, qp->mtu);
}

static enum cause place_send(struct qp *qp, const struct packet *packet)
{
    if (message_fill_receive(qp, qp->responder.placed, packet->payload, packet->length))
        return qp->why.cause;
    if (!opcode_has(packet->opcode, HAS_IETH))
        return CAUSE_NONE;
    struct key_request request = {
        .key = packet->invalidate_rkey, .rights = ACCESS_REMOTE_ANY, .pd = qp->responder.pd, .qp_number = qp->number};
    return key_invalidate(qp->keys, &request, true, &qp->why);
}

static enum cause place_write(struct qp *qp, const struct packet *packet)
{
    const struct responder *responder = &qp->responder;
    uint32_t total = responder->target.length;
    uint64_t end = (uint64_t)responder->placed + packet->length;
    bool ends = opcode_has(packet->opcode, ENDS_MESSAGE);

    if (total > MAX_MESSAGE_SIZE)
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, total, MAX_MESSAGE_SIZE);

    /* Every packet checks the whole range: a key may be revoked half-way, and a bad range must change nothing. */
    struct key_request request = {.key = responder->target.rkey,
                                  .rights = IBV_ACCESS_REMOTE_WRITE,
                                  .pd = responder->pd,
                                  .qp_number = qp->number,
                                  .address = responder->target.address,
                                  .length = total};
    struct span span;
    if (span_of_key(&span, qp->keys, &request, &qp->why))
        return qp->why.cause;
    if (ends ? end != total : end >= total) {
        span_release(&span);
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, end, total);
    }
    if (total == 0)
        return CAUSE_NONE;
    span.parts[0].memory += responder->placed;
    span.parts[0].length = packet->length;
    qp->why.access.remote = true;
    return message_write(qp, &span, packet->payload, ends ? PLACE_END_LAST : 0);
}

enum cause message_place(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    enum operation operation = opcode_table[packet->opcode].operation;
    bool is_write = operation == OPERATION_WRITE;

    if (is_write && check_qp_rights(qp, IBV_ACCESS_REMOTE_WRITE))
        return qp->why.cause;
    if ((!is_write || opcode_has(packet->opcode, HAS_IMMEDIATE)) && message_take_receive(qp))
        return qp->why.cause;
    if (check_packet_length(qp, packet))
        return qp->why.cause;

    if (opcode_has(packet->opcode, STARTS_MESSAGE))
        responder->placed = 0;
    if (opcode_has(packet->opcode, HAS_RETH)) {
        responder->target.address = packet->address;
        responder->target.rkey = packet->rkey;
        responder->target.length = packet->dma_length;
    }
    if (is_write ? place_write(qp, packet) : place_send(qp, packet))
        return qp->why.cause;
    responder->placed += packet->length;
    responder->operation = opcode_has(packet->opcode, ENDS_MESSAGE) ? OPERATION_UNKNOWN : operation;
    return CAUSE_NONE;
}

bool message_complete(struct qp *qp, const struct packet *last)
{
    bool is_write = opcode_table[last->opcode].operation == OPERATION_WRITE;

    if (qp_is_reliable(qp) && qp->ops->record_ack)
        qp->ops->record_ack(qp, (last->psn + packet_count(last) - 1) & PSN_MASK, NULL);
    if (is_write && !opcode_has(last->opcode, HAS_IMMEDIATE))
        return true;

    struct completion completion = {.wc = {.opcode = is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
                                           .byte_len = qp->responder.placed,
                                           .src_qp = qp->attr.dest_qp_num,
                                           .slid = qp->path.destination_lid,
                                           .sl = qp->path.service_level},
                                    .solicited = last->solicited};
    if (opcode_has(last->opcode, HAS_IMMEDIATE)) {
        completion.wc.wc_flags = IBV_WC_WITH_IMM;
        completion.wc.imm_data = last->immediate;
    } else if (opcode_has(last->opcode, HAS_IETH)) {
        completion.wc.wc_flags = IBV_WC_WITH_INV;
        completion.wc.invalidated_rkey = last->invalidate_rkey;
    }
    return complete_receive(qp, &completion);
}
