/* Builds TID RDMA's packets. */
#include "transport/tid/internal.h"

void tid_start_packet(const struct qp *qp, struct packet *packet, uint8_t opcode, uint32_t psn)
{
    qp_start_packet(qp, packet, opcode, 0);
    packet->psn = psn;
    packet->dest_qp = (uint32_t)qpn_slot(qp->attr.dest_qp_num) << 16;
    packet->syndrome = SYNDROME_ACK | CREDITS_NOT_COUNTED;
    packet->msn = qp->responder.msn;
    packet->kdeth = (struct kdeth){
        .version = KDETH_VERSION, .job_key = opfn_of(qp)->peer_job_key, .verbs_qp = qp->attr.dest_qp_num};
}

bool tid_send_grant(struct qp *qp, enum direction direction, const struct tid_grant *grant,
                    const struct transfer *transfer)
{
    struct packet packet;
    struct span payload;
    uint8_t bytes[TID_GRANT_SIZE];

    if (direction == TID_READ) {
        tid_start_packet(qp, &packet, OPCODE_TID_READ_REQUEST, grant->psn);
    } else if (grant->wanted && !grant->repeated) {
        tid_start_packet(qp, &packet, OPCODE_TID_WRITE_RESPONSE, grant->psn);
    } else {
        tid_start_packet(qp, &packet, OPCODE_TID_ACK, grant->flow_psn);
        if (grant->wanted)
            packet.syndrome = NAK_PSN_SEQUENCE;
    }
    packet.ack_request = direction == TID_READ;
    packet.address = transfer->address;
    packet.rkey = transfer->rkey;
    packet.dma_length = transfer->length;
    packet.kdeth.verbs_psn = grant->psn;
    packet.kdeth.flow_psn = grant->flow_psn;
    packet.kdeth.flow_qp = grant->flow_qp;
    packet.length = sizeof bytes;

    tid_grant_build(bytes, grant);
    span_of_own(&payload, bytes, sizeof bytes);
    return qp->ops->emit(qp, &qp->path, &packet, &payload) == 1;
}
