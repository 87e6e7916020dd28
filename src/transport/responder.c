/* The reliable responder: sequence, duplicates, and the requests that are not SENDs or WRITEs. */
#include "transport/internal.h"
#include "transport/rxe.h"

#define MAX_UNREQUESTED_ACK_DELAY MILLISECONDS(8)

void responder_owe_nak(struct responder *responder, uint8_t syndrome, uint32_t psn)
{
    responder->nak_owed = syndrome;
    responder->nak_psn = psn;
    responder->awaiting_resend = true;
}

void responder_refuse(struct qp *qp, uint32_t psn, const struct packet *request)
{
    enum cause cause = qp->why.cause;
    bool is_access = cause >= CAUSE_KEY_UNKNOWN && cause <= CAUSE_MEMORY_FAULT;

    if (is_access && qp->why.access.remote) {
        responder_owe_nak(&qp->responder, NAK_REMOTE_ACCESS, psn);
        bool invalidates = request && opcode_has(request->opcode, HAS_IETH);
        fail_receive(qp, invalidates ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_LOC_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR,
                     request);
    } else if (is_access) {
        responder_owe_nak(&qp->responder, NAK_REMOTE_OPERATION, psn);
        fail_receive(qp, IBV_WC_LOC_PROT_ERR, IBV_EVENT_QP_FATAL, request);
    } else {
        responder_owe_nak(&qp->responder, NAK_INVALID_REQUEST, psn);
        fail_receive(qp, cause == CAUSE_RECEIVE_TOO_SMALL ? IBV_WC_LOC_LEN_ERR : IBV_WC_REM_INV_REQ_ERR,
                     cause == CAUSE_MISALIGNED ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR, request);
    }
}

static uint32_t flush_rights(uint32_t flush)
{
    if (!(flush & FLUSH_PERSISTENT))
        return ACCESS_FLUSH_GLOBAL;
    return flush & FLUSH_GLOBAL ? ACCESS_FLUSH_PERSISTENT | ACCESS_FLUSH_GLOBAL : ACCESS_FLUSH_PERSISTENT;
}

static uint32_t rights_needed(const struct packet *request)
{
    switch (opcode_table[request->opcode].operation) {
    case OPERATION_READ:
        return IBV_ACCESS_REMOTE_READ;
    case OPERATION_ATOMIC_WRITE:
        return IBV_ACCESS_REMOTE_WRITE;
    case OPERATION_FLUSH:
        return flush_rights(request->flush);
    default:
        return IBV_ACCESS_REMOTE_ATOMIC;
    }
}

static enum cause check_resources(struct qp *qp, enum operation operation)
{
    if ((qp->attr.max_dest_rd_atomic == 0 && operation != OPERATION_FLUSH) || resources_are_full(qp))
        return diagnose(&qp->why, CAUSE_READ_RESOURCES, qp->responder.resources_unsent + 1,
                        qp->attr.max_dest_rd_atomic);
    return CAUSE_NONE;
}

static enum cause check_request_length(struct qp *qp, const struct packet *request)
{
    bool is_write = opcode_table[request->opcode].operation == OPERATION_ATOMIC_WRITE;

    if (request->length != (is_write ? 8 : 0))
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, request->length, is_write ? 8 : 0);
    if (is_write && request->dma_length != 8)
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, request->dma_length, 8);
    if (opcode_has(request->opcode, HAS_RETH) && request->dma_length > MAX_MESSAGE_SIZE)
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, request->dma_length, MAX_MESSAGE_SIZE);
    return CAUSE_NONE;
}

/* Placed data is visible at once, so only persistence takes work. */
static bool flush_memory(const struct qp *qp, const struct packet *request, const struct key *key)
{
    if (!(request->flush & FLUSH_PERSISTENT))
        return true;
    if (request->flush & FLUSH_WHOLE_REGION)
        return qp->ops->persist(key_memory(key, key->grant.iova), key->grant.length);
    return qp->ops->persist(key_memory(key, request->address), request->dma_length);
}

/* Carries out an atomic, an ATOMIC WRITE or a FLUSH on memory whose key has been checked. */
static enum cause operate(struct qp *qp, const struct packet *request, const struct key *key, uint64_t *result)
{
    enum operation operation = opcode_table[request->opcode].operation;
    uint8_t *memory = key_memory(key, request->address);
    struct span span;
    bool done;

    if (operation != OPERATION_FLUSH && (request->address % 8 || (uintptr_t)memory % 8))
        return diagnose(&qp->why, CAUSE_MISALIGNED, request->address, 8);
    switch (operation) {
    case OPERATION_COMPARE_SWAP:
        done = memory_compare_swap(memory, request->compare, request->swap_add, result);
        break;
    case OPERATION_FETCH_ADD:
        done = memory_fetch_add(memory, request->swap_add, result);
        break;
    case OPERATION_ATOMIC_WRITE:
        span_of_own(&span, memory, 8);
        done = span_write(&span, request->payload, PLACE_END_LAST);
        break;
    default:
        done = flush_memory(qp, request, key);
    }
    qp->why.access.remote = true;
    return done ? CAUSE_NONE : diagnose(&qp->why, CAUSE_MEMORY_FAULT, 0, 0);
}

static enum cause check_key_and_operate(struct qp *qp, const struct packet *request, uint64_t *result)
{
    enum operation operation = opcode_table[request->opcode].operation;
    struct key_request access = {.key = request->rkey,
                                 .rights = rights_needed(request),
                                 .pd = qp->responder.pd,
                                 .qp_number = qp->number,
                                 .address = request->address,
                                 .length = opcode_has(request->opcode, HAS_RETH) ? request->dma_length : 8,
                                 .any_range = operation == OPERATION_FLUSH && request->flush & FLUSH_WHOLE_REGION};
    if (operation == OPERATION_READ && access.length == 0)
        return CAUSE_NONE;

    struct key *key = key_pin(qp->keys, &access, &qp->why);
    if (!key)
        return qp->why.cause;
    enum cause cause = operation == OPERATION_READ ? CAUSE_NONE : operate(qp, request, key, result);
    key_unpin(key);
    return cause;
}

void responder_queue_response(struct qp *qp, const struct packet *request, uint64_t result)
{
    struct responder *responder = &qp->responder;
    enum operation operation = opcode_table[request->opcode].operation;
    bool is_read = operation == OPERATION_READ;

    responder->msn++;
    if (is_read)
        qp->ops->count(qp, COUNTER_READ_REQUESTS, 1);
    struct responder_resource *resource =
        resource_add(qp, operation, is_read ? qp_packets(qp, request->dma_length) : 1);
    resource->address = is_read ? request->address : result;
    resource->length = resource->end = is_read ? request->dma_length : 0;
    resource->rkey = request->rkey;
    responder->expected_psn = (responder->expected_psn + resource->packets) & PSN_MASK;
    /* The response acknowledges everything before it. */
    responder->acks_owed = 0;
}

/* A READ, an atomic, an ATOMIC WRITE or a FLUSH. */
static enum cause accept_rd_atomic(struct qp *qp, const struct packet *request)
{
    uint64_t result = 0;

    if (check_qp_rights(qp, rights_needed(request)) || check_resources(qp, opcode_table[request->opcode].operation) ||
        check_request_length(qp, request) || check_key_and_operate(qp, request, &result))
        return qp->why.cause;
    responder_queue_response(qp, request, result);
    return CAUSE_NONE;
}

static enum cause accept_message(struct qp *qp, const struct packet *request)
{
    struct responder *responder = &qp->responder;

    if (message_place(qp, request))
        return qp->why.cause;
    if (opcode_has(request->opcode, ENDS_MESSAGE)) {
        if (!message_complete(qp, request))
            return CAUSE_NONE;
        responder->msn++;
        if (opcode_table[request->opcode].operation == OPERATION_WRITE)
            qp->ops->count(qp, COUNTER_WRITE_REQUESTS, 1);
    }
    responder->expected_psn = (responder->expected_psn + packet_count(request)) & PSN_MASK;
    responder->acknowledged_psn = (responder->expected_psn - 1) & PSN_MASK;
    if (request->ack_request || responder->becn_owed)
        responder->acks_owed++;
    return CAUSE_NONE;
}

static bool is_message(const struct packet *request)
{
    enum operation operation = opcode_table[request->opcode].operation;
    return operation == OPERATION_SEND || operation == OPERATION_WRITE;
}

static enum cause accept_in_sequence(struct qp *qp, const struct packet *request)
{
    if (check_opcode_order(qp, request))
        return qp->why.cause;
    if (opcode_has(request->opcode, STARTS_MESSAGE) && message_find_pd(qp, request))
        return qp->why.cause;
    return is_message(request) ? accept_message(qp, request) : accept_rd_atomic(qp, request);
}

/* Only a WRITE's last packet needs the receive. Refusing its whole run would refill rnr_retry at every packet. */
static enum cause accept_all_but_last(struct qp *qp, struct packet *run)
{
    uint32_t last = packet_count(run) - 1;
    struct packet head = *run;

    if (last == 0 || opcode_table[run->opcode].operation != OPERATION_WRITE)
        return CAUSE_NO_RECEIVE;
    packet_narrow(&head, 0, last);
    if (accept_message(qp, &head))
        return qp->why.cause;
    packet_narrow(run, last, 1);
    return CAUSE_NO_RECEIVE;
}

static bool is_liveness_probe(const struct responder *responder, const struct packet *request)
{
    return opcode_table[request->opcode].operation == OPERATION_WRITE && request->dma_length == 0 &&
           psn_distance(request->psn, responder->expected_psn) == -1;
}

static void take_out_of_sequence(struct qp *qp, const struct path *path, const struct packet *request, bool ahead)
{
    struct responder *responder = &qp->responder;

    if (!responder->started && !is_liveness_probe(responder, request)) {
        struct diagnosis why;
        diagnose(&why, CAUSE_PSN_MISMATCH, request->psn, responder->expected_psn);
        qp->ops->dropped(qp, &why, path, request);
    }
    qp->ops->count(qp, ahead ? COUNTER_OUT_OF_SEQUENCE : COUNTER_DUPLICATE_REQUESTS, 1);
    if (ahead) {
        if (!responder->awaiting_resend)
            responder_owe_nak(responder, NAK_PSN_SEQUENCE, responder->expected_psn);
    } else if (is_message(request)) {
        if (!rxe_could_stall_on_ack(request))
            responder->acks_owed++;
    } else {
        responder_replay(qp, request);
    }
}

void qp_hold_off(struct qp *qp)
{
    responder_owe_nak(&qp->responder, SYNDROME_RNR | qp->attr.min_rnr_timer, qp->responder.expected_psn);
    qp->ops->count(qp, COUNTER_RNR_NAKS_SENT, 1);
}

/* If the path slows down, the end of a long run may be further off than the requester's timeout. */
static void acknowledge_slow_run(struct responder *responder, const struct packet *request, uint64_t now)
{
    if (request->ack_request || responder->operation == OPERATION_UNKNOWN || rxe_could_stall_on_ack(request)) {
        responder->unacknowledged_since = 0;
    } else if (!responder->unacknowledged_since) {
        responder->unacknowledged_since = now;
    } else if (now >= responder->unacknowledged_since + MAX_UNREQUESTED_ACK_DELAY) {
        responder->unacknowledged_since = now;
        responder->acks_owed++;
    }
}

void responder_receive(struct qp *qp, const struct path *path, struct packet *request, uint64_t now)
{
    struct responder *responder = &qp->responder;
    int32_t distance = psn_distance(request->psn, responder->expected_psn);

    if (distance < 0 && is_message(request))
        distance = skip_duplicates(request, distance);
    if (distance) {
        take_out_of_sequence(qp, path, request, distance > 0);
        return;
    }

    responder->started = true;
    responder->awaiting_resend = false;
    responder->nak_owed = 0;
    if (qp->extension.ops && qp->extension.ops->take_request(qp, request))
        return;
    enum cause cause = accept_in_sequence(qp, request);
    if (cause == CAUSE_NO_RECEIVE)
        cause = accept_all_but_last(qp, request);
    if (cause == CAUSE_NO_RECEIVE) {
        qp_hold_off(qp);
        qp->ops->dropped(qp, &qp->why, path, request);
    } else if (cause) {
        responder_refuse(qp, request->psn, request);
    } else {
        acknowledge_slow_run(responder, request, now);
    }
}
