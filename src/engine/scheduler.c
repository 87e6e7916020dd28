#include "engine/scheduler.h"

#include "engine/timers.h"

/* Enough that short turns add up to a batch, and few enough that ACKs are read in between. */
enum { TURNS_PER_VISIT = 4 };

static struct lock lock;
static struct list rooms;           /* those in which someone waits */
static _Atomic unsigned room_count; /* also read without the lock, to skip an empty backlog */

/* All QPs grant TID data out of one budget, whoever their peers are. */
static struct waiting_room budget_room;

static struct waiting_room *room_of(const struct verbs_qp *vqp, enum wait_kind kind)
{
    return kind == WAIT_TO_GRANT ? &budget_room : vqp->room;
}

static void enqueue(struct verbs_qp *vqp, enum wait_kind kind)
{
    struct waiting_room *room = room_of(vqp, kind);

    vqp->waiting[kind] = true;
    list_append(&room->queues[kind], &vqp->wait_nodes[kind]);
    room->lengths[kind]++;
    if (!room->node.linked) {
        list_append(&rooms, &room->node);
        room_count++;
    }
}

static void dequeue(struct verbs_qp *vqp, enum wait_kind kind)
{
    struct waiting_room *room = room_of(vqp, kind);

    if (!vqp->waiting[kind])
        return;
    vqp->waiting[kind] = false;
    list_remove(&room->queues[kind], &vqp->wait_nodes[kind]);
    room->lengths[kind]--;
    if (!room->queues[WAIT_TO_RESPOND].first && !room->queues[WAIT_TO_REQUEST].first &&
        !room->queues[WAIT_TO_GRANT].first) {
        list_remove(&rooms, &room->node);
        room_count--;
    }
}

static enum backlog_state state_after(enum transmit_result result)
{
    return result == TRANSMIT_TURN_OVER   ? BACKLOG_READY
           : result == TRANSMIT_LINK_FULL ? BACKLOG_LINK_FULL
                                          : BACKLOG_QUIET;
}

static enum backlog_state wait_unless_idle(struct verbs_qp *vqp, enum wait_kind kind, enum transmit_result result)
{
    if (result != TRANSMIT_IDLE && !vqp->waiting[kind]) {
        lock_take(&lock);
        enqueue(vqp, kind);
        lock_give(&lock);
        /* The ACK that emptied the window may have come just before we joined the queue, and no other will. */
        const struct congestion *window =
            kind == WAIT_TO_GRANT ? &vqp->qp.extensions.context->budget : vqp->qp.congestion;
        if (result == TRANSMIT_WINDOW_FULL && window->in_flight == 0)
            return BACKLOG_READY;
    }
    return state_after(result);
}

enum backlog_state backlog_respond(struct verbs_qp *vqp, bool acknowledge)
{
    if (vqp->waiting[WAIT_TO_RESPOND])
        return BACKLOG_QUIET;
    return wait_unless_idle(vqp, WAIT_TO_RESPOND, qp_respond(&vqp->qp, acknowledge));
}

static enum backlog_state request(struct verbs_qp *vqp, uint64_t now)
{
    if (!qp_has_requests(&vqp->qp) || vqp->waiting[WAIT_TO_REQUEST])
        return BACKLOG_QUIET;
    if (!atomic_load_explicit(&vqp->room->lengths[WAIT_TO_REQUEST], memory_order_relaxed))
        return wait_unless_idle(vqp, WAIT_TO_REQUEST, qp_request(&vqp->qp, now));

    /* If those ahead have just left, nobody else will think of this room. */
    lock_take(&lock);
    bool is_first = !vqp->room->queues[WAIT_TO_REQUEST].first;
    enqueue(vqp, WAIT_TO_REQUEST);
    lock_give(&lock);
    return is_first ? BACKLOG_READY : BACKLOG_QUIET;
}

enum backlog_state backlog_request(struct verbs_qp *vqp, uint64_t now)
{
    enum backlog_state state = request(vqp, now);
    if (!qp_has_grants(&vqp->qp))
        return state;
    enum transmit_result result = qp_grant(&vqp->qp, !budget_room.lengths[WAIT_TO_GRANT], now);
    enum backlog_state granting = wait_unless_idle(vqp, WAIT_TO_GRANT, result);
    return MAX(state, granting);
}

static struct verbs_qp *first_in(struct waiting_room *room, enum wait_kind kind)
{
    lock_take(&lock);
    struct list_node *node = room->queues[kind].first;
    lock_give(&lock);
    return node ? CONTAINER_OF(node - kind, struct verbs_qp, wait_nodes) : NULL;
}

/* A QP that got nothing out keeps its place. */
static enum transmit_result give_turn(struct verbs_qp *vqp, enum wait_kind kind, uint64_t now)
{
    lock_take(&vqp->lock);
    uint64_t sent = vqp->counters[COUNTER_SENT_PACKETS];
    enum transmit_result result = kind == WAIT_TO_RESPOND ? qp_respond(&vqp->qp, true)
                                  : kind == WAIT_TO_GRANT ? qp_grant(&vqp->qp, true, now)
                                                          : qp_request(&vqp->qp, now);
    if (result <= TRANSMIT_TURN_OVER || vqp->counters[COUNTER_SENT_PACKETS] != sent) {
        lock_take(&lock);
        dequeue(vqp, kind);
        if (result != TRANSMIT_IDLE)
            enqueue(vqp, kind);
        lock_give(&lock);
    }
    /* A converted READ that has just begun has its data to ask for. */
    if (kind == WAIT_TO_REQUEST && qp_has_grants(&vqp->qp))
        wait_unless_idle(vqp, WAIT_TO_GRANT, TRANSMIT_TURN_OVER);
    timers_update(vqp);
    lock_give(&vqp->lock);
    return result;
}

static enum backlog_state serve_queue(struct waiting_room *room, enum wait_kind kind, uint64_t now)
{
    for (unsigned turn = 0; turn < TURNS_PER_VISIT; turn++) {
        struct verbs_qp *vqp = first_in(room, kind);
        if (!vqp)
            return BACKLOG_QUIET;
        enum transmit_result result = give_turn(vqp, kind, now);
        if (result != TRANSMIT_IDLE)
            return state_after(result);
    }
    return BACKLOG_READY;
}

/* Rooms go only under the engine's lock, so one stays valid while it is served without ours. */
static struct waiting_room *rotate_rooms(void)
{
    lock_take(&lock);
    struct waiting_room *room = LIST_FIRST_ITEM(&rooms, struct waiting_room, node);
    if (room) {
        list_remove(&rooms, &room->node);
        list_append(&rooms, &room->node);
    }
    lock_give(&lock);
    return room;
}

enum backlog_state backlog_serve(uint64_t now)
{
    enum backlog_state state = BACKLOG_QUIET;
    unsigned grants_before = budget_room.lengths[WAIT_TO_GRANT];
    struct waiting_room *room;

    for (unsigned left = room_count; left && (room = rotate_rooms()); left--) {
        for (enum wait_kind kind = 0; kind < WAIT_KINDS; kind++) {
            enum backlog_state after = serve_queue(room, kind, now);
            state = MAX(state, after);
        }
    }
    return grants_before == 0 && budget_room.lengths[WAIT_TO_GRANT] ? BACKLOG_READY : state;
}

bool backlog_is_empty(void)
{
    return room_count == 0;
}

void backlog_move(struct verbs_qp *vqp, struct waiting_room *room)
{
    lock_take(&lock);
    for (enum wait_kind kind = 0; kind < WAIT_KINDS; kind++)
        dequeue(vqp, kind);
    vqp->room = room;
    lock_give(&lock);
}

void backlog_after_fork(void)
{
    lock_reset(&lock);
    rooms = (struct list){0};
    budget_room = (struct waiting_room){0};
    room_count = 0;
}
