#include "engine/hold.h"

#include <stdlib.h>

/* How long a QP waits for a program that is behind with its completions to post a receive. */
#define MAX_HOLD MILLISECONDS(20)
#define HOLD_RECHECK MICROSECONDS(100)

enum { PACKETS_PER_ROUND = 64 };

struct held_packet {
    struct list_node node;
    struct arrival arrival;
    uint8_t payload[];
};

static size_t size_to_hold(const struct packet *packet)
{
    return sizeof(struct held_packet) + packet->length;
}

static bool must_wait(struct engine_qp *eqp, const struct packet *packet, uint64_t now)
{
    const struct qp *qp = &eqp->qp;
    bool takes_receive =
        opcode_table[packet->opcode].operation == OPERATION_SEND || opcode_has(packet->opcode, HAS_IMMEDIATE);

    if (!takes_receive || qp->responder.has_receive || qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR)
        return false;
    enum receive_supply supply = eqp->worker->ops->receive_supply(eqp);
    if (supply == RECEIVE_POSTED)
        eqp->held.since = 0;
    if (supply != RECEIVE_EXPECTED)
        return false;
    if (!eqp->held.since)
        eqp->held.since = now;
    return now < eqp->held.since + MAX_HOLD;
}

/* Senders go on while half is left, since they may take a while to notice. */
static void update_pause(struct engine_qp *eqp)
{
    struct held_packets *held = &eqp->held;
    bool paused = held->bytes >= (held->paused ? PAUSE_HELD_BYTES / 2 : PAUSE_HELD_BYTES);

    if (paused != held->paused)
        link_pause(&eqp->worker->links, eqp->qp.number, paused);
    held->paused = paused;
}

static bool add_copy(struct engine_qp *eqp, const struct arrival *arrival)
{
    struct worker *worker = eqp->worker;
    size_t size = size_to_hold(&arrival->packet);
    struct held_packet *copy = worker->held_bytes + size <= MAX_HELD_BYTES ? malloc(size) : NULL;

    assert(worker_is_locked(worker));
    if (!copy)
        return false;
    copy->node = (struct list_node){0};
    copy->arrival =
        (struct arrival){.path = arrival->path, .packet = arrival->packet, .port = arrival->port, .known_opcode = true};
    copy->arrival.packet.payload = copy->payload;
    if (arrival->packet.length)
        memcpy(copy->payload, arrival->packet.payload, arrival->packet.length);
    if (!eqp->held.packets.first)
        list_append(&worker->holders, &eqp->held.node);
    list_append(&eqp->held.packets, &copy->node);
    eqp->held.bytes += size;
    worker->held_bytes += size;
    update_pause(eqp);
    return true;
}

static void remove_copy(struct engine_qp *eqp, struct held_packet *copy)
{
    size_t size = size_to_hold(&copy->arrival.packet);

    assert(eqp->held.bytes >= size && eqp->worker->held_bytes >= eqp->held.bytes);
    list_remove(&eqp->held.packets, &copy->node);
    if (!eqp->held.packets.first)
        list_remove(&eqp->worker->holders, &eqp->held.node);
    eqp->held.bytes -= size;
    eqp->worker->held_bytes -= size;
    update_pause(eqp);
    free(copy);
}

bool hold_packet(struct engine_qp *eqp, const struct arrival *arrival, uint64_t now)
{
    const struct packet *packet = &arrival->packet;

    assert(lock_is_held(&eqp->shard->lock) && lock_is_held(&eqp->lock));
    if (!arrival->known_opcode || packet->dest_qp == QPN_MULTICAST)
        return false;
    /* No packet overtakes one that waits. */
    if (!eqp->held.packets.first && !must_wait(eqp, packet, now))
        return false;
    if (add_copy(eqp, arrival))
        round_repeat_by(&eqp->worker->round, now + HOLD_RECHECK);
    else
        eqp->qp.ops->dropped(&eqp->qp, &(struct diagnosis){.cause = CAUSE_NO_RECEIVE}, &arrival->path, packet);
    return true;
}

/* Returns when the QP next needs a round. */
static uint64_t release(struct engine_qp *eqp, uint64_t now)
{
    unsigned released = 0;

    LIST_EACH (struct held_packet, copy, &eqp->held.packets, node) {
        if (released++ == PACKETS_PER_ROUND)
            return now;
        if (must_wait(eqp, &copy->arrival.packet, now))
            return now + HOLD_RECHECK;
        struct arrival arrival = copy->arrival; /* the transport may change it */
        receive_locked(eqp, &arrival, now);
        remove_copy(eqp, copy);
        eqp->worker->round.packets++;
    }
    return NEVER;
}

void hold_run(struct worker *worker, uint64_t now)
{
    LIST_EACH (struct engine_qp, eqp, &worker->holders, held.node) {
        lock_take(&eqp->lock);
        round_repeat_by(&worker->round, release(eqp, now));
        lock_give(&eqp->lock);
    }
}

void hold_discard(struct engine_qp *eqp)
{
    LIST_EACH (struct held_packet, copy, &eqp->held.packets, node)
        remove_copy(eqp, copy);
    eqp->held.since = 0;
}
