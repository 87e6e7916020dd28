/* A QP's life in a worker, and the engine's part of its transport_ops. Those run under the QP's lock. */
#include "engine/qp.h"

#include <errno.h>

#include "engine/hold.h"
#include "engine/last_ack.h"
#include "engine/peer.h"
#include "engine/predicted.h"
#include "engine/ready.h"
#include "engine/scheduler.h"
#include "engine/timers.h"

static void report(struct engine_qp *eqp, struct engine_event event)
{
    assert(lock_is_held(&eqp->lock));
    event.eqp = eqp;
    eqp->worker->ops->report(eqp->worker, &event);
}

/* A secret permutation of a counter: hard to guess, yet no number returns until the shard's others have had their turn.
 */
static uint32_t next_number(struct worker *worker, struct shard *shard)
{
    uint8_t halves[2] = {shard->next_serial >> 8, (uint8_t)shard->next_serial};

    shard->next_serial++;
    for (unsigned pass = 0; pass < 4; pass++) {
        unsigned changed = pass % 2, other = 1 - changed;
        uint64_t state = worker->config.number_secret ^ (pass << 8 | halves[other]);
        halves[changed] ^= (uint8_t)random_next(&state);
    }
    return (uint32_t)worker->config.slot << 16 | (uint32_t)halves[0] << 8 | halves[1];
}

int engine_qp_add(struct engine_qp *eqp, struct worker *worker, unsigned shard)
{
    assert(worker->config.slot && eqp->port);
    eqp->worker = worker;
    eqp->queues = &eqp->own_queues;
    eqp->armed_for = NEVER;

    worker_lock(worker);
    bool has_room = timers_reserve(&worker->timers, worker->qps.count + 1);
    if (has_room) {
        eqp->shard = worker_use_shard(worker, shard);
        eqp->shard->qp_count++;
        eqp->own_queues.scheduler = &eqp->shard->scheduler;
        do
            eqp->qp.number = next_number(worker, eqp->shard);
        while (&worker->shards[qpn_shard(eqp->qp.number)] != eqp->shard || worker_find_qp(worker, eqp->qp.number));
        eqp->route.qp_number = eqp->qp.number;
        eqp->route.qp_ordinal = ++worker->qps_made;
        table_insert(&worker->qps, &eqp->by_number, eqp->qp.number);
        list_append(&worker->all_qps, &eqp->in_worker);
    }
    worker_release(worker);
    return has_room ? 0 : ENOMEM;
}

/* The program may now tell its peer to start afresh, and nothing of this connection may reach either end after that. */
static void leave_connection(struct engine_qp *eqp)
{
    link_settle(&eqp->route);
    link_forget_ack(&eqp->route);
    if (eqp->event_slots[0] || eqp->event_slots[1])
        link_withdraw_events(&eqp->worker->links, eqp->qp.number);
    eqp->event_slots[0] = eqp->event_slots[1] = NULL;
    eqp->offers_events = false;
    last_ack_discard(eqp);
    hold_discard(eqp);
}

void engine_qp_remove(struct engine_qp *eqp)
{
    struct worker *worker = eqp->worker;

    worker_lock(worker);
    lock_take(&eqp->lock);
    assert(!eqp->groups);
    qp_respond(&eqp->qp, true);
    leave_connection(eqp);
    report(eqp, (struct engine_event){.type = ENGINE_QP_REMOVED});
    qp_reset(&eqp->qp);
    peer_disconnect(eqp);
    timers_remove(eqp);
    ready_remove(eqp);
    eqp->shard->recent_qps[eqp->qp.number % RECENT_QPS] = NULL;
    eqp->shard->qp_count--;
    table_remove(&worker->qps, &eqp->by_number);
    list_remove(&worker->all_qps, &eqp->in_worker);
    timers_reserve(&worker->timers, worker->qps.count);
    lock_give(&eqp->lock);
    worker_unlock(worker);
}

bool engine_qp_must_drain(struct engine_qp *eqp, enum ibv_qp_state to)
{
    const struct qp *qp = &eqp->qp;

    lock_take(&eqp->lock);
    bool is_reliable = qp->service == SERVICE_RC || qp->service == SERVICE_XRC;
    bool starts_receiving = qp->state == IBV_QPS_INIT && to == IBV_QPS_RTR;
    /* A response to the last connection's request would pass for one to the next's. */
    bool may_get_stale_response = qp->state == IBV_QPS_RTR && to == IBV_QPS_RTS && eqp->has_been_reset;
    /* A request whose ACK has come must not be flushed. */
    bool flushes_requests = to == IBV_QPS_ERR && qp->sq.oldest != qp->sq.posted;
    lock_give(&eqp->lock);
    return starts_receiving || (is_reliable && (may_get_stale_response || flushes_requests));
}

void engine_qp_drain(struct engine_qp *eqp)
{
    struct worker *worker = eqp->worker;

    worker_lock(worker);
    /* The broker may report a peer's death before its ring does. At RTS this discards what is stale. */
    last_ack_collect(eqp);
    worker_drain(worker);
    worker_unlock(worker);
}

int engine_qp_set_peers(struct engine_qp *eqp, const struct path *path, const struct path *alternate, uint32_t dest_qp)
{
    struct worker *worker = eqp->worker;
    struct peer *peer = NULL, *alternate_peer = NULL;

    int error = path ? peer_get(worker, eqp->shard, path, dest_qp, &peer) : 0;
    if (!error && alternate)
        error = peer_get(worker, eqp->shard, alternate, dest_qp, &alternate_peer);
    if (error) {
        peer_put(worker, peer);
        return error;
    }

    /* Owed ACKs go first, so that the peer's requests complete even if this QP is reset. */
    qp_respond(&eqp->qp, true);
    if (peer)
        peer_connect(eqp, peer);
    if (alternate_peer) {
        peer_put(worker, eqp->alternate_peer);
        eqp->alternate_peer = alternate_peer;
    }
    return 0;
}

void engine_qp_modify(struct engine_qp *eqp, const struct ibv_qp_attr *attr, int mask, const struct path *path,
                      const struct path *alternate)
{
    qp_modify(&eqp->qp, attr, mask, path, alternate);
    eqp->route.shard = (uint8_t)qpn_shard(eqp->qp.attr.dest_qp_num);
    if (eqp->qp.state == IBV_QPS_RESET) {
        eqp->has_been_reset = true;
        peer_disconnect(eqp);
    } else {
        engine_qp_transmit(eqp, worker_now(eqp->worker));
    }
    if (eqp->qp.state == IBV_QPS_RESET || eqp->qp.state == IBV_QPS_ERR)
        leave_connection(eqp);
    predicted_review(eqp);
}

void engine_qp_offer_events(struct engine_qp *eqp, struct event_slot *slot, bool is_receive)
{
    struct event_slot **offered = &eqp->event_slots[is_receive ? 0 : 1];

    assert(lock_is_held(&eqp->lock));
    if (*offered == slot || !eqp->predicts)
        return;
    *offered = slot;
    eqp->offers_events = true;
    predicted_review(eqp);
}

void engine_qp_transmit(struct engine_qp *eqp, uint64_t now)
{
    struct worker *worker = eqp->worker;

    assert(worker_is_locked(worker));
    round_note_unsent(&worker->round, scheduler_request(eqp, now));
    round_note_unsent(&worker->round, scheduler_respond(eqp));
    timers_update(eqp);
}

int engine_qp_emit(struct qp *qp, const struct path *path, const struct packet *run, const struct span *payload)
{
    struct engine_qp *eqp = engine_qp_of(qp);
    int all = (int)packet_count(run);

    assert(lock_is_held(&eqp->lock));
    if (port_is_down(eqp->port))
        return all;
    if (qp->service == SERVICE_UD && !link_find_route(&eqp->worker->links, &eqp->route, path, run->dest_qp))
        return all;
    if (!eqp->counters[COUNTER_SENT_PACKETS] && (qp->service == SERVICE_UC || qp->service == SERVICE_UD))
        report(eqp, (struct engine_event){.type = ENGINE_FIRST_DATAGRAM, .path = path, .packet = run});

    int taken = link_send(&eqp->route, path, run, payload);
    assert(taken <= all);
    if (taken <= 0)
        return taken;
    uint32_t bytes = MIN(run->length, (uint32_t)taken * qp->mtu);
    eqp->counters[COUNTER_SENT_PACKETS] += (uint32_t)taken;
    eqp->counters[COUNTER_SENT_BYTES] += bytes;
    if (link_is_shared(&eqp->route))
        eqp->counters[COUNTER_SHARED_MEMORY_BYTES] += bytes;
    return taken;
}

void engine_qp_count(struct qp *qp, enum counter counter, uint32_t amount)
{
    struct engine_qp *eqp = engine_qp_of(qp);

    /* These two are the port's, which ibv_query_port reports without visiting every QP. */
    if (counter == COUNTER_BAD_PKEY || counter == COUNTER_BAD_QKEY)
        port_count(eqp->port, counter, amount);
    else
        eqp->counters[counter] += amount;

    if (counter == COUNTER_RNR_NAKS_RECEIVED)
        report(eqp, (struct engine_event){.type = ENGINE_RNR_NAK});
    else if (counter == COUNTER_PROBES && !eqp->shard->runs_alone) /* a query to the peer needs the worker's lock */
        report(eqp, (struct engine_event){.type = ENGINE_PROBE});
}

void engine_qp_failed(struct qp *qp, const struct send_wqe *request, const struct packet *packet)
{
    report(engine_qp_of(qp), (struct engine_event){.type = ENGINE_QP_FAILED, .request = request, .packet = packet});
}

void engine_qp_dropped(struct qp *qp, const struct diagnosis *why, const struct path *path, const struct packet *packet)
{
    /* These two draw a NAK, and have counters of their own. */
    bool is_unreliable = qp->service == SERVICE_UC || qp->service == SERVICE_UD;
    bool is_answered = why->cause == CAUSE_PSN_MISMATCH || (why->cause == CAUSE_NO_RECEIVE && !is_unreliable);

    if (!is_answered)
        engine_qp_count(qp, COUNTER_DROPPED_PACKETS, packet_count(packet));
    report(engine_qp_of(qp),
           (struct engine_event){.type = ENGINE_PACKET_DROPPED, .why = why, .path = path, .packet = packet});
}

enum silence_cause engine_qp_explain_silence(struct qp *qp)
{
    const struct engine_qp *eqp = engine_qp_of(qp);

    if (port_is_down(eqp->port))
        return SILENCE_UNEXPLAINED;
    return link_explain_silence(&eqp->route, &qp->path, qp->attr.dest_qp_num, qp->requester.heard_at,
                                worker_now(eqp->worker));
}

void engine_qp_migrated(struct qp *qp)
{
    struct engine_qp *eqp = engine_qp_of(qp);

    /* The alternate path stays set, and may be armed again. */
    eqp->alternate_peer->users++;
    peer_connect(eqp, eqp->alternate_peer);
}

void engine_qp_record_ack(struct qp *qp, uint32_t psn, const struct packet *extension_ack)
{
    struct engine_qp *eqp = engine_qp_of(qp);

    assert(lock_is_held(&eqp->shard->lock) && lock_is_held(&eqp->lock));
    link_record_ack(&eqp->route, qp, psn, extension_ack);
}
