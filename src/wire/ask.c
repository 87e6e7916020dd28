#include "wire/ask.h"

#include "base/bytes.h"
#include "base/util.h"

enum { ASK_REPEATED = 1, ASK_BEHIND = 2, ASK_STUCK = 4, PAGE_SIZE_TID = 4096 };

void ask_build(uint8_t out[ASK_SIZE], const struct ask *ask)
{
    put_le32(out, (uint32_t)ask->token << 20 | DIV_ROUND_UP(ask->length, PAGE_SIZE_TID));
    put_be32(out + 4, ask->offset);
    put_be32(out + 8, ask->length);
    put_be32(out + 12, ask->serial);
    put_be64(out + 16, ask->wanted);
    put_be32(out + 24, ask->finished_psn);
    put_be32(out + 28,
             (ask->repeated ? ASK_REPEATED : 0) | (ask->behind ? ASK_BEHIND : 0) | (ask->stuck ? ASK_STUCK : 0));
}

bool ask_parse(struct ask *ask, const struct packet *packet)
{
    bool is_ack = packet->opcode == OPCODE_TID_ACK;

    if ((!is_ack && packet->opcode != OPCODE_TID_WRITE_RESPONSE && packet->opcode != OPCODE_TID_READ_REQUEST) ||
        packet->length != ASK_SIZE || !packet->payload)
        return false;
    const uint8_t *bytes = packet->payload;
    uint32_t flags = get_be32(bytes + 28);
    *ask = (struct ask){.token = (uint16_t)(get_le32(bytes) >> 20),
                        .offset = get_be32(bytes + 4),
                        .length = get_be32(bytes + 8),
                        .serial = get_be32(bytes + 12),
                        .wanted = get_be64(bytes + 16),
                        .finished_psn = get_be32(bytes + 24) & PSN_MASK,
                        .repeated = flags & ASK_REPEATED,
                        .behind = flags & ASK_BEHIND,
                        .stuck = flags & ASK_STUCK,
                        .psn = (is_ack ? packet->kdeth.verbs_psn : packet->psn) & PSN_MASK,
                        .flow_psn = (is_ack ? packet->psn : packet->kdeth.flow_psn) & KDETH_PSN_MASK,
                        .flow_qp = packet->kdeth.flow_qp & QPN_MASK};
    return true;
}
