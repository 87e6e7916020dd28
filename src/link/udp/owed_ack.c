/* Keeps each QP's record of the ACK that it owes (fabric/ack_record.h). */
#include "link/udp/udp.h"
#include "wire/aeth.h"

bool udp_prepare_ack(struct link *link, struct link_route *route, const struct qp *qp)
{
    if (!route->broker_record)
        route->broker_record = ack_record_new();
    return true;
}

bool udp_record_ack(struct link *link, struct link_route *route, const struct qp *qp, uint32_t psn,
                    const struct packet *extension_ack)
{
    /* The first request may have come by a ring. */
    udp_prepare_ack(link, route, qp);
    struct ack_record *record = route->broker_record;

    /* A container takes its broker with it. An ACK for another host travels alone anyway, so waiting saves little. */
    route->ack_is_urgent = !record || !link_find_port(link->links, &qp->path.destination);
    if (!record)
        return true;
    record->path = qp->path;
    record->msn = qp->responder.msn + 1;
    if (extension_ack)
        packet_build(record->headers, extension_ack);
    uint8_t opcode = extension_ack ? extension_ack->opcode : qp->service | OPCODE_ACKNOWLEDGE;
    atomic_store_explicit(&record->owed, ack_record_word(opcode, qp->attr.dest_qp_num, psn), memory_order_release);
    return true;
}

void udp_forget_ack(struct link *link, struct link_route *route)
{
    if (route->broker_record)
        ack_record_free(route->broker_record);
    route->broker_record = NULL;
}

/* A NAK acknowledges only the packets before its own, which may be delivered while the NAK is still queued. */
static uint32_t acknowledged_psn(const struct packet *response)
{
    if (response->opcode == OPCODE_TID_ACK)
        return response->kdeth.verbs_psn;
    bool is_nak = opcode_has(response->opcode, HAS_AETH) && (response->syndrome & SYNDROME_KIND_MASK) != SYNDROME_ACK;
    return (response->psn - is_nak) & PSN_MASK;
}

bool udp_note_response(struct tx_queue *queue, const struct link_route *route, const struct packet *packet)
{
    struct ack_record *record = route->broker_record;
    bool is_tid_ack = packet->opcode == OPCODE_TID_ACK;

    assert(lock_is_held(&queue->lock) && queue->ack_count < TX_ACKS);
    if (!record || !atomic_load_explicit(&record->owed, memory_order_relaxed))
        return false;
    if (!is_tid_ack && (!opcode_has(packet->opcode, IS_RESPONSE) || opcode_has(packet->opcode, HAS_KDETH)))
        return false;
    queue->acks[queue->ack_count++] = (struct queued_ack){record, packet_qpn(packet), acknowledged_psn(packet)};
    return queue->ack_count == TX_ACKS;
}

void udp_note_responses_sent(struct tx_queue *queue)
{
    for (const struct queued_ack *ack = queue->acks; ack < queue->acks + queue->ack_count; ack++)
        ack_record_sent(ack->record, ack->dest_qp, ack->psn);
    queue->ack_count = 0;
}
