#include "transport/predicted.h"

#include "transport/internal.h"

/* Nothing has been lost, refused or probed for since the last progress. */
static bool is_undisturbed(const struct qp *qp)
{
    return qp->state == IBV_QPS_RTS && !qp->requester.is_disturbed;
}

static ALWAYS_INLINE void *pin_sge(struct qp *qp, struct key_cache *cache, const struct ibv_sge *sge, uint32_t pd,
                                   uint32_t rights, struct key **key)
{
    struct key_request request = {
        .key = sge->lkey, .rights = rights, .pd = pd, .address = sge->addr, .length = sge->length};

    *key = key_pin_cached(qp->keys, cache, &request);
    return *key ? key_memory(*key, sge->addr) : NULL;
}

ALWAYS_INLINE bool qp_predict_request(struct qp *qp, const struct send_wqe *wqe, unsigned wr_opcode,
                                      struct short_packet *packet, struct key **key)
{
    const struct requester *requester = &qp->requester;

    /* Until the peer has answered, it may be rxe. */
    if (!is_undisturbed(qp) || qp->sq.cursor != qp->sq.fresh || !requester->rxe.ruled_out)
        return false;
    if (wr_opcode > IBV_WR_SEND_WITH_IMM || wqe->length > qp->mtu || wqe->status != IBV_WC_SUCCESS ||
        wqe->flags & ~(IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE))
        return false;
    packet->opcode = wr_table[wr_opcode].opcode;
    packet->interest = wqe_is_signaled(qp, wqe) ? ACK_COMPLETES : ACK_UNWATCHED;
    packet->solicited = false;
    if (short_takes_receive(packet->opcode)) {
        int32_t credits =
            requester->counts_credits ? (int32_t)(requester->receive_limit - requester->receives_begun) : 1;
        if (credits < 0)
            return false;
        /* One message may go beyond the credits, and the next ones wait for its ACK. */
        if (credits == 0 && packet->interest == ACK_UNWATCHED)
            packet->interest = ACK_AWAITED;
        packet->solicited = wqe->flags & IBV_SEND_SOLICITED;
    }
    packet->dest_qp = qp->attr.dest_qp_num;
    packet->psn = requester->next & PSN_MASK;
    packet->length = wqe->length;
    if (short_has_immediate(packet->opcode))
        packet->immediate = wqe->immediate;
    if (short_is_write(packet->opcode)) {
        packet->address = wqe->remote.address;
        packet->rkey = wqe->remote.rkey;
    }
    packet->payload = (const uint8_t *)wqe->sges;
    *key = NULL;
    if (wqe->flags & IBV_SEND_INLINE || !wqe->length)
        return true;
    if (wqe->sge_count != 1)
        return false;
    packet->payload = pin_sge(qp, &qp->send_key, wqe->sges, qp->pd, 0, key);
    return *key;
}

ALWAYS_INLINE void qp_sent_predicted(struct qp *qp, struct send_wqe *wqe, const struct short_packet *packet)
{
    struct requester *requester = &qp->requester;

    wqe->first_psn = requester->next;
    wqe->end_psn = requester->highest = requester->assigned = ++requester->next;
    if (short_takes_receive(packet->opcode))
        requester->receives_begun++;
    qp->sq.fresh = ++qp->sq.cursor;
    qp_assert_invariants(qp);
}

ALWAYS_INLINE bool qp_predict_ack(const struct qp *qp, struct short_packet *packet)
{
    const struct responder *responder = &qp->responder;

    if (responder->resources_unsent || responder->nak_owed || responder->cnp_owed || responder->becn_owed)
        return false;
    uint32_t credits = qp->shares_receives ? CREDITS_NOT_COUNTED : credits_encode(receive_queue_count(&qp->rq));
    packet->dest_qp = qp->attr.dest_qp_num;
    packet->ack_psn = responder->acknowledged_psn;
    packet->aeth = (SYNDROME_ACK | credits) << 24 | (responder->msn & PSN_MASK);
    return true;
}

ALWAYS_INLINE bool qp_admits_predicted(const struct qp *qp, const struct path *path)
{
    return is_reverse_path(path, &qp->path);
}

static ALWAYS_INLINE void note_progress(struct qp *qp)
{
    struct requester *requester = &qp->requester;

    requester->retry_at = NEVER;
    requester->timers_deferred = requester->unacknowledged < requester->highest;
    if (!requester->timers_deferred)
        requester->probe_at = NEVER;
    if (requester->charged)
        charge_update(qp);
}

ALWAYS_INLINE bool qp_take_predicted_ack(struct qp *qp, const struct short_packet *packet)
{
    struct requester *requester = &qp->requester;
    uint64_t end = requester->unacknowledged + ((packet->ack_psn - requester->unacknowledged) & PSN_MASK) + 1;

    if (!is_undisturbed(qp) || packet->ack_psn > PSN_MASK || end > requester->next || requester->timed_at ||
        rd_atomics_outstanding(requester))
        return false;
    do {
        const struct send_wqe *wqe = send_queue_at(&qp->sq, qp->sq.oldest);
        requester->unacknowledged = MIN(end, wqe->end_psn);
        if (end < wqe->end_psn)
            break;
        qp->sq.oldest++;
        if (wqe->opcode != IBV_WR_RDMA_WRITE)
            count_acknowledged_receive(requester);
        if (wqe_is_signaled(qp, wqe) && !report_send(qp, wqe, IBV_WC_SUCCESS))
            return true;
    } while (requester->unacknowledged < end);
    note_progress(qp);
    take_credits(requester, short_syndrome(packet));
    qp_assert_invariants(qp);
    return true;
}

/* A shared queue's receive cannot be put back, so it becomes the current one, where the general path finds it too. */
static ALWAYS_INLINE const struct receive_wqe *next_receive(struct qp *qp)
{
    if (qp->shares_receives)
        return message_take_receive(qp) ? NULL : &qp->responder.receive;
    return receive_queue_count(&qp->rq) && !qp->responder.has_receive ? ring_entry(&qp->rq.ring, qp->rq.oldest) : NULL;
}

static ALWAYS_INLINE bool write_and_unpin(void *to, struct key *key, const struct short_packet *packet,
                                          unsigned placing)
{
    if (!key)
        return false;
    bool written = memory_write(to, packet->payload, packet->length, placing);
    key_unpin(key);
    return written;
}

static ALWAYS_INLINE bool place_send(struct qp *qp, const struct receive_wqe *receive,
                                     const struct short_packet *packet)
{
    struct key *key;

    if (!packet->length)
        return true;
    if (!receive->sge_count || receive->sges[0].length < packet->length)
        return false;
    uint32_t pd = qp->shares_receives ? qp->ops->shared_domain(qp, 0) : qp->pd;
    void *to = pin_sge(qp, &qp->receive_key, receive->sges, pd, IBV_ACCESS_LOCAL_WRITE, &key);
    return write_and_unpin(to, key, packet, PLACE_ANY_ORDER);
}

static ALWAYS_INLINE bool place_write(struct qp *qp, const struct short_packet *packet)
{
    struct key_request request = {.key = packet->rkey,
                                  .rights = IBV_ACCESS_REMOTE_WRITE,
                                  .pd = qp->pd,
                                  .qp_number = qp->number,
                                  .address = packet->address,
                                  .length = packet->length};

    if (!packet->length)
        return true;
    struct key *key = key_pin_cached(qp->keys, &qp->receive_key, &request);
    return write_and_unpin(key ? key_memory(key, packet->address) : NULL, key, packet, PLACE_END_LAST);
}

ALWAYS_INLINE bool qp_place_predicted(struct qp *qp, const struct short_packet *packet, uint64_t *wr_id)
{
    const struct responder *responder = &qp->responder;
    bool is_write = short_is_write(packet->opcode);

    if (qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_RTR)
        return false;
    /* The first request raises an event, and the first after a NAK ends the wait for it. */
    if (packet->psn != responder->expected_psn || !responder->started || responder->awaiting_resend ||
        responder->operation != OPERATION_UNKNOWN || packet->length > qp->mtu)
        return false;
    if (is_write && !(qp->attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE))
        return false;
    if (!short_takes_receive(packet->opcode))
        return place_write(qp, packet);
    const struct receive_wqe *receive = next_receive(qp);
    if (!receive)
        return false;
    *wr_id = receive->wr_id;
    return is_write ? place_write(qp, packet) : place_send(qp, receive, packet);
}

static ALWAYS_INLINE bool complete(struct qp *qp, const struct short_packet *packet, uint64_t wr_id)
{
    struct completion completion = {
        .wc = {.wr_id = wr_id,
               .opcode = short_is_write(packet->opcode) ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
               .byte_len = packet->length,
               .qp_num = qp->number,
               .src_qp = qp->attr.dest_qp_num,
               .slid = qp->path.destination_lid,
               .sl = qp->path.service_level},
        .is_receive = true,
        .solicited = packet->solicited};

    if (short_has_immediate(packet->opcode)) {
        completion.wc.wc_flags = IBV_WC_WITH_IMM;
        completion.wc.imm_data = packet->immediate;
    }
    if (qp->shares_receives)
        qp->responder.has_receive = false;
    else
        qp->rq.oldest++;
    return deliver_completion(qp, &completion);
}

ALWAYS_INLINE void qp_complete_predicted(struct qp *qp, const struct short_packet *packet, uint64_t wr_id)
{
    struct responder *responder = &qp->responder;

    if (short_takes_receive(packet->opcode) && !complete(qp, packet, wr_id))
        return;
    responder->msn++;
    responder->acknowledged_psn = packet->psn;
    responder->expected_psn = (packet->psn + 1) & PSN_MASK;
    responder->acks_owed++;
    if (short_is_write(packet->opcode))
        qp->ops->count(qp, COUNTER_WRITE_REQUESTS, 1);
    qp_assert_invariants(qp);
}
