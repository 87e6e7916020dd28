/* The payload of CREDIT REQUEST and of CREDIT, its answer. docs/protocol.md specifies both. */
#pragma once

#include "wire/packet.h"

enum { CREDIT_SIZE = 16 };

struct credit_message {
    uint8_t slot;      /* of the process that sends this message */
    uint32_t qp;       /* to which the datagram in front of the request went */
    uint32_t position; /* how much the requester had sent */
    uint32_t time;     /* the requester's clock, in microseconds */
    uint32_t window;   /* in an answer: how much may follow `position` */
    bool paused;       /* in an answer: `qp` is to get nothing for now */
};

static inline bool opcode_is_credit(uint8_t opcode)
{
    return opcode == OPCODE_CREDIT_REQUEST || opcode == OPCODE_CREDIT;
}

void credit_message_build(uint8_t out[CREDIT_SIZE], const struct credit_message *message);

/* False if the payload is not valid. A longer one is, so that fields can be added. */
bool credit_message_parse(struct credit_message *message, const struct packet *packet);
