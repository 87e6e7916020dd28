/* A QP of any service with the one that it sends to, both in this process. */
#pragma once

#include "traffic.h"

struct pair {
    struct end from, to;
    struct ibv_ah *ah;   /* for UD */
    struct ibv_srq *srq; /* for XRC */
};

/* Both are left in RESET, with queues of `depth` requests. The type is the sender's. */
struct pair pair_new(enum ibv_qp_type type, unsigned depth);
void pair_raise(struct pair *pair, enum ibv_qp_state state);

/* A signalled SEND of `size` bytes, which has `number` as its immediate data. */
void pair_send(struct pair *pair, uint32_t number, uint32_t size);
void pair_post_receive(struct pair *pair);

/* The next completion of the receiver must be that of this message. */
void pair_expect(struct pair *pair, uint32_t number);

/* Polls for messages between two RC ends, after which packets lie unread for a while and wake no thread. */
void keep_background_thread_asleep(struct end *a, struct end *b);
