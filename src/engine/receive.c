/* Takes an arriving packet to its QP. All of it runs under the worker's lock. */
#include "engine/multicast.h"
#include "engine/ready.h"
#include "engine/scheduler.h"
#include "engine/timers.h"
#include "link/capture/recorder.h"
#include "link/fault/stage.h"

/* How long a UC or UD packet waits for a program that is behind with its completions to post a receive. */
#define MAX_HOLD MILLISECONDS(20)
#define HOLD_RECHECK MICROSECONDS(100)

enum { SMALL_WRITE = 512 };

/*
 * An adapter delivers while the program reposts, but we may deliver a whole queue's worth before the program runs
 * again. That would drop what it is about to make room for.
 */
static bool should_hold(struct engine_qp *eqp, const struct packet *packet, uint64_t now)
{
    struct worker *worker = eqp->worker;
    bool takes_receive =
        opcode_table[packet->opcode].operation == OPERATION_SEND || opcode_has(packet->opcode, HAS_IMMEDIATE);
    enum receive_supply supply = RECEIVE_POSTED;

    if (takes_receive && !eqp->qp.responder.has_receive)
        supply = worker->ops->receive_supply(eqp);
    if (supply == RECEIVE_POSTED)
        eqp->holding_since = 0;
    if (supply != RECEIVE_EXPECTED)
        return false;
    if (!eqp->holding_since)
        eqp->holding_since = now;
    if (now >= eqp->holding_since + MAX_HOLD)
        return false;
    round_repeat_by(&worker->round, now + HOLD_RECHECK);
    return true;
}

static void count_packet(struct engine_qp *eqp, const struct packet *packet)
{
    struct round *round = &eqp->worker->round;
    bool is_send = opcode_table[packet->opcode].operation == OPERATION_SEND;

    eqp->counters[COUNTER_RECEIVED_PACKETS] += packet_count(packet);
    eqp->counters[COUNTER_RECEIVED_BYTES] += packet->length;
    if (!is_send && !opcode_has(packet->opcode, IS_RESPONSE | HAS_IMMEDIATE))
        round->one_sided = true;
    if (packet->opcode == OPCODE_WRITE_ONLY && packet->length <= SMALL_WRITE)
        round->small_writes++;
}

/* False if the packet is held back. */
static bool deliver_locked(struct engine_qp *eqp, struct arrival *arrival, uint64_t now)
{
    struct qp *qp = &eqp->qp;
    struct packet *packet = &arrival->packet;
    bool is_unreliable = qp->service == SERVICE_UD || qp->service == SERVICE_UC;

    if (is_unreliable && packet->dest_qp != QPN_MULTICAST && should_hold(eqp, packet, now))
        return false;
    count_packet(eqp, packet);
    qp_receive(qp, &arrival->path, packet, arrival->known_opcode, now);

    /* A READ is answered at once, so that a WRITE behind it seldom changes what it returns. */
    if (qp_owes_response(qp))
        round_note_unsent(&eqp->worker->round, scheduler_respond(eqp));
    if (qp->responder.acks_owed || qp_has_requests(qp) || qp_has_grants(qp))
        ready_add(eqp);
    timers_update(eqp);
    return true;
}

static bool deliver(struct engine_qp *eqp, struct arrival *arrival, uint64_t now)
{
    lock_take(&eqp->lock);
    bool taken = deliver_locked(eqp, arrival, now);
    lock_give(&eqp->lock);
    return taken;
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

static bool dispatch(struct worker *worker, struct arrival *arrival, uint64_t now)
{
    uint32_t number = arrival->known_opcode ? packet_qpn(&arrival->packet) : arrival->packet.dest_qp;

    if (arrival->path.format != worker->config.format) {
        drop(worker, arrival,
             (struct diagnosis){
                 .cause = CAUSE_LINK_FORMAT, .actual = arrival->path.format, .expected = worker->config.format});
        return true;
    }
    if (number == QPN_MULTICAST) {
        deliver_to_groups(worker, arrival, now);
        return true;
    }
    struct engine_qp *eqp = worker_find_qp(worker, number);
    if (eqp && eqp->port == arrival->port && !gid_is_multicast(&arrival->path.destination))
        return deliver(eqp, arrival, now);
    drop(worker, arrival, (struct diagnosis){.cause = CAUSE_NONE});
    return true;
}

static bool is_next_request(const struct qp *qp, const struct packet *request)
{
    bool is_tid_request = opcode_has(request->opcode, HAS_KDETH) && opcode_has(request->opcode, HAS_RETH);
    uint8_t service = is_tid_request ? SERVICE_RC : request->opcode & SERVICE_MASK;

    return qp->state >= IBV_QPS_RTR && qp->state != IBV_QPS_ERR && qp->service == service &&
           request->psn == qp->responder.expected_psn;
}

/* Applies the faults that a responder answers with. False if the request has drawn an RNR NAK, and goes no further. */
static bool apply_faults(struct engine_qp *eqp, struct packet *request, uint64_t now)
{
    struct qp *qp = &eqp->qp;
    unsigned faults = 0;

    lock_take(&eqp->lock);
    if (is_next_request(qp, request))
        faults = stage_match_request(&eqp->route, qp->attr.dest_qp_num, request);
    if (faults & FAULT_BIT(FAULT_ACCESS))
        request->rkey = FAULT_BAD_RKEY;
    if (faults & FAULT_BIT(FAULT_RNR)) {
        eqp->counters[COUNTER_RECEIVED_PACKETS]++;
        qp_hold_off(qp);
        engine_qp_transmit(eqp, now);
    }
    lock_give(&eqp->lock);
    return !(faults & FAULT_BIT(FAULT_RNR));
}

/* As dispatch, with the capture and faults. */
static bool dispatch_through_stage(struct worker *worker, struct arrival *arrival, uint64_t now)
{
    struct links *links = &worker->links;
    const struct packet *run = &arrival->packet;

    /* These alone may be held back and offered again, and nothing answers them. */
    if (opcode_is_unreliable(run->opcode)) {
        struct arrival copy = *arrival;
        bool taken = dispatch(worker, &copy, now);
        if (taken)
            recorder_arrived(links, arrival);
        return taken;
    }
    recorder_arrived(links, arrival);

    bool is_request = arrival->known_opcode && !opcode_has(run->opcode, IS_RESPONSE);
    struct engine_qp *eqp =
        is_request && stage_has_request_faults(links) ? worker_find_qp(worker, packet_qpn(run)) : NULL;
    if (!eqp)
        return dispatch(worker, arrival, now);
    for (uint32_t i = 0; i < packet_count(run); i++) {
        struct arrival single = *arrival;
        packet_narrow(&single.packet, i, 1);
        if (apply_faults(eqp, &single.packet, now))
            dispatch(worker, &single, now);
    }
    return true;
}

bool worker_receive(struct links *links, struct arrival *arrival, uint64_t now)
{
    struct worker *worker = worker_of(links);

    assert(lock_is_held(&worker->lock));
    if (port_is_down(arrival->port))
        return true;
    return stage_is_on(links) ? dispatch_through_stage(worker, arrival, now) : dispatch(worker, arrival, now);
}
