#include "engine/peer.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "os/log.h"
#include "os/sys.h"

static struct table peers;
static struct tid_context tid_context;

struct peer *peer_get(const struct path *path, uint32_t dest_qp)
{
    uint8_t slot = qpn_slot(dest_qp);
    uint64_t key =
        table_key_add(table_key_add(slot, get_be64(path->destination.raw)), get_be64(path->destination.raw + 8));
    struct link_route route = {0};

    if (!link_find_route(&route, path, dest_qp))
        return REFUSE_NULL(EADDRNOTAVAIL, "ibv_modify_qp", "the device could not bind %s",
                           gid_text(&path->source).text);
    bool shared = link_is_shared(&route);
    TABLE_EACH (struct peer, peer, &peers, key, node) {
        if (peer->slot == slot && peer->shared == shared && gid_equal(&peer->path.source, &path->source) &&
            gid_equal(&peer->path.destination, &path->destination)) {
            peer->users++;
            return peer;
        }
    }

    struct peer *peer = malloc(sizeof *peer);
    if (!peer)
        return NULL;
    *peer = (struct peer){.route = route, .path = *path, .slot = slot, .shared = shared, .users = 1};
    congestion_init(&peer->congestion, link_capacity(&route), !shared);
    table_insert(&peers, &peer->node, key);
    return peer;
}

void peer_put(struct peer *peer)
{
    if (!peer || --peer->users)
        return;
    table_remove(&peers, &peer->node);
    free(peer);
}

/* Shared memory loses nothing and pushes back by itself, so TID RDMA would only add round trips to it. */
static struct tid_context *extensions_for(const struct queue_pair *pair, const struct peer *peer)
{
    if (!settings()->extensions || peer->shared || pair->qp.type != IBV_QPT_RC)
        return NULL;
    if (!tid_context.min_length)
        tid_context_init(&tid_context, link_capacity(&peer->route), sys_random());
    return &tid_context;
}

struct peer *peer_connect(struct queue_pair *pair, struct peer *peer)
{
    struct peer *old = pair->peer;

    backlog_move(pair, peer ? &peer->room : &pair->own_room);
    qp_set_congestion(&pair->qp, peer ? &peer->congestion : NULL);
    pair->peer = peer;
    if (peer) {
        pair->route.socket = peer->route.socket;
        pair->route.shared = peer->route.shared;
        pair->route.position = 0;
        pair->route.draws = (struct fault_draws){0};
    }
    if (!old)
        pair->qp.extensions.context = peer ? extensions_for(pair, peer) : NULL;
    return old;
}

void peer_disconnect(struct queue_pair *pair)
{
    peer_put(peer_connect(pair, NULL));
    peer_put(pair->alternate_peer);
    pair->alternate_peer = NULL;
}

void peers_after_fork(void)
{
    peers = (struct table){0};
    tid_context.min_length = 0;
}
