#include "wire/credit.h"

#include "base/bytes.h"

void credit_message_build(uint8_t out[CREDIT_SIZE], const struct credit_message *message)
{
    put_be32(out, (uint32_t)message->slot << 24 | (message->qp & QPN_MASK));
    put_be32(out + 4, message->position);
    put_be32(out + 8, message->time);
    put_be32(out + 12, message->window);
}

bool credit_message_parse(struct credit_message *message, const struct packet *packet)
{
    const uint8_t *at = packet->payload;

    if (!opcode_is_credit(packet->opcode) || !at || packet->length < CREDIT_SIZE)
        return false;
    *message =
        (struct credit_message){at[0], get_be32(at) & QPN_MASK, get_be32(at + 4), get_be32(at + 8), get_be32(at + 12)};
    return message->slot != 0 && message->slot != qpn_slot(QPN_MULTICAST);
}
