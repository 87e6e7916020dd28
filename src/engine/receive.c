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
static bool should_hold(struct queue_pair *pair, const struct packet *packet, uint64_t now)
{
    const struct qp *qp = &pair->qp;
    bool takes_receive =
        opcode_table[packet->opcode].operation == OPERATION_SEND || opcode_has(packet->opcode, HAS_IMMEDIATE);

    if (!takes_receive || qp->responder.has_receive ||
        (pair->srq ? !srq_is_empty(pair->srq) : receive_queue_count(&qp->rq))) {
        pair->holding_since = 0;
        return false;
    }
    if (!pair->receive_cq->count)
        return false;
    if (!pair->holding_since)
        pair->holding_since = now;
    if (now >= pair->holding_since + RECEIVE_PATIENCE)
        return false;
    this_round.again_at = MIN(this_round.again_at, now + HOLD_RECHECK);
    return true;
}

static bool deliver(struct queue_pair *pair, struct arrival *arrival, uint64_t now)
{
    struct qp *qp = &pair->qp;
    struct packet *packet = &arrival->packet;

    if ((qp->service == SERVICE_UD || qp->service == SERVICE_UC) && packet->dest_qp != QPN_MULTICAST &&
        should_hold(pair, packet, now))
        return false;
    pair->counters[COUNTER_RECEIVED_PACKETS] += packet_count(packet);
    pair->counters[COUNTER_RECEIVED_BYTES] += packet->length;
    this_round.one_sided |= opcode_table[packet->opcode].operation != OPERATION_SEND &&
                            !opcode_has(packet->opcode, IS_RESPONSE | HAS_IMMEDIATE);
    this_round.small_writes += packet->opcode == OPCODE_WRITE_ONLY && packet->length <= SMALL_WRITE;
    qp_receive(qp, &arrival->path, packet, arrival->known_opcode, now);

    /* A READ is answered at once, so that a WRITE behind it seldom changes what it returns. */
    if (qp_owes_response(qp))
        round_note_backlog(backlog_respond(pair, true));
    if (qp->responder.acks_owed || qp_has_requests(qp) || qp_has_grants(qp))
        attention_add(pair);
    timers_update(pair);
    return true;
}

struct delivery {
    struct arrival *arrival;
    uint64_t now;
};

static void deliver_copy(struct queue_pair *pair, void *argument)
{
    const struct delivery *delivery = argument;
    struct arrival copy = *delivery->arrival;

    lock_take(&pair->lock);
    deliver(pair, &copy, delivery->now);
    lock_give(&pair->lock);
}

static void drop(struct queue_pair *pair, const struct arrival *arrival, enum cause cause, uint64_t actual,
                 uint64_t expected)
{
    struct diagnosis why = {.cause = cause, .actual = actual, .expected = expected};

    counter_add(arrival->device, COUNTER_DROPPED_PACKETS, packet_count(&arrival->packet));
    explain_drop(pair, &why, &arrival->path, &arrival->packet);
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
    struct queue_pair *pair = engine_find_qp(number);
    if (!pair || pair->device != device || gid_is_multicast(&arrival->path.destination)) {
        drop(NULL, arrival, CAUSE_NONE, 0, 0);
        return true;
    }
    lock_take(&pair->lock);
    bool taken = deliver(pair, arrival, now);
    lock_give(&pair->lock);
    return taken;
}

bool engine_receive(struct arrival *arrival, uint64_t now)
{
    if (atomic_load_explicit(&device_at(arrival->device)->down, memory_order_relaxed))
        return true;
    return stage_is_on() ? staged_receive(arrival, now) : engine_receive_unstaged(arrival, now);
}
