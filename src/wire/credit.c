#include "wire/credit.h"

#include "base/bytes.h"

#define PAUSED (1U << 31)

void credit_message_build(uint8_t out[CREDIT_SIZE], const struct credit_message *message)
{
    put_be32(out, (uint32_t)message->slot << 24 | (message->qp & QPN_MASK));
    put_be32(out + 4, message->position);
    put_be32(out + 8, message->time);
    put_be32(out + 12, message->window | (message->paused ? PAUSED : 0));
}

bool credit_message_parse(struct credit_message *message, const struct packet *packet)
{
    const uint8_t *at = packet->payload;

    if (!opcode_is_credit(packet->opcode) || !at || packet->length < CREDIT_SIZE)
        return false;
    *message = (struct credit_message){.slot = at[0],
                                       .qp = get_be32(at) & QPN_MASK,
                                       .position = get_be32(at + 4),
                                       .time = get_be32(at + 8),
                                       .window = get_be32(at + 12) & ~PAUSED,
                                       .paused = get_be32(at + 12) & PAUSED};
    return message->slot != 0 && message->slot != qpn_slot(QPN_MULTICAST);
}
