#include "engine/peer.h"

#include <errno.h>
#include <stdlib.h>

#include "base/bytes.h"
#include "engine/scheduler.h"

static uint64_t key_of(const struct gid *address, uint8_t slot)
{
    return table_key_add(table_key_add(slot, get_be64(address->raw)), get_be64(address->raw + 8));
}

static struct path_traits traits_of(struct worker *worker, const struct peer *peer)
{
    bool is_slowed = stage_slows_packets(&worker->links.stage);

    return (struct path_traits){.capacity = link_capacity(&peer->route),
                                .is_lossless = peer->shared && !is_slowed,
                                .may_be_far = is_slowed || !link_find_port(&worker->links, &peer->path.destination),
                                .queue_delay = &worker->queue_delay};
}

int peer_get(struct worker *worker, struct shard *shard, const struct path *path, uint32_t dest_qp, struct peer **found)
{
    uint8_t slot = qpn_slot(dest_qp);
    uint64_t key = key_of(&path->destination, slot);
    struct link_route route = {0};

    assert(worker_is_locked(worker));
    if (!link_find_route(&worker->links, &route, path, dest_qp))
        return EADDRNOTAVAIL;
    bool shared = link_is_shared(&route);
    struct scheduler *scheduler = shared ? &shard->scheduler : &worker->scheduler;
    TABLE_EACH (struct peer, peer, &worker->peers, key, node) {
        if (peer->slot == slot && peer->queues.scheduler == scheduler && gid_equal(&peer->path.source, &path->source) &&
            gid_equal(&peer->path.destination, &path->destination)) {
            peer->users++;
            *found = peer;
            return 0;
        }
    }

    struct peer *peer = malloc(sizeof *peer);
    if (!peer)
        return ENOMEM;
    *peer = (struct peer){
        .queues.scheduler = scheduler, .route = route, .path = *path, .slot = slot, .shared = shared, .users = 1};
    struct path_traits traits = traits_of(worker, peer);
    congestion_init(&peer->congestion, &traits);
    tid_peer_init(&peer->tid, &traits);
    table_insert(&worker->peers, &peer->node, key);
    *found = peer;
    return 0;
}

void peer_put(struct worker *worker, struct peer *peer)
{
    if (!peer || --peer->users)
        return;
    assert(!peer->queues.node.linked && peer->congestion.in_flight == 0);
    assert(peer->tid.inbound.in_flight == 0 && !peer->tid.flows && !peer->tid.sinks);
    table_remove(&worker->peers, &peer->node);
    free(peer);
}

/* Shared memory loses nothing and pushes back by itself, so TID RDMA would only add round trips to it. */
static struct tid_context *extensions_for(const struct engine_qp *eqp, const struct peer *peer)
{
    struct worker *worker = eqp->worker;

    if (!worker->config.extensions || peer->shared || eqp->qp.type != IBV_QPT_RC)
        return NULL;
    if (!worker->tid.min_length)
        tid_context_init(&worker->tid, link_capacity(&peer->route), worker->config.tid_secret);
    return &worker->tid;
}

static void change_peer(struct engine_qp *eqp, struct peer *peer)
{
    struct peer *old = eqp->peer;

    assert(worker_is_locked(eqp->worker) && lock_is_held(&eqp->lock));
    /* A UC QP waits alone, since its receiver may pause it and no other. */
    scheduler_move(eqp, peer && eqp->qp.type != IBV_QPT_UC ? &peer->queues : &eqp->own_queues);
    qp_set_congestion(&eqp->qp, peer ? &peer->congestion : NULL);
    eqp->peer = peer;
    peer_put(eqp->worker, old);
}

void peer_connect(struct engine_qp *eqp, struct peer *peer)
{
    /* A change of path keeps what has been negotiated. */
    if (!eqp->peer)
        tid_attach(&eqp->qp, extensions_for(eqp, peer), &peer->tid);
    else
        tid_set_peer(&eqp->qp, &peer->tid);
    link_copy_route(&eqp->route, &peer->route);
    change_peer(eqp, peer);
}

void peer_disconnect(struct engine_qp *eqp)
{
    change_peer(eqp, NULL);
    tid_detach(&eqp->qp);
    peer_put(eqp->worker, eqp->alternate_peer);
    eqp->alternate_peer = NULL;
}
