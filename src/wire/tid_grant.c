#include "wire/tid_grant.h"

#include "base/bytes.h"
#include "base/util.h"

enum { GRANT_REPEATED = 1, GRANT_BEHIND = 2, GRANT_STUCK = 4, PAGE_SIZE_TID = 4096 };

void tid_grant_build(uint8_t out[TID_GRANT_SIZE], const struct tid_grant *grant)
{
    put_le32(out, (uint32_t)grant->token << 20 | DIV_ROUND_UP(grant->length, PAGE_SIZE_TID));
    put_be32(out + 4, grant->offset);
    put_be32(out + 8, grant->length);
    put_be32(out + 12, grant->serial);
    put_be64(out + 16, grant->wanted);
    put_be32(out + 24, grant->finished_psn);
    put_be32(out + 28, (grant->repeated ? GRANT_REPEATED : 0) | (grant->behind ? GRANT_BEHIND : 0) |
                           (grant->stuck ? GRANT_STUCK : 0));
}

bool tid_grant_parse(struct tid_grant *grant, const struct packet *packet)
{
    bool is_ack = packet->opcode == OPCODE_TID_ACK;

    if ((!is_ack && packet->opcode != OPCODE_TID_WRITE_RESPONSE && packet->opcode != OPCODE_TID_READ_REQUEST) ||
        packet->length != TID_GRANT_SIZE || !packet->payload)
        return false;
    const uint8_t *bytes = packet->payload;
    uint32_t flags = get_be32(bytes + 28);
    *grant = (struct tid_grant){.token = (uint16_t)(get_le32(bytes) >> 20),
                                .offset = get_be32(bytes + 4),
                                .length = get_be32(bytes + 8),
                                .serial = get_be32(bytes + 12),
                                .wanted = get_be64(bytes + 16),
                                .finished_psn = get_be32(bytes + 24) & PSN_MASK,
                                .repeated = flags & GRANT_REPEATED,
                                .behind = flags & GRANT_BEHIND,
                                .stuck = flags & GRANT_STUCK,
                                .psn = (is_ack ? packet->kdeth.verbs_psn : packet->psn) & PSN_MASK,
                                .flow_psn = (is_ack ? packet->psn : packet->kdeth.flow_psn) & KDETH_PSN_MASK,
                                .flow_qp = packet->kdeth.flow_qp & QPN_MASK};
    return true;
}
