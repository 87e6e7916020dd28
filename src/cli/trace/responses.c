#include "cli/trace/sequence.h"

#include "wire/aeth.h"
#include "wire/describe.h"

/* The place in the verbs sequence that a response speaks of. */
static uint32_t verbs_psn(const struct packet *packet)
{
    bool has_kdeth_psn = packet->opcode == OPCODE_TID_ACK || packet->opcode == OPCODE_TID_READ_RESPONSE;
    return (has_kdeth_psn ? packet->kdeth.verbs_psn : packet->psn) & PSN_MASK;
}

/* Completes the messages that end at or before `psn`. */
static void acknowledge(struct analysis *analysis, struct flow *requester, const struct sighting *sighting,
                        uint32_t psn)
{
    LIST_EACH (struct message, message, &requester->queue.pending, node) {
        int32_t past = psn_distance(psn, message->last_psn);
        if (past < 0 || (past == 0 && !message->has_end))
            return;
        if ((message->kind == MESSAGE_TID_WRITE || message->kind == MESSAGE_TID_READ) &&
            !tid_is_finished(message, &sighting->packet))
            return;
        /* A READ needs all its data, unless so much has followed that the capture must have missed some. */
        if (message->kind == MESSAGE_READ && message->received < message->length && past < WINDOW_SIZE)
            return;
        message_end(&analysis->messages, requester, message, OUTCOME_COMPLETED, sighting->time);
    }
}

static const char *fatal_advice(uint8_t syndrome)
{
    switch (syndrome) {
    case NAK_INVALID_REQUEST:
        return "the length, alignment or opcode order is wrong, or the QP lacks the right";
    case NAK_REMOTE_ACCESS:
        return "the R_Key is wrong, lacks the right or does not cover the range";
    case NAK_REMOTE_OPERATION:
        return "the responder could not finish it, as when a SEND is longer than the receive buffer";
    default:
        return "the responder breaks the standard";
    }
}

static void follow_fatal_nak(struct analysis *analysis, struct flow *flow, struct flow *requester,
                             struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    struct message *message = requester ? message_oldest(&requester->queue) : NULL;

    event_add(analysis, EVENT_FATAL_NAK, flow, sighting, "%s (0x%02x) for the %s at PSN %u: %s",
              syndrome_name(packet->syndrome), packet->syndrome,
              message ? message_kind_names[message->kind] : "request", packet->psn, fatal_advice(packet->syndrome));
    if (!message)
        return;
    message_end(&analysis->messages, requester, message, OUTCOME_FAILED, sighting->time);
    messages_end_all(&analysis->messages, requester, OUTCOME_FLUSHED);
}

static void follow_rnr_nak(struct analysis *analysis, struct flow *flow, struct flow *requester,
                           struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    uint64_t wait = rnr_timer_decode(packet->syndrome & SYNDROME_CODE_MASK);
    struct event *event =
        event_add(analysis, EVENT_RNR_NAK, flow, sighting,
                  "receiver not ready for PSN %u, as when no receive is posted: asks for a wait of %s", packet->psn,
                  text_duration((int64_t)wait).text);

    sighting->marks |= MARK_RNR;
    analysis_tally(analysis, flow, TALLY_RNR_NAKS);
    if (!requester)
        return;
    requester->recovery = RECOVERY_RNR;
    requester->rnr_time = sighting->time;
    requester->rnr_event = event;
}

static void follow_nak(struct analysis *analysis, struct flow *flow, struct flow *requester, struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;

    if (requester) {
        acknowledge(analysis, requester, sighting, packet->psn - 1);
        requester->request_burst.event = NULL;
    }
    if ((packet->syndrome & SYNDROME_KIND_MASK) == SYNDROME_RNR) {
        follow_rnr_nak(analysis, flow, requester, sighting);
        return;
    }
    sighting->marks |= MARK_NAK;
    analysis_tally(analysis, flow, TALLY_NAKS);
    if (packet->syndrome != NAK_PSN_SEQUENCE) {
        follow_fatal_nak(analysis, flow, requester, sighting);
        return;
    }
    event_add(analysis, EVENT_SEQUENCE_NAK, flow, sighting, "%s (0x%02x): the responder missed PSN %u",
              syndrome_name(packet->syndrome), packet->syndrome, packet->psn);
    if (requester && requester->recovery != RECOVERY_RNR) /* rxe follows an RNR NAK with one of these */
        requester->recovery = RECOVERY_NAK;
}

/* Other requests lie between READs, so skipped PSNs are a gap only if a response was due there. */
static uint32_t response_due(const struct flow *flow, const struct flow *requester, const struct packet *packet)
{
    const struct message *oldest = requester ? message_oldest(&requester->queue) : NULL;

    if (flow->response_is_open)
        return flow->responses.next;
    if (oldest && oldest->kind == MESSAGE_READ && psn_distance(oldest->first_psn, flow->responses.next) >= 0)
        return oldest->first_psn;
    return packet->psn;
}

static void follow_read_response(struct analysis *analysis, struct flow *flow, struct flow *requester,
                                 struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    bool was_repeated = requester && requester->recovery == RECOVERY_READ;

    if (!opcode_has(packet->opcode, ENDS_MESSAGE) && sighting->decoded == DECODED_HEADERS)
        learn_mtu(flow, packet->length);
    if (!flow->responses.started && requester)
        window_add(&flow->responses, requester->first_psn - 1, 1);

    uint32_t due = response_due(flow, requester, packet);
    enum arrival arrival = window_add(&flow->responses, packet->psn, 1);
    if (arrival == ARRIVAL_AGAIN || (arrival == ARRIVAL_LATE && was_repeated)) {
        note_resend(analysis, flow, sighting, &flow->response_burst,
                    was_repeated ? "because the READ was repeated" : "with no new request seen");
    } else if (arrival == ARRIVAL_LATE) {
        note_late(analysis, flow, sighting);
    } else {
        if (arrival == ARRIVAL_AFTER_GAP && psn_distance(packet->psn, due) > 0)
            note_gap(analysis, flow, sighting, due);
        if (was_repeated && flow->response_burst.event)
            requester->recovery = RECOVERY_NONE;
        flow->response_is_open = !opcode_has(packet->opcode, ENDS_MESSAGE);
        flow->responses.slack = sighting->cut_off;
        flow->response_burst.event = NULL;
    }
    if (arrival == ARRIVAL_AGAIN)
        return;
    flow->bytes += packet->length;
    struct message *message = requester ? message_at(&requester->queue, packet->psn) : NULL;
    if (message)
        message->received += packet->length;
}

void follow_response(struct analysis *analysis, struct flow *flow, struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    uint32_t psn = verbs_psn(packet);
    struct flow *requester = flow_requester(&analysis->flows, flow, psn);
    bool is_nak = opcode_has(packet->opcode, HAS_AETH) && !opcode_has(packet->opcode, HAS_KDETH) &&
                  (packet->syndrome & SYNDROME_KIND_MASK) != SYNDROME_ACK;
    bool was_dropped = sighting_has_fault(sighting, "drop");

    if (packet->opcode == OPCODE_TID_READ_RESPONSE)
        follow_tid_data(analysis, flow, requester, sighting);
    else if (opcode_has(packet->opcode, HAS_KDETH))
        follow_grant(analysis, flow, requester, sighting);
    else if (opcode_table[packet->opcode].operation == OPERATION_READ_RESPONSE && !was_dropped)
        follow_read_response(analysis, flow, requester, sighting);
    if (was_dropped)
        requester = NULL; /* it never heard this */
    if (requester) {
        note_activity(analysis, requester, sighting, false);
        requester->is_retrying = false;
    }
    if (is_nak)
        follow_nak(analysis, flow, requester, sighting);
    if (is_nak || !requester)
        return;

    struct message *write = packet->opcode == OPCODE_TID_WRITE_RESPONSE ? message_at(&requester->queue, psn) : NULL;
    if (write)
        write->is_granted = true;
    acknowledge(analysis, requester, sighting, psn);
}
