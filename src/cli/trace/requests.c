#include "cli/trace/sequence.h"

enum { MIN_MTU = 256, RESTART_DISTANCE = 1 << 17 };

static uint32_t psns_for(uint64_t length, uint32_t unit)
{
    return (uint32_t)MIN(MAX(DIV_ROUND_UP(length, unit), 1), PSN_MASK / 2);
}

bool request_restarts(const struct flow *flow, const struct packet *packet)
{
    const struct message *oldest = message_oldest(&flow->queue);
    const struct window *requests = &flow->requests;
    int32_t ahead = psn_distance(packet->psn, requests->next);

    if (!requests->started || flow->key.service == SERVICE_UD)
        return false;
    if (ahead >= 0)
        return (uint32_t)ahead > RESTART_DISTANCE + requests->slack;
    return ahead < -RESTART_DISTANCE && !(oldest && psn_distance(packet->psn, oldest->first_psn) >= 0);
}

static void set_mtu(struct flow *flow, uint32_t mtu)
{
    flow->mtu = mtu;
    LIST_EACH (struct message, message, &flow->queue.pending, node) {
        if (message->kind != MESSAGE_READ)
            continue;
        uint32_t psns = psns_for(message->length, mtu);
        message->last_psn = (message->first_psn + psns - 1) & PSN_MASK;
        window_add(&flow->requests, message->first_psn, psns);
    }
}

void learn_mtu(struct flow *flow, uint32_t mtu)
{
    if (mtu < MIN_MTU || mtu > 2 * MAX_MTU || !powerof2(mtu))
        return;
    if (!flow->mtu)
        set_mtu(flow, mtu);
    if (flow->peer && !flow->peer->mtu)
        set_mtu(flow->peer, mtu);
}

/* The fewest and the most PSNs that a request can use, as far as the capture has shown. */
static void count_psns(const struct flow *flow, const struct sighting *sighting, uint32_t *fewest, uint32_t *most)
{
    enum message_kind kind = message_kind_of(&sighting->packet);
    uint32_t length = sighting->packet.dma_length;

    *fewest = *most = 1;
    if (kind == MESSAGE_READ) {
        *fewest = psns_for(length, flow->mtu ? flow->mtu : MAX_MTU);
        *most = psns_for(length, flow->mtu ? flow->mtu : MIN_MTU);
        if (sighting->decoded < DECODED_HEADERS)
            *most = RESTART_DISTANCE;
    }
    *most += sighting->cut_off;
}

static const char *resend_cause(const struct flow *flow, const struct packet *packet)
{
    const struct message *oldest = message_oldest(&flow->queue);

    if (flow->recovery == RECOVERY_NAK)
        return "after a NAK";
    if (flow->recovery == RECOVERY_RNR)
        return "after an RNR wait";
    if (message_kind_of(packet) == MESSAGE_READ)
        return "because a READ response was lost or late";
    if (flow->peer && !(oldest && psn_distance(packet->psn, oldest->first_psn) >= 0))
        return "though already acknowledged: the ACK was lost or late, or this is a duplicate";
    return "with no NAK: a timeout or a probe";
}

static void follow_resend(struct analysis *analysis, struct flow *flow, struct sighting *sighting)
{
    note_activity(analysis, flow, sighting, true);
    if (flow->rnr_event) {
        flow->rnr_event->duration = MAX(sighting->time - flow->rnr_time, 0);
        flow->rnr_wait = MIN(flow->rnr_wait + flow->rnr_event->duration, INT64_MAX / 4);
        flow->rnr_event = NULL;
    }
    note_resend(analysis, flow, sighting, &flow->request_burst, resend_cause(flow, &sighting->packet));
    flow->is_retrying = true;
    if (flow->recovery == RECOVERY_RNR)
        flow->recovery = RECOVERY_NONE;
    if (flow->peer && message_kind_of(&sighting->packet) == MESSAGE_READ)
        flow->recovery = RECOVERY_READ;
}

static void take_new(struct analysis *analysis, struct flow *flow, struct sighting *sighting, uint32_t psns)
{
    const struct packet *packet = &sighting->packet;

    if (!opcode_has(packet->opcode, HAS_KDETH))
        flow->bytes += packet->length;
    if (message_kind_of(packet) == MESSAGE_OPFN)
        event_add(analysis, EVENT_OPFN, flow, sighting, "asks to negotiate feature %u%s",
                  (unsigned)packet->compare & 0xf, (packet->compare & 0xf) == 1 ? ", TID RDMA" : "");
    message_add(&analysis->messages, flow, sighting, psns);
}

void follow_request(struct analysis *analysis, struct flow *flow, struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    uint32_t expected = flow->requests.next, fewest, most;

    if (flow->key.service == SERVICE_UD) {
        take_new(analysis, flow, sighting, 1); /* a UD QP spreads one sequence over all its destinations */
        return;
    }
    if (!flow->requests.started) {
        flow->first_psn = packet->psn;
        if (!flow->peer && flow->key.service == SERVICE_RC)
            list_append(&analysis->flows.unpaired, &flow->unpaired_node);
    }
    if (!opcode_has(packet->opcode, ENDS_MESSAGE) && sighting->decoded == DECODED_HEADERS)
        learn_mtu(flow, packet->length);

    count_psns(flow, sighting, &fewest, &most);
    enum arrival arrival = window_add(&flow->requests, packet->psn, fewest);
    if (packet->opcode == OPCODE_TID_READ_REQUEST)
        follow_grant(analysis, flow, flow->peer, sighting);
    if (arrival == ARRIVAL_AGAIN && tid_request_goes_on(flow, packet)) {
        note_activity(analysis, flow, sighting, false);
    } else if (arrival == ARRIVAL_AGAIN || (arrival == ARRIVAL_LATE && flow->recovery != RECOVERY_NONE)) {
        follow_resend(analysis, flow, sighting);
    } else if (arrival == ARRIVAL_LATE) {
        note_activity(analysis, flow, sighting, false);
        note_late(analysis, flow, sighting);
    } else {
        note_activity(analysis, flow, sighting, false);
        if (arrival == ARRIVAL_AFTER_GAP)
            note_gap(analysis, flow, sighting, expected);
        flow->requests.slack = most - fewest;
        /* Packets that were in flight still pass after a NAK; only those after the resend end the recovery. */
        if (flow->request_burst.event && flow->recovery == RECOVERY_NAK)
            flow->recovery = RECOVERY_NONE;
        flow->request_burst.event = NULL;
    }
    if (arrival != ARRIVAL_AGAIN)
        take_new(analysis, flow, sighting, fewest);
}

void finish_requests(struct analysis *analysis, struct flow *flow)
{
    const struct message *oldest = message_oldest(&flow->queue);

    if (flow->queue.awaited && (flow->is_retrying || flow->recovery == RECOVERY_RNR ||
                                analysis->duration - flow->last_activity >= analysis->options.stall)) {
        struct sighting last = {.record = flow->last_record,
                                .frame = flow->last_frame,
                                .time = flow->last_time,
                                .packet.psn = oldest->first_psn};
        event_add(analysis, EVENT_UNANSWERED, flow, &last, "the %s at PSN %u never completed: %s",
                  message_kind_names[oldest->kind], oldest->first_psn,
                  flow->recovery == RECOVERY_RNR ? "no receive was posted in time" : "the capture has no answer to it");
    }
    messages_end_all(&analysis->messages, flow, flow->key.service == SERVICE_RC ? OUTCOME_UNANSWERED : OUTCOME_SENT);
}
