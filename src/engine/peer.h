/* The processes that connected QPs send to. The engine's lock covers them. */
#pragma once

#include "engine/scheduler.h"

struct peer {
    struct congestion congestion;
    struct waiting_room room;
    struct link_route route;
    struct path path;
    uint8_t slot;
    bool shared;
    unsigned users;
    struct table_node node;
};

/* The peer at the end of a prepared path, with one more user; or NULL with errno. */
struct peer *peer_get(const struct path *path, uint32_t dest_qp);

/* Does nothing to NULL. */
void peer_put(struct peer *peer);

/* Hands one use of `peer` to a locked QP, and returns the use that it had before, or NULL. */
struct peer *peer_connect(struct verbs_qp *vqp, struct peer *peer);

/* Gives up both of a locked QP's peers. */
void peer_disconnect(struct verbs_qp *vqp);

/* Inherited QPs never look at their peers, so a child only has to start a new table. */
void peers_after_fork(void);
