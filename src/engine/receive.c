/* Takes an arriving packet to its QP. It runs under the worker's lock, or from shard_receive under one shard's. */
#include "engine/faults.h"
#include "engine/hold.h"
#include "engine/multicast.h"
#include "engine/peer.h"
#include "engine/predicted.h"
#include "engine/ready.h"
#include "engine/scheduler.h"
#include "engine/timers.h"
#include "engine/write_turns.h"
#include "link/capture/recorder.h"
#include "link/fault/stage.h"

static void count_packet(struct engine_qp *eqp, const struct packet *packet)
{
    struct round *round = &eqp->shard->round;
    bool is_send = opcode_table[packet->opcode].operation == OPERATION_SEND;

    eqp->counters[COUNTER_RECEIVED_PACKETS] += packet_count(packet);
    eqp->counters[COUNTER_RECEIVED_BYTES] += packet->length;
    if (!is_send && !opcode_has(packet->opcode, IS_RESPONSE | HAS_IMMEDIATE))
        round->one_sided = true;
    if (packet->opcode == OPCODE_WRITE_ONLY)
        round_note_write(round, packet->length);
}

static bool is_first_request(const struct engine_qp *eqp, const struct packet *packet)
{
    const struct qp *qp = &eqp->qp;

    return !qp->responder.started && !opcode_has(packet->opcode, IS_RESPONSE) && eqp->peer && qp->type != IBV_QPT_UC;
}

static void offer_events(struct engine_qp *eqp)
{
    link_offer_events(&eqp->worker->links, eqp->qp.number, eqp->event_slots);
    eqp->offers_events = false;
    predicted_review(eqp);
}

void receive_locked(struct engine_qp *eqp, struct arrival *arrival, uint64_t now)
{
    struct qp *qp = &eqp->qp;
    struct packet *packet = &arrival->packet;

    count_packet(eqp, packet);
    if (is_first_request(eqp, packet))
        link_prepare_ack(&eqp->route, qp);
    qp_receive(qp, &arrival->path, packet, arrival->known_opcode, now);
    if (packet->opcode == OPCODE_WRITE_ONLY)
        write_turns_note_write(eqp);
    else if (packet->opcode == OPCODE_ACKNOWLEDGE)
        write_turns_note_ack(eqp);
    if (unlikely(eqp->offers_events) && !eqp->shard->runs_alone)
        offer_events(eqp);

    /* A READ is answered at once, so that a WRITE behind it seldom changes what it returns. */
    if (qp_owes_response(qp))
        round_note_unsent(&eqp->shard->round, scheduler_respond(eqp));
    if (qp->responder.acks_owed || qp_has_requests(qp) || qp_has_grants(qp))
        ready_add(eqp);
    timers_update(eqp);
}

static void deliver_locked(struct engine_qp *eqp, struct arrival *arrival, uint64_t now)
{
    bool is_unreliable = eqp->qp.type == IBV_QPT_UD || eqp->qp.type == IBV_QPT_UC;

    if (!is_unreliable || !hold_packet(eqp, arrival, now))
        receive_locked(eqp, arrival, now);
}

static void deliver(struct engine_qp *eqp, struct arrival *arrival, uint64_t now)
{
    lock_take(&eqp->lock);
    deliver_locked(eqp, arrival, now);
    lock_give(&eqp->lock);
}

static void deliver_to_groups(struct worker *worker, const struct arrival *arrival, uint64_t now)
{
    LIST_EACH (struct multicast_group, group, &worker->groups, node) {
        if (!multicast_group_has(group, arrival->port, &arrival->path.destination))
            continue;
        for (unsigned i = 0; i < group->member_count; i++) {
            struct arrival copy = *arrival;
            deliver(group->members[i], &copy, now);
        }
    }
}

static void drop(struct worker *worker, const struct arrival *arrival, struct diagnosis why)
{
    struct engine_event event = {
        .type = ENGINE_PACKET_DROPPED, .why = &why, .path = &arrival->path, .packet = &arrival->packet};

    port_count(arrival->port, COUNTER_DROPPED_PACKETS, packet_count(&arrival->packet));
    worker->ops->report(worker, &event);
}

static void dispatch(struct worker *worker, struct arrival *arrival, uint64_t now)
{
    uint32_t number = arrival->known_opcode ? packet_qpn(&arrival->packet) : arrival->packet.dest_qp;

    if (arrival->path.format != worker->config.format) {
        drop(worker, arrival,
             (struct diagnosis){
                 .cause = CAUSE_LINK_FORMAT, .actual = arrival->path.format, .expected = worker->config.format});
        return;
    }
    if (number == QPN_MULTICAST) {
        deliver_to_groups(worker, arrival, now);
        return;
    }
    struct engine_qp *eqp = worker_find_qp(worker, number);
    if (eqp && eqp->port == arrival->port && !gid_is_multicast(&arrival->path.destination))
        deliver(eqp, arrival, now);
    else
        drop(worker, arrival, (struct diagnosis){.cause = CAUSE_NONE});
}

/* As dispatch, with the capture and faults. */
static void dispatch_through_stage(struct worker *worker, struct arrival *arrival, uint64_t now)
{
    struct links *links = &worker->links;
    const struct packet *run = &arrival->packet;

    recorder_arrived(links, arrival);

    bool is_request =
        arrival->known_opcode && !opcode_has(run->opcode, IS_RESPONSE) && !opcode_is_unreliable(run->opcode);
    struct engine_qp *eqp =
        is_request && stage_has_request_faults(links) ? worker_find_qp(worker, packet_qpn(run)) : NULL;
    if (!eqp) {
        if (faults_admit_message(worker, arrival, now))
            dispatch(worker, arrival, now);
        return;
    }
    for (uint32_t i = 0; i < packet_count(run); i++) {
        struct arrival single = *arrival;
        packet_narrow(&single.packet, i, 1);
        if (faults_admit_request(eqp, &single.packet, now) && faults_admit_message(worker, &single, now))
            dispatch(worker, &single, now);
    }
}

void worker_receive(struct links *links, struct arrival *arrival, uint64_t now)
{
    struct worker *worker = worker_of(links);

    assert(worker_is_locked(worker));
    if (port_is_down(arrival->port))
        return;
    if (stage_is_on(links))
        dispatch_through_stage(worker, arrival, now);
    else
        dispatch(worker, arrival, now);
}

/* Whether taking a packet touches nothing beyond the locked QP's shard. */
static bool stays_in_shard(const struct engine_qp *eqp)
{
    const struct qp *qp = &eqp->qp;

    if (eqp->offers_events || eqp->alternate_peer || (qp->type != IBV_QPT_UD && !(eqp->peer && eqp->peer->shared)))
        return false;
    /* The others' packets may have to be held. */
    return (qp->type != IBV_QPT_UD && qp->type != IBV_QPT_UC) ||
           (!eqp->held.packets.first && receive_queue_count(&qp->rq));
}

bool shard_receive(struct links *links, struct arrival *arrival, uint64_t now)
{
    struct worker *worker = worker_of(links);
    struct engine_qp *eqp = worker_find_qp(worker, packet_qpn(&arrival->packet));

    if (!eqp || eqp->port != arrival->port || port_is_down(eqp->port) ||
        arrival->path.format != worker->config.format || gid_is_multicast(&arrival->path.destination))
        return false;
    assert(lock_is_held(&eqp->shard->lock));
    lock_take(&eqp->lock);
    bool is_taken = stays_in_shard(eqp);
    if (is_taken)
        deliver_locked(eqp, arrival, now);
    lock_give(&eqp->lock);
    return is_taken;
}
