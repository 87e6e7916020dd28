/* A connection record: what the broker must send to the connection's peer if its process dies. */
#pragma once

#include "wire/mad.h"

enum record_flag {
    RECORD_DISCONNECT = 1,
    RECORD_REJECT = 2,
    RECORD_PASSIVE = 4, /* the peer sent the REQ; this one stands for no message */
};

struct cm_record {
    struct path path;
    uint64_t guid;
    uint32_t local_id, remote_id; /* the remote one is 0 until the peer has answered */
    uint32_t local_qpn, remote_qpn;
    uint32_t flags;
    uint32_t zero; /* in place of padding, which valgrind would report when this is sent */
};

/* The message for RECORD_DISCONNECT or RECORD_REJECT. With both flags, the DREQ goes first. */
struct cm_message cm_record_message(const struct cm_record *record, enum record_flag flag);

/* What the peer's record for this connection must have been. */
struct cm_record cm_record_of_peer(const struct cm_record *record);

/* The slot of the process that chose a communication ID, if that was one of ours. */
static inline uint8_t cm_id_slot(uint32_t id)
{
    return (uint8_t)(id >> 24);
}

/* A table key for a number that a peer chose. */
uint64_t cm_peer_key(const struct gid *peer, uint32_t number);
