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
static struct tid_context *extensions_for(const struct verbs_qp *vqp, const struct peer *peer)
{
    if (!settings()->extensions || peer->shared || vqp->qp.type != IBV_QPT_RC)
        return NULL;
    if (!tid_context.min_length)
        tid_context_init(&tid_context, link_capacity(&peer->route), sys_random());
    return &tid_context;
}

struct peer *peer_connect(struct verbs_qp *vqp, struct peer *peer)
{
    struct peer *old = vqp->peer;

    backlog_move(vqp, peer ? &peer->room : &vqp->own_room);
    qp_set_congestion(&vqp->qp, peer ? &peer->congestion : NULL);
    vqp->peer = peer;
    if (peer) {
        vqp->route.socket = peer->route.socket;
        vqp->route.shared = peer->route.shared;
        vqp->route.position = 0;
        vqp->route.draws = (struct fault_draws){0};
    }
    if (!old)
        vqp->qp.extensions.context = peer ? extensions_for(vqp, peer) : NULL;
    return old;
}

void peer_disconnect(struct verbs_qp *vqp)
{
    peer_put(peer_connect(vqp, NULL));
    peer_put(vqp->alternate_peer);
    vqp->alternate_peer = NULL;
}

void peers_after_fork(void)
{
    peers = (struct table){0};
    tid_context.min_length = 0;
}
