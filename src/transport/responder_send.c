/* Everything that the responder sends, in an order that never lets an ACK or NAK overtake an earlier response. */
#include "transport/internal.h"

static struct responder_resource *resource_at(struct responder *responder, uint32_t age)
{
    return &responder->resources[(responder->resources_next - 1 - age) % MAX_RD_ATOMIC];
}

static bool is_unsent(const struct responder_resource *resource)
{
    return resource->next_packet < resource->end_packet;
}

static void finish(struct responder *responder, struct responder_resource *resource)
{
    if (is_unsent(resource))
        responder->resources_unsent--;
    resource->next_packet = resource->end_packet;
}

bool resources_are_full(const struct qp *qp)
{
    const struct responder_resource *oldest = &qp->responder.resources[qp->responder.resources_next % MAX_RD_ATOMIC];
    return is_unsent(oldest) && !oldest->repeated;
}

struct responder_resource *resource_add(struct qp *qp, enum operation operation, uint32_t packets)
{
    struct responder *responder = &qp->responder;

    assert(!resources_are_full(qp));
    struct responder_resource *resource = &responder->resources[responder->resources_next++ % MAX_RD_ATOMIC];
    finish(responder, resource);
    *resource = (struct responder_resource){.pd = responder->pd,
                                            .psn = responder->expected_psn,
                                            .packets = packets,
                                            .end_packet = packets,
                                            .msn = responder->msn,
                                            .operation = operation};
    responder->resources_unsent++;
    return resource;
}

void responder_discard_responses(struct qp *qp)
{
    struct responder *responder = &qp->responder;

    /* An ACK with these responses missing would only make the peer ask for them again. */
    if (responder->resources_unsent)
        responder->acks_owed = 0;
    responder->nak_owed = 0;
    for (uint32_t age = 0; age < MAX_RD_ATOMIC; age++)
        finish(responder, resource_at(responder, age));
}

static void start_response(const struct qp *qp, struct packet *packet, uint8_t code, uint32_t psn, uint32_t msn)
{
    bool counted = !qp->shares_receives && qp->service == SERVICE_RC;

    qp_start_packet(qp, packet, qp->service | code, psn);
    packet->syndrome = SYNDROME_ACK | (counted ? credits_encode(receive_queue_count(&qp->rq)) : CREDITS_NOT_COUNTED);
    packet->msn = msn;
    packet->becn = qp->responder.becn_owed;
}

void responder_fail_read(struct qp *qp, uint32_t psn, bool repeated)
{
    /* The peer may have had this response long ago, in which case it ignores the NAK and all is well. */
    if (repeated && qp->why.cause != CAUSE_MEMORY_FAULT) {
        struct packet nak;
        start_response(qp, &nak, OPCODE_ACKNOWLEDGE, psn, qp->responder.msn);
        nak.syndrome = NAK_REMOTE_ACCESS;
        qp_emit_bare(qp, &nak);
        return;
    }
    responder_discard_responses(qp);
    qp->why.access.remote = true;
    responder_refuse(qp, psn, NULL);
}

/* Sends up to a turn's worth of a READ response. False if the link is full. */
static bool send_read_response(struct qp *qp, struct responder_resource *resource)
{
    uint32_t count = MIN(resource->end_packet - resource->next_packet, qp_packets(qp, TURN_BYTES));
    struct packet run;

    start_response(qp, &run, OPCODE_READ_RESPONSE_ONLY, resource->psn + resource->first_packet, resource->msn);
    run.length = resource->end - resource->first_packet * qp->mtu;
    packet_narrow(&run, resource->next_packet - resource->first_packet, count);

    struct key_request request = {.key = resource->rkey,
                                  .rights = IBV_ACCESS_REMOTE_READ,
                                  .pd = resource->pd,
                                  .qp_number = qp->number,
                                  .address = resource->address + (uint64_t)resource->next_packet * qp->mtu,
                                  .length = run.length};
    struct span payload;
    enum cause cause = span_of_key(&payload, qp->keys, &request, &qp->why);
    int taken = cause ? EMIT_FAULT : qp_emit(qp, &qp->path, &run, &payload);
    if (taken == EMIT_FAULT) {
        responder_fail_read(qp, run.psn, resource->repeated);
        finish(&qp->responder, resource);
        return true;
    }
    if (resource->repeated)
        qp->ops->count(qp, COUNTER_RESENT_PACKETS, (uint32_t)taken);
    resource->next_packet += (uint32_t)taken;
    if (!is_unsent(resource))
        qp->responder.resources_unsent--;
    return (uint32_t)taken == count;
}

static bool send_atomic_result(struct qp *qp, struct responder_resource *resource)
{
    struct packet packet;

    start_response(qp, &packet, OPCODE_ATOMIC_ACKNOWLEDGE, resource->psn, resource->msn);
    packet.original = resource->address;
    if (!qp_emit_bare(qp, &packet))
        return false;
    finish(&qp->responder, resource);
    return true;
}

static enum transmit_result send_resources(struct qp *qp)
{
    struct responder *responder = &qp->responder;
    uint64_t sent = 0;

    for (uint32_t age = MAX_RD_ATOMIC; responder->resources_unsent && age--;) {
        struct responder_resource *resource = resource_at(responder, age);
        bool is_atomic = resource->operation == OPERATION_COMPARE_SWAP || resource->operation == OPERATION_FETCH_ADD;
        while (is_unsent(resource)) {
            if (sent >= TURN_BYTES)
                return TRANSMIT_TURN_OVER;
            sent += (uint64_t)(resource->end_packet - resource->next_packet) * qp->mtu;
            bool link_took_it = is_atomic ? send_atomic_result(qp, resource) : send_read_response(qp, resource);
            if (!link_took_it)
                return TRANSMIT_LINK_FULL;
            responder->becn_owed = false;
        }
    }
    return TRANSMIT_IDLE;
}

/* A repeated READ may start further in and end sooner, but asks for nothing that the first did not. */
static bool repeats_read(const struct qp *qp, const struct responder_resource *resource, const struct packet *duplicate,
                         uint32_t first)
{
    uint32_t offset = first * qp->mtu;
    return resource->length == 0 ||
           (duplicate->rkey == resource->rkey && duplicate->address == resource->address + offset &&
            duplicate->dma_length <= resource->length - offset);
}

/* Queues `length` bytes of a response again, from its packet `first`. */
static void repeat_part(struct qp *qp, struct responder_resource *resource, uint32_t first, uint32_t length)
{
    uint32_t end = first * qp->mtu + length;

    if (is_unsent(resource) && first >= resource->next_packet) {
        if (end <= resource->end)
            return;
        /* A resource holds one response at a time, so the earlier part that is still queued must go first. */
        send_resources(qp);
        if (is_unsent(resource) || qp->state == IBV_QPS_ERR)
            return;
    }
    if (!is_unsent(resource))
        qp->responder.resources_unsent++;
    resource->next_packet = resource->first_packet = first;
    resource->end_packet = first + qp_packets(qp, length);
    resource->end = end;
    resource->repeated = true;
}

void responder_replay(struct qp *qp, const struct packet *duplicate)
{
    enum operation operation = opcode_table[duplicate->opcode].operation;

    for (uint32_t age = 0; age < MAX_RD_ATOMIC; age++) {
        struct responder_resource *resource = resource_at(&qp->responder, age);
        uint32_t first = (duplicate->psn - resource->psn) & PSN_MASK;
        if (first >= resource->packets)
            continue;
        if (resource->operation != operation)
            return;
        if (operation != OPERATION_READ)
            repeat_part(qp, resource, first, 0);
        else if (repeats_read(qp, resource, duplicate, first))
            repeat_part(qp, resource, first, MIN(duplicate->dma_length, resource->length));
        return;
    }
}

static void send_cnp(struct qp *qp)
{
    struct packet cnp;

    qp_start_packet(qp, &cnp, qp->path.format == LINK_ROCE ? OPCODE_CNP_ROCE : OPCODE_CNP_IB, 0);
    cnp.becn = true;
    cnp.migrated = false;
    qp->responder.cnp_owed = false;
    if (qp_emit_bare(qp, &cnp))
        qp->ops->count(qp, COUNTER_CNPS_SENT, 1);
}

static enum transmit_result send_responses(struct qp *qp, bool acknowledge)
{
    struct responder *responder = &qp->responder;

    if (responder->cnp_owed)
        send_cnp(qp);
    enum transmit_result result = responder->resources_unsent ? send_resources(qp) : TRANSMIT_IDLE;
    bool ack_is_due = responder->nak_owed || (responder->acks_owed && acknowledge);
    if (result != TRANSMIT_IDLE || !ack_is_due)
        return result;

    struct packet ack;
    start_response(qp, &ack, OPCODE_ACKNOWLEDGE, responder->nak_owed ? responder->nak_psn : responder->acknowledged_psn,
                   responder->msn);
    if (responder->nak_owed)
        ack.syndrome = responder->nak_owed;
    if (!qp_emit_bare(qp, &ack))
        return TRANSMIT_LINK_FULL;
    responder->acks_owed = responder->nak_owed = 0;
    responder->becn_owed = false;
    return TRANSMIT_IDLE;
}

/* An extension's data is outside the PSN sequence, so it holds no ACK back. It may end in a NAK. */
enum transmit_result qp_respond(struct qp *qp, bool acknowledge)
{
    enum transmit_result result = send_responses(qp, acknowledge);

    qp_assert_invariants(qp);
    if (result != TRANSMIT_IDLE || !qp->extension.owes_data)
        return result;
    result = qp->extension.ops->send_data(qp);
    return qp->responder.nak_owed ? send_responses(qp, acknowledge) : result;
}
