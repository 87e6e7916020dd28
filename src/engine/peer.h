/* The workers that connected QPs send to. All QPs to one of them share a window and wait queues; on shared memory, all
 * those of one shard. Needs the worker's lock. */
#pragma once

#include "engine/worker.h"

struct peer {
    struct congestion congestion;
    struct tid_peer tid;
    struct wait_queues queues;
    struct link_route route;
    struct path path;
    uint8_t slot;
    bool shared;
    unsigned users;
    struct table_node node;
};

/* Finds the peer at the end of a prepared path, and gives it one more user. Returns as engine_qp_set_peers. */
int peer_get(struct worker *worker, struct shard *shard, const struct path *path, uint32_t dest_qp,
             struct peer **found);

/* Does nothing to NULL. */
void peer_put(struct worker *worker, struct peer *peer);

/* Hands one use of `peer` to a locked QP, which gives up the peer that it had. */
void peer_connect(struct engine_qp *eqp, struct peer *peer);

/* Gives up both of a locked QP's peers. */
void peer_disconnect(struct engine_qp *eqp);
