/* Takes an arriving packet to its QP. All of it runs under the engine's lock. */
#include "diag/explain.h"
#include "engine/engine.h"
#include "engine/ready.h"
#include "engine/staged.h"
#include "engine/timers.h"
#include "link/counters.h"
#include "link/fault/stage.h"
#include "os/settings.h"
#include "verbs/multicast.h"

/* How long a UC or UD packet waits for a program that is behind with its completions to post a receive. */
#define RECEIVE_PATIENCE MILLISECONDS(20)
#define HOLD_RECHECK MICROSECONDS(100)

enum { SMALL_WRITE = 512 };

/*
 * An adapter delivers while the program reposts, but we may deliver a whole queue's worth before the program runs
 * again. That would drop what it is about to make room for.
 */
static bool should_hold(struct verbs_qp *vqp, const struct packet *packet, uint64_t now)
{
    const struct qp *qp = &vqp->qp;
    bool takes_receive =
        opcode_table[packet->opcode].operation == OPERATION_SEND || opcode_has(packet->opcode, HAS_IMMEDIATE);

    if (!takes_receive || qp->responder.has_receive ||
        (vqp->srq ? !srq_is_empty(vqp->srq) : receive_queue_count(&qp->rq))) {
        vqp->holding_since = 0;
        return false;
    }
    if (!vqp->receive_cq->count)
        return false;
    if (!vqp->holding_since)
        vqp->holding_since = now;
    if (now >= vqp->holding_since + RECEIVE_PATIENCE)
        return false;
    this_round.again_at = MIN(this_round.again_at, now + HOLD_RECHECK);
    return true;
}

static bool deliver(struct verbs_qp *vqp, struct arrival *arrival, uint64_t now)
{
    struct qp *qp = &vqp->qp;
    struct packet *packet = &arrival->packet;

    if ((qp->service == SERVICE_UD || qp->service == SERVICE_UC) && packet->dest_qp != QPN_MULTICAST &&
        should_hold(vqp, packet, now))
        return false;
    vqp->counters[COUNTER_RECEIVED_PACKETS] += packet_count(packet);
    vqp->counters[COUNTER_RECEIVED_BYTES] += packet->length;
    this_round.one_sided |= opcode_table[packet->opcode].operation != OPERATION_SEND &&
                            !opcode_has(packet->opcode, IS_RESPONSE | HAS_IMMEDIATE);
    this_round.small_writes += packet->opcode == OPCODE_WRITE_ONLY && packet->length <= SMALL_WRITE;
    qp_receive(qp, &arrival->path, packet, arrival->known_opcode, now);

    /* A READ is answered at once, so that a WRITE behind it seldom changes what it returns. */
    if (qp_owes_response(qp))
        round_note_backlog(backlog_respond(vqp, true));
    if (qp->responder.acks_owed || qp_has_requests(qp) || qp_has_grants(qp))
        attention_add(vqp);
    timers_update(vqp);
    return true;
}

struct delivery {
    struct arrival *arrival;
    uint64_t now;
};

static void deliver_copy(struct verbs_qp *vqp, void *argument)
{
    const struct delivery *delivery = argument;
    struct arrival copy = *delivery->arrival;

    lock_take(&vqp->lock);
    deliver(vqp, &copy, delivery->now);
    lock_give(&vqp->lock);
}

static void drop(struct verbs_qp *vqp, const struct arrival *arrival, enum cause cause, uint64_t actual,
                 uint64_t expected)
{
    struct diagnosis why = {.cause = cause, .actual = actual, .expected = expected};

    counter_add(arrival->device, COUNTER_DROPPED_PACKETS, packet_count(&arrival->packet));
    explain_drop(vqp, &why, &arrival->path, &arrival->packet);
}

bool engine_receive_unstaged(struct arrival *arrival, uint64_t now)
{
    const struct device *device = device_at(arrival->device);
    uint32_t number = arrival->known_opcode ? packet_qpn(&arrival->packet) : arrival->packet.dest_qp;

    if (arrival->path.format != settings()->link) {
        drop(NULL, arrival, CAUSE_LINK_FORMAT, arrival->path.format, settings()->link);
        return true;
    }
    if (number == QPN_MULTICAST) {
        multicast_each(arrival->device, &arrival->path.destination, deliver_copy, &(struct delivery){arrival, now});
        return true;
    }
    struct verbs_qp *vqp = engine_find_qp(number);
    if (!vqp || vqp->device != device || gid_is_multicast(&arrival->path.destination)) {
        drop(NULL, arrival, CAUSE_NONE, 0, 0);
        return true;
    }
    lock_take(&vqp->lock);
    bool taken = deliver(vqp, arrival, now);
    lock_give(&vqp->lock);
    return taken;
}

bool engine_receive(struct arrival *arrival, uint64_t now)
{
    if (atomic_load_explicit(&device_at(arrival->device)->down, memory_order_relaxed))
        return true;
    return stage_is_on() ? staged_receive(arrival, now) : engine_receive_unstaged(arrival, now);
}
