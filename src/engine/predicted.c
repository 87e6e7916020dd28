#include "engine/predicted.h"

#include "engine/background.h"
#include "engine/peer.h"
#include "engine/ready.h"
#include "engine/timers.h"
#include "engine/write_turns.h"
#include "link/shm/shm.h"
#include "transport/predicted.h"

/* A request that has had no ACK starts its timers within this time. They are that much late at worst. */
#define TIMER_START_DELAY MILLISECONDS(8)

/* A walk that has taken this many does not start again. */
enum { MAX_OWN_PACKETS = 64 };

void predicted_review(struct engine_qp *eqp)
{
    const struct peer *peer = eqp->peer;

    eqp->predicts = eqp->worker->config.predicts && eqp->qp.type == IBV_QPT_RC && peer && peer->shared &&
                    !peer->congestion.adapts && !eqp->alternate_peer && !eqp->qp.extension.ops && !eqp->offers_events;
    eqp->admitted_source = 0;
    if (!eqp->predicts)
        return;
    struct link_channel *channel = eqp->route.channels[0];
    eqp->peer_is_own_worker = peer->slot == eqp->worker->config.slot;
    eqp->sends_to_shm = channel->link->ops == &shm_ops;
    eqp->mtu_and_format = link_mtu_and_format(eqp->qp.mtu, eqp->worker->config.format);
    if (channel->link->ops->prepare_predicted)
        channel->link->ops->prepare_predicted(channel, &eqp->route, &eqp->qp);
}

static ALWAYS_INLINE bool emit(struct engine_qp *eqp, const struct short_packet *packet)
{
    struct link_channel *channel = eqp->route.channels[0];

    if (likely(eqp->sends_to_shm))
        return shm_send_predicted(channel, &eqp->route, &eqp->qp, packet);
    /* A copy, so that the other call's packet can stay in registers. */
    struct short_packet copy = *packet;
    return channel->link->ops->send_predicted(channel, &eqp->route, &eqp->qp, &copy);
}

static void note_ack_sent(struct engine_qp *eqp)
{
    eqp->qp.responder.acks_owed = 0;
    eqp->counters[COUNTER_SENT_PACKETS]++;
}

static NOINLINE void arm_for_timer_start(struct engine_qp *eqp)
{
    uint64_t time = eqp->worker->ops->recent(eqp->worker) + TIMER_START_DELAY;

    if (time < eqp->armed_for)
        timers_arm(eqp, time);
    eqp->timers_start_at = eqp->armed_for;
}

static ALWAYS_INLINE bool send_with_opcode(struct engine_qp *eqp, struct send_wqe *wqe, unsigned wr_opcode,
                                           bool has_ack)
{
    struct qp *qp = &eqp->qp;
    struct short_packet packet = {.has_request = true, .has_ack = has_ack};
    struct key *key;

    if ((packet.has_ack && !qp_predict_ack(qp, &packet)) || !qp_predict_request(qp, wqe, wr_opcode, &packet, &key))
        return false;
    bool is_sent = emit(eqp, &packet);
    if (key)
        key_unpin(key);
    if (!is_sent)
        return false;
    if (packet.has_ack) {
        note_ack_sent(eqp);
        eqp->replies.penalty /= 2;
    }
    eqp->counters[COUNTER_SENT_PACKETS]++;
    eqp->counters[COUNTER_SENT_BYTES] += packet.length;
    eqp->counters[COUNTER_SHARED_MEMORY_BYTES] += packet.length;
    qp_sent_predicted(qp, wqe, &packet);
    if (!qp_has_timers(qp)) {
        if (unlikely(eqp->armed_for != eqp->timers_start_at))
            arm_for_timer_start(eqp);
        qp_defer_timers(qp, eqp->armed_for);
    }
    return true;
}

/* The common opcodes each get code of their own. */
static ALWAYS_INLINE bool send_request(struct engine_qp *eqp)
{
    struct send_wqe *wqe = qp_next_request(&eqp->qp);
    bool has_ack = eqp->qp.responder.acks_owed;

    if (wqe->opcode == IBV_WR_SEND)
        return has_ack ? send_with_opcode(eqp, wqe, IBV_WR_SEND, true) : send_with_opcode(eqp, wqe, IBV_WR_SEND, false);
    if (wqe->opcode == IBV_WR_RDMA_WRITE)
        return send_with_opcode(eqp, wqe, IBV_WR_RDMA_WRITE, has_ack);
    return send_with_opcode(eqp, wqe, wqe->opcode, has_ack);
}

ALWAYS_INLINE bool predicted_send(struct engine_qp *eqp)
{
    assert(lock_is_held(&eqp->lock) && qp_has_requests(&eqp->qp));
    if (!eqp->predicts || stage_is_on(&eqp->worker->links) || port_is_down(eqp->port) ||
        atomic_load_explicit(&eqp->queues->lengths[WAIT_TO_REQUEST], memory_order_relaxed))
        return false;
    while (send_request(eqp))
        if (!qp_has_requests(&eqp->qp))
            return true;
    return false;
}

static ALWAYS_INLINE bool send_ack(struct engine_qp *eqp)
{
    struct short_packet packet = {.has_ack = true};

    if (!qp_predict_ack(&eqp->qp, &packet) || !emit(eqp, &packet))
        return false;
    note_ack_sent(eqp);
    return true;
}

/* NULL unless it is one of this shard's. */
static NOINLINE struct engine_qp *find_qp(struct worker *worker, struct shard *shard, uint32_t number)
{
    struct engine_qp *eqp = worker_find_qp(worker, number);

    if (!eqp || eqp->shard != shard)
        return NULL;
    shard->recent_qps[number % RECENT_QPS] = eqp;
    return eqp;
}

static ALWAYS_INLINE struct engine_qp *lock_qp(struct worker *worker, struct shard *shard, uint32_t number)
{
    struct engine_qp *eqp = shard->recent_qps[number % RECENT_QPS];

    if (unlikely(!eqp || eqp->qp.number != number))
        eqp = find_qp(worker, shard, number);
    if (eqp)
        lock_take_nested(&eqp->lock);
    return eqp;
}

/* After the last of a QP's packets in a row. Returns whether the ready list has work. */
static ALWAYS_INLINE bool answer_and_unlock(struct engine_qp *eqp, uint64_t ack_delay)
{
    bool has_work = qp_has_requests(&eqp->qp);

    if (eqp->qp.responder.acks_owed) {
        bool may_wait = eqp->replies.posted && background_stands_by(eqp->worker);
        if (!eqp->predicts || (!(may_wait && ready_defer_ack(eqp, ack_delay)) && !send_ack(eqp)))
            has_work = true;
    }
    if (unlikely(has_work))
        ready_add(eqp);
    lock_give_nested(&eqp->lock);
    return has_work;
}

static NOINLINE bool admit_source(struct engine_qp *eqp, const struct short_source *source)
{
    if (!eqp->predicts || eqp->port != source->port || !qp_admits_predicted(&eqp->qp, &source->path))
        return false;
    eqp->admitted_source = source->id;
    return true;
}

static ALWAYS_INLINE bool admits(struct engine_qp *eqp, const struct short_arrival *arrival)
{
    return (likely(eqp->admitted_source == arrival->source->id) || admit_source(eqp, arrival->source)) &&
           arrival->mtu_and_format == eqp->mtu_and_format && !port_is_down(eqp->port);
}

static ALWAYS_INLINE bool take(struct engine_qp *eqp, bool is_shm, struct link_cursor *cursor,
                               const struct short_packet *packet, struct round *round)
{
    struct qp *qp = &eqp->qp;
    uint64_t wr_id = 0;

    if (packet->has_ack && !qp_take_predicted_ack(qp, packet))
        return false;
    if (packet->has_request) {
        if (!qp_place_predicted(qp, packet, &wr_id))
            return false;
        if (is_shm)
            shm_record_predicted(cursor, &eqp->route, qp, packet);
        qp_complete_predicted(qp, packet, wr_id);
        eqp->counters[COUNTER_RECEIVED_PACKETS]++;
        eqp->counters[COUNTER_RECEIVED_BYTES] += packet->length;
        if (packet->opcode == OPCODE_WRITE_ONLY) {
            round_note_write(round, packet->length);
            write_turns_note_write(eqp);
        }
    } else {
        write_turns_note_ack(eqp);
    }
    if (packet->has_ack)
        eqp->counters[COUNTER_RECEIVED_PACKETS]++;
    return true;
}

/* A walk through one shard's packets. */
struct walk {
    struct worker *worker;
    struct link *link;
    struct link_cursor cursor;
    struct engine_qp *eqp; /* locked, while its packets come in a row; or NULL */
    uint64_t ack_delay;
    struct round *round;
    bool runs_ready_list;
};

static ALWAYS_INLINE void leave_qp(struct walk *walk)
{
    if (unlikely(answer_and_unlock(walk->eqp, walk->ack_delay)))
        walk->runs_ready_list = true;
    walk->eqp = NULL;
}

static ALWAYS_INLINE bool take_with_opcode(struct walk *walk, bool is_shm, struct shard *shard, uint8_t opcode)
{
    struct short_arrival arrival = {0};

    if (unlikely(is_shm ? !shm_parse(&walk->cursor, opcode, &arrival)
                        : !walk->link->ops->parse(&walk->cursor, opcode, &arrival)))
        return false;
    if (walk->eqp && walk->eqp->qp.number != arrival.packet.dest_qp)
        leave_qp(walk);
    walk->eqp = walk->eqp ?: lock_qp(walk->worker, shard, arrival.packet.dest_qp);
    return likely(walk->eqp && admits(walk->eqp, &arrival) &&
                  take(walk->eqp, is_shm, &walk->cursor, &arrival.packet, walk->round));
}

/* The common opcodes each get code of their own. */
static ALWAYS_INLINE bool take_next(struct walk *walk, bool is_shm, struct shard *shard)
{
    if (walk->cursor.opcode == OPCODE_ACKNOWLEDGE)
        return take_with_opcode(walk, is_shm, shard, OPCODE_ACKNOWLEDGE);
    if (walk->cursor.opcode == OPCODE_SEND_ONLY)
        return take_with_opcode(walk, is_shm, shard, OPCODE_SEND_ONLY);
    return take_with_opcode(walk, is_shm, shard, walk->cursor.opcode);
}

/* False if it has left anything to do. */
static ALWAYS_INLINE bool take_packets(struct worker *worker, struct link *link, bool is_shm, struct shard *shard,
                                       uint64_t ack_delay, struct round *round)
{
    struct walk walk = {worker, link, {.shard = shard->index}, NULL, ack_delay, round, false};
    bool is_done = true;

    for (;;) {
        if (is_shm ? !shm_peek(link, &walk.cursor) : !link->ops->peek(link, &walk.cursor)) {
            /* An ACK for a QP of our own goes into a ring that we read. */
            if (!walk.eqp || !walk.eqp->qp.responder.acks_owed || !walk.eqp->peer_is_own_worker ||
                round->packets >= MAX_OWN_PACKETS)
                break;
            leave_qp(&walk);
            continue;
        }
        is_done = take_next(&walk, is_shm, shard);
        if (unlikely(!is_done))
            break;
        if (is_shm)
            shm_consume(&walk.cursor);
        else
            link->ops->consume(&walk.cursor);
        round->packets++;
        /* After a silence one packet is likely, and the look for a second would wait for a line of the writer's. */
        if (shard->was_idle)
            break;
    }
    if (walk.eqp)
        leave_qp(&walk);
    return is_done && !walk.runs_ready_list;
}

static NOINLINE bool take_packets_of_other_link(struct worker *worker, struct link *link, struct shard *shard,
                                                uint64_t ack_delay, struct round *round)
{
    return take_packets(worker, link, false, shard, ack_delay, round);
}

ALWAYS_INLINE bool predicted_receive(struct worker *worker, struct shard *shard, uint64_t ack_delay,
                                     struct round *round)
{
    struct link *link = worker->links.list[0];

    /* Shared memory's operations are called directly, so that they become part of the caller. */
    if (likely(link->ops == &shm_ops))
        return take_packets(worker, link, true, shard, ack_delay, round);
    struct round other = EMPTY_ROUND;
    bool is_done = take_packets_of_other_link(worker, link, shard, ack_delay, &other);
    round_add(round, other);
    return is_done;
}
