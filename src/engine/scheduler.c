#include "engine/scheduler.h"

#include "engine/peer.h"
#include "engine/timers.h"

/* Enough that short turns add up to a batch, and few enough that ACKs are read in between. */
enum { TURNS_PER_VISIT = 4 };

static struct scheduler *scheduler_of(const struct engine_qp *eqp)
{
    return eqp->queues->scheduler;
}

/* A run that the link took only part of draws no ACK until its last packet goes. On shared memory each part does. */
static bool has_cut_run(const struct engine_qp *eqp)
{
    return eqp->peer && !eqp->peer->shared && eqp->qp.requester.next < eqp->qp.requester.run_end;
}

static void enqueue(struct engine_qp *eqp, enum wait_kind kind)
{
    struct scheduler *scheduler = scheduler_of(eqp);
    struct wait_queues *queues = eqp->queues;

    assert(lock_is_held(&eqp->lock) && lock_is_held(&scheduler->lock) && !eqp->waiting[kind]);
    eqp->waiting[kind] = true;
    list_append(&queues->queues[kind], &eqp->wait_nodes[kind]);
    queues->lengths[kind]++;
    if (kind == WAIT_TO_GRANT)
        scheduler->granters++;
    if (kind == WAIT_TO_REQUEST && has_cut_run(eqp)) {
        eqp->has_cut_run = true;
        queues->cut_runs++;
    }
    if (!queues->node.linked) {
        list_append(&scheduler->busy, &queues->node);
        scheduler->busy_count++;
    }
}

static bool are_empty(const struct wait_queues *queues)
{
    for (enum wait_kind kind = 0; kind < WAIT_KINDS; kind++)
        if (queues->queues[kind].first)
            return false;
    return true;
}

static void dequeue(struct engine_qp *eqp, enum wait_kind kind)
{
    struct scheduler *scheduler = scheduler_of(eqp);
    struct wait_queues *queues = eqp->queues;

    assert(lock_is_held(&eqp->lock) && lock_is_held(&scheduler->lock));
    if (!eqp->waiting[kind])
        return;
    assert(queues->lengths[kind] > 0 && queues->node.linked);
    eqp->waiting[kind] = false;
    list_remove(&queues->queues[kind], &eqp->wait_nodes[kind]);
    queues->lengths[kind]--;
    if (kind == WAIT_TO_GRANT)
        scheduler->granters--;
    if (kind == WAIT_TO_REQUEST && eqp->has_cut_run) {
        eqp->has_cut_run = false;
        queues->cut_runs--;
    }
    if (are_empty(queues)) {
        list_remove(&scheduler->busy, &queues->node);
        scheduler->busy_count--;
    }
}

static enum unsent unsent_after(enum transmit_result result)
{
    if (result == TRANSMIT_TURN_OVER)
        return UNSENT_READY;
    return result == TRANSMIT_LINK_FULL ? UNSENT_LINK_FULL : UNSENT_NONE;
}

static bool window_is_empty(const struct engine_qp *eqp, enum wait_kind kind)
{
    if (kind == WAIT_TO_GRANT)
        return eqp->peer->tid.inbound.in_flight == 0 && eqp->worker->tid.granted == 0;
    return eqp->qp.congestion->in_flight == 0;
}

static enum unsent wait_unless_idle(struct engine_qp *eqp, enum wait_kind kind, enum transmit_result result)
{
    if (result == TRANSMIT_IDLE || eqp->waiting[kind])
        return unsent_after(result);
    lock_take(&scheduler_of(eqp)->lock);
    enqueue(eqp, kind);
    lock_give(&scheduler_of(eqp)->lock);

    /* The ACK that emptied the window may have come just before we joined the queue, and no other will. */
    if (result == TRANSMIT_WINDOW_FULL && window_is_empty(eqp, kind))
        return UNSENT_READY;
    return unsent_after(result);
}

enum unsent scheduler_respond(struct engine_qp *eqp)
{
    if (eqp->waiting[WAIT_TO_RESPOND])
        return UNSENT_NONE;
    return wait_unless_idle(eqp, WAIT_TO_RESPOND, qp_respond(&eqp->qp, true));
}

enum unsent scheduler_probe(struct engine_qp *eqp)
{
    return eqp->waiting[WAIT_TO_PROBE] ? UNSENT_NONE : wait_unless_idle(eqp, WAIT_TO_PROBE, qp_probe(&eqp->qp));
}

static enum unsent request(struct engine_qp *eqp, uint64_t now)
{
    if (!qp_has_requests(&eqp->qp) || eqp->waiting[WAIT_TO_REQUEST])
        return UNSENT_NONE;
    if (!atomic_load_explicit(&eqp->queues->lengths[WAIT_TO_REQUEST], memory_order_relaxed))
        return wait_unless_idle(eqp, WAIT_TO_REQUEST, qp_request(&eqp->qp, now));

    /* If those ahead have just left, nobody else will look at this queue. */
    lock_take(&scheduler_of(eqp)->lock);
    bool is_first = !eqp->queues->queues[WAIT_TO_REQUEST].first;
    enqueue(eqp, WAIT_TO_REQUEST);
    lock_give(&scheduler_of(eqp)->lock);
    return is_first ? UNSENT_READY : UNSENT_NONE;
}

enum unsent scheduler_request(struct engine_qp *eqp, uint64_t now)
{
    enum unsent requests = request(eqp, now);
    if (!qp_has_grants(&eqp->qp))
        return requests;
    bool others_wait = scheduler_of(eqp)->granters;
    enum transmit_result result = qp_grant(&eqp->qp, !others_wait, now);
    /* Those may be waiting for another peer's window, and then no packet will bring this QP's turn. */
    if (others_wait && result == TRANSMIT_WINDOW_FULL && !eqp->queues->lengths[WAIT_TO_GRANT])
        result = TRANSMIT_TURN_OVER;
    return MAX(requests, wait_unless_idle(eqp, WAIT_TO_GRANT, result));
}

static struct engine_qp *first_in(struct scheduler *scheduler, struct wait_queues *queues, enum wait_kind kind)
{
    lock_take(&scheduler->lock);
    struct list_node *node = queues->queues[kind].first;
    lock_give(&scheduler->lock);
    return node ? CONTAINER_OF(node - kind, struct engine_qp, wait_nodes) : NULL;
}

static enum transmit_result transmit(struct qp *qp, enum wait_kind kind, uint64_t now)
{
    switch (kind) {
    case WAIT_TO_RESPOND:
        return qp_respond(qp, true);
    case WAIT_TO_PROBE:
        return qp_probe(qp);
    case WAIT_TO_GRANT:
        return qp_grant(qp, true, now);
    default:
        return qp_request(qp, now);
    }
}

static uint64_t bytes_sent(const struct engine_qp *eqp)
{
    return eqp->counters[COUNTER_SENT_BYTES] + eqp->counters[COUNTER_SENT_PACKETS] * MAX_HEADER_SIZE;
}

/* The first kind takes what room a full link has, so each is first for about a packet's worth of bytes. */
static void share_full_link(struct wait_queues *queues, enum wait_kind kind, uint64_t bytes)
{
    queues->sent_in_place += bytes;
    if (kind == queues->first_kind)
        bytes += queues->first_kind_sent;
    queues->first_kind = bytes < MAX_MTU ? kind : (kind + 1) % WAIT_KINDS;
    queues->first_kind_sent = bytes < MAX_MTU ? (uint32_t)bytes : 0;
}

/* What has come of a visit to one peer's queues. */
struct visit {
    enum unsent unsent;
    bool has_sent, met_full_link;
};

static enum transmit_result give_turn(struct engine_qp *eqp, enum wait_kind kind, struct visit *visit, uint64_t now)
{
    lock_take(&eqp->lock);
    uint64_t before = bytes_sent(eqp);
    enum transmit_result result = transmit(&eqp->qp, kind, now);
    bool has_sent = bytes_sent(eqp) != before;

    eqp->shard->round.queues_moved |= has_sent;
    visit->has_sent |= has_sent;
    visit->met_full_link |= result == TRANSMIT_LINK_FULL;
    if (has_sent)
        share_full_link(eqp->queues, kind, bytes_sent(eqp) - before);
    /* The window may not open until a QP further back has finished its run, so this one gives up its place. */
    if (result == TRANSMIT_WINDOW_FULL && kind == WAIT_TO_REQUEST && eqp->queues->cut_runs)
        result = TRANSMIT_TURN_OVER;
    /* A QP that got nothing out keeps its place. */
    bool was_blocked = result == TRANSMIT_LINK_FULL || result == TRANSMIT_WINDOW_FULL;
    if (!was_blocked || has_sent) {
        lock_take(&scheduler_of(eqp)->lock);
        dequeue(eqp, kind);
        if (result != TRANSMIT_IDLE)
            enqueue(eqp, kind);
        lock_give(&scheduler_of(eqp)->lock);
    }
    /* A TID READ that has just begun has its data to ask for. */
    if (kind == WAIT_TO_REQUEST && qp_has_grants(&eqp->qp) && !eqp->waiting[WAIT_TO_GRANT])
        visit->unsent = MAX(visit->unsent, wait_unless_idle(eqp, WAIT_TO_GRANT, TRANSMIT_TURN_OVER));
    timers_update(eqp);
    lock_give(&eqp->lock);
    return result;
}

static enum unsent serve_queue(struct scheduler *scheduler, struct wait_queues *queues, enum wait_kind kind,
                               struct visit *visit, uint64_t now)
{
    for (unsigned turn = 0; turn < TURNS_PER_VISIT; turn++) {
        struct engine_qp *eqp = first_in(scheduler, queues, kind);
        if (!eqp)
            return UNSENT_NONE;
        enum transmit_result result = give_turn(eqp, kind, visit, now);
        if (result != TRANSMIT_IDLE)
            return unsent_after(result);
    }
    return UNSENT_READY;
}

static struct visit visit_peer(struct scheduler *scheduler, struct wait_queues *queues, uint64_t now)
{
    struct visit visit = {.unsent = UNSENT_NONE};

    for (unsigned i = 0, first = queues->first_kind; i < WAIT_KINDS; i++) {
        enum wait_kind kind = (first + i) % WAIT_KINDS;
        if (!queues->lengths[kind])
            continue;
        enum unsent unsent = serve_queue(scheduler, queues, kind, &visit, now);
        visit.unsent = MAX(visit.unsent, unsent);
    }
    return visit;
}

/* Peers share the link and the TID budget. A probe alone must not use up a turn that gives the others a full packet. */
static bool has_had_turn(const struct wait_queues *queues, const struct visit *visit)
{
    return visit->has_sent && (!visit->met_full_link || queues->sent_in_place >= MAX_MTU);
}

/*
 * Queues leave the list and are freed only under the lock that this runs under, so the next ones stay valid while these
 * are served without the scheduler's.
 */
enum unsent scheduler_run(struct scheduler *scheduler, uint64_t now)
{
    enum unsent unsent = UNSENT_NONE;

    lock_take(&scheduler->lock);
    struct list_node *next = scheduler->busy.first;
    for (unsigned left = scheduler->busy_count; left; left--) {
        struct wait_queues *queues = CONTAINER_OF(next, struct wait_queues, node);
        next = next->next;
        lock_give(&scheduler->lock);
        struct visit visit = visit_peer(scheduler, queues, now);
        unsent = MAX(unsent, visit.unsent);
        lock_take(&scheduler->lock);
        if (has_had_turn(queues, &visit) && queues->node.linked) {
            queues->sent_in_place = 0;
            list_remove(&scheduler->busy, &queues->node);
            list_append(&scheduler->busy, &queues->node);
        }
    }
    lock_give(&scheduler->lock);
    return unsent;
}

void scheduler_move(struct engine_qp *eqp, struct wait_queues *queues)
{
    lock_take(&scheduler_of(eqp)->lock);
    for (enum wait_kind kind = 0; kind < WAIT_KINDS; kind++)
        dequeue(eqp, kind);
    lock_give(&scheduler_of(eqp)->lock);
    eqp->queues = queues;
}
