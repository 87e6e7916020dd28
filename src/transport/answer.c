/* Everything that the responder sends, in an order that never lets an ACK or NAK overtake an earlier response. */
#include "transport/internal.h"

static struct answer *answer_at(struct responder *responder, uint32_t age)
{
    return &responder->answers[(responder->answers_next - 1 - age) % MAX_RD_ATOMIC];
}

static bool is_unsent(const struct answer *answer)
{
    return answer->next_packet < answer->end_packet;
}

static void finish(struct responder *responder, struct answer *answer)
{
    responder->answers_unsent -= is_unsent(answer);
    answer->next_packet = answer->end_packet;
}

bool answers_are_full(const struct qp *qp)
{
    const struct answer *oldest = &qp->responder.answers[qp->responder.answers_next % MAX_RD_ATOMIC];
    return is_unsent(oldest) && !oldest->repeated;
}

struct answer *answer_add(struct qp *qp, enum operation operation, uint32_t packets)
{
    struct responder *responder = &qp->responder;
    struct answer *answer = &responder->answers[responder->answers_next++ % MAX_RD_ATOMIC];

    finish(responder, answer);
    *answer = (struct answer){.pd = responder->pd,
                              .psn = responder->expected_psn,
                              .packets = packets,
                              .end_packet = packets,
                              .msn = responder->msn,
                              .operation = operation};
    responder->answers_unsent++;
    return answer;
}

void answers_discard(struct qp *qp)
{
    struct responder *responder = &qp->responder;

    /* An ACK with these responses missing would only make the peer ask for them again. */
    if (responder->answers_unsent)
        responder->acks_owed = 0;
    responder->nak_owed = 0;
    for (uint32_t age = 0; age < MAX_RD_ATOMIC; age++)
        finish(responder, answer_at(responder, age));
}

static void start_response(const struct qp *qp, struct packet *packet, uint8_t code, uint32_t psn, uint32_t msn)
{
    bool counted = !qp->shares_receives && qp->service == SERVICE_RC;

    qp_start_packet(qp, packet, qp->service | code, psn);
    packet->syndrome = SYNDROME_ACK | (counted ? credits_encode(receive_queue_count(&qp->rq)) : CREDITS_NOT_COUNTED);
    packet->msn = msn;
    packet->becn = qp->responder.becn_owed;
}

void answer_fail_read(struct qp *qp, uint32_t psn, bool repeated)
{
    /* The peer may have had this response long ago, in which case it ignores the NAK and all is well. */
    if (repeated && qp->why.cause != CAUSE_MEMORY_FAULT) {
        struct packet nak;
        start_response(qp, &nak, OPCODE_ACKNOWLEDGE, psn, qp->responder.msn);
        nak.syndrome = NAK_REMOTE_ACCESS;
        qp_emit_bare(qp, &nak);
        return;
    }
    answers_discard(qp);
    qp->why.access.remote = true;
    responder_refuse(qp, psn, NULL);
}

/* Sends up to a turn's worth of a READ response. False if the link is full. */
static bool send_read_response(struct qp *qp, struct answer *answer)
{
    uint32_t count = MIN(answer->end_packet - answer->next_packet, qp_packets(qp, TURN_BYTES));
    struct packet run;

    start_response(qp, &run, OPCODE_READ_RESPONSE_ONLY, answer->psn + answer->first_packet, answer->msn);
    run.length = answer->end - answer->first_packet * qp->mtu;
    packet_narrow(&run, answer->next_packet - answer->first_packet, count);

    struct key_request request = {.key = answer->rkey,
                                  .rights = IBV_ACCESS_REMOTE_READ,
                                  .pd = answer->pd,
                                  .qp_number = qp->number,
                                  .address = answer->address + (uint64_t)answer->next_packet * qp->mtu,
                                  .length = run.length};
    struct span payload;
    int taken =
        span_of_key(&payload, qp->keys, &request, &qp->why) ? EMIT_FAULT : qp_emit(qp, &qp->path, &run, &payload);
    if (taken == EMIT_FAULT) {
        answer_fail_read(qp, run.psn, answer->repeated);
        finish(&qp->responder, answer);
        return true;
    }
    if (answer->repeated)
        qp->ops->count(qp, COUNTER_RESENT_PACKETS, (uint32_t)taken);
    answer->next_packet += (uint32_t)taken;
    qp->responder.answers_unsent -= !is_unsent(answer);
    return (uint32_t)taken == count;
}

static bool send_atomic_result(struct qp *qp, struct answer *answer)
{
    struct packet packet;

    start_response(qp, &packet, OPCODE_ATOMIC_ACKNOWLEDGE, answer->psn, answer->msn);
    packet.original = answer->address;
    if (!qp_emit_bare(qp, &packet))
        return false;
    finish(&qp->responder, answer);
    return true;
}

static enum transmit_result send_answers(struct qp *qp)
{
    struct responder *responder = &qp->responder;
    uint64_t sent = 0;

    for (uint32_t age = MAX_RD_ATOMIC; responder->answers_unsent && age--;) {
        struct answer *answer = answer_at(responder, age);
        bool is_atomic = answer->operation == OPERATION_COMPARE_SWAP || answer->operation == OPERATION_FETCH_ADD;
        while (is_unsent(answer)) {
            if (sent >= TURN_BYTES)
                return TRANSMIT_TURN_OVER;
            sent += (uint64_t)(answer->end_packet - answer->next_packet) * qp->mtu;
            if (!(is_atomic ? send_atomic_result(qp, answer) : send_read_response(qp, answer)))
                return TRANSMIT_LINK_FULL;
            responder->becn_owed = false;
        }
    }
    return TRANSMIT_IDLE;
}

/* A repeated READ may start further in and end sooner, but asks for nothing that the first did not. */
static bool repeats_read(const struct qp *qp, const struct answer *answer, const struct packet *duplicate,
                         uint32_t first)
{
    uint32_t offset = first * qp->mtu;
    return answer->length == 0 || (duplicate->rkey == answer->rkey && duplicate->address == answer->address + offset &&
                                   duplicate->dma_length <= answer->length - offset);
}

/* Queues `length` bytes of a response again, from its packet `first`. */
static void repeat_part(struct qp *qp, struct answer *answer, uint32_t first, uint32_t length)
{
    uint32_t end = first * qp->mtu + length;

    if (is_unsent(answer) && first >= answer->next_packet) {
        if (end <= answer->end)
            return;
        /* A record holds one response at a time, so an earlier part that was asked for must go first. */
        send_answers(qp);
        if (is_unsent(answer) || qp->state == IBV_QPS_ERR)
            return;
    }
    qp->responder.answers_unsent += !is_unsent(answer);
    answer->next_packet = answer->first_packet = first;
    answer->end_packet = first + qp_packets(qp, length);
    answer->end = end;
    answer->repeated = true;
}

void answer_repeat(struct qp *qp, const struct packet *duplicate)
{
    enum operation operation = opcode_table[duplicate->opcode].operation;

    for (uint32_t age = 0; age < MAX_RD_ATOMIC; age++) {
        struct answer *answer = answer_at(&qp->responder, age);
        uint32_t first = (duplicate->psn - answer->psn) & PSN_MASK;
        if (first >= answer->packets)
            continue;
        if (answer->operation != operation)
            return;
        if (operation != OPERATION_READ)
            repeat_part(qp, answer, first, 0);
        else if (repeats_read(qp, answer, duplicate, first))
            repeat_part(qp, answer, first, MIN(duplicate->dma_length, answer->length));
        return;
    }
}

static void send_cnp(struct qp *qp)
{
    struct packet cnp;

    qp_start_packet(qp, &cnp, qp->path.format == LINK_ROCE ? OPCODE_CNP_ROCE : OPCODE_CNP_IB, 0);
    cnp.becn = true;
    cnp.migrated = false;
    qp->responder.cnp_owed = false;
    qp->ops->count(qp, COUNTER_CNPS_SENT, qp_emit_bare(qp, &cnp));
}

static enum transmit_result send_responses(struct qp *qp, bool acknowledge)
{
    struct responder *responder = &qp->responder;

    if (responder->cnp_owed)
        send_cnp(qp);
    enum transmit_result result = responder->answers_unsent ? send_answers(qp) : TRANSMIT_IDLE;
    if (result != TRANSMIT_IDLE || !(responder->nak_owed || (responder->acks_owed && acknowledge)))
        return result;

    struct packet ack;
    start_response(qp, &ack, OPCODE_ACKNOWLEDGE, responder->nak_owed ? responder->nak_psn : responder->acknowledged_psn,
                   responder->msn);
    if (responder->nak_owed)
        ack.syndrome = responder->nak_owed;
    if (!qp_emit_bare(qp, &ack))
        return TRANSMIT_LINK_FULL;
    responder->acks_owed = responder->nak_owed = 0;
    responder->becn_owed = false;
    return TRANSMIT_IDLE;
}

/* TID data is outside the PSN sequence, so it holds no ACK back. It may end in a NAK. */
enum transmit_result qp_respond(struct qp *qp, bool acknowledge)
{
    enum transmit_result result = send_responses(qp, acknowledge);
    if (result != TRANSMIT_IDLE || !qp->extensions.owes_data)
        return result;
    result = tid_send_data(qp);
    return qp->responder.nak_owed ? send_responses(qp, acknowledge) : result;
}
