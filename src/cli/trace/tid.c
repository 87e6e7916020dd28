#include <stdlib.h>

#include "cli/trace/sequence.h"
#include "wire/aeth.h"
#include "wire/tid_grant.h"

enum { GENERATIONS_KEPT = 8, MAX_READS = 16, SEQUENCE_BITS = 11, SEQUENCE_MASK = (1 << SEQUENCE_BITS) - 1 };

/* Each generation of each TID flow numbers its packets afresh. */
struct generation {
    uint64_t name, last_use;
    struct window window;
};

static struct window *find_window(struct flow *flow, const struct packet *packet)
{
    uint64_t name =
        (uint64_t)packet->dest_qp << 32 | (packet->psn >> SEQUENCE_BITS) << 1 | opcode_has(packet->opcode, IS_RESPONSE);

    if (!flow->generations && !(flow->generations = calloc(GENERATIONS_KEPT, sizeof *flow->generations)))
        return NULL;
    struct generation *choice = flow->generations;
    for (size_t i = 1; i < GENERATIONS_KEPT && choice->name != name; i++)
        if (flow->generations[i].name == name || flow->generations[i].last_use < choice->last_use)
            choice = &flow->generations[i];
    if (choice->name != name)
        *choice = (struct generation){.name = name};
    choice->last_use = flow->packets;
    return &choice->window;
}

void follow_tid_data(struct analysis *analysis, struct flow *flow, struct flow *requester, struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    /* An empty packet only answers a probe. */
    struct window *window = packet->length ? find_window(flow, packet) : NULL;
    if (!window)
        return;

    uint32_t expected = (packet->psn & ~(uint32_t)SEQUENCE_MASK) + window->next;
    enum arrival arrival = window_add(window, packet->psn & SEQUENCE_MASK, 1);
    bool is_resend = arrival == ARRIVAL_AGAIN || (arrival == ARRIVAL_LATE && flow->tid_resend_requested);
    if (!opcode_has(packet->opcode, IS_RESPONSE))
        note_activity(analysis, flow, sighting, is_resend);
    if (is_resend) {
        note_resend(analysis, flow, sighting, &flow->tid_burst, "in the KDETH sequence");
    } else if (arrival == ARRIVAL_LATE) {
        note_late(analysis, flow, sighting);
    } else {
        if (arrival == ARRIVAL_AFTER_GAP)
            note_gap(analysis, flow, sighting, expected);
        window->slack = sighting->cut_off;
        flow->tid_burst.event = NULL;
    }
    if (arrival == ARRIVAL_AGAIN)
        return;
    flow->bytes += packet->length;
    if (packet->kdeth.suppress_header) /* so it does not end a segment, and is full */
        learn_mtu(flow, packet->length);
    struct message *read = requester ? message_at(&requester->queue, packet->kdeth.verbs_psn) : NULL;
    if (read)
        read->received += packet->length;
}

void follow_grant(struct analysis *analysis, struct flow *sink, struct flow *source, struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    struct tid_grant grant = {0};

    /* A WRITE's grants also show a repeat in their headers, which is all that a short snap length leaves. */
    if (tid_grant_parse(&grant, packet) ? !grant.repeated
                                        : packet->opcode != OPCODE_TID_ACK || packet->syndrome != NAK_PSN_SEQUENCE)
        return;
    sighting->marks |= MARK_NAK;
    analysis_tally(analysis, sink, TALLY_NAKS);
    bool is_read = packet->opcode == OPCODE_TID_READ_REQUEST;
    event_add(analysis, EVENT_SEQUENCE_NAK, sink, sighting, "asks again for %s of the %s at PSN %u",
              grant.wanted ? text_count((uint64_t)__builtin_popcountll(grant.wanted), "packet").text : "part",
              message_kind_names[is_read ? MESSAGE_TID_READ : MESSAGE_TID_WRITE],
              is_read ? packet->psn : packet->kdeth.verbs_psn);
    if (source)
        source->tid_resend_requested = true;
}

bool tid_request_goes_on(const struct flow *flow, const struct packet *request)
{
    if (request->opcode != OPCODE_TID_WRITE_REQUEST)
        return request->opcode == OPCODE_TID_READ_REQUEST;
    const struct message *write = message_at(&flow->queue, request->psn);
    return !write || write->is_granted;
}

bool tid_is_finished(const struct message *message, const struct packet *response)
{
    bool is_read = message->kind == MESSAGE_TID_READ;
    struct tid_grant grant;

    if (is_read && message->received >= message->length)
        return true;
    /* No more READs than this are ever outstanding, so the capture must have missed some data. */
    if (is_read && response->opcode == OPCODE_TID_READ_RESPONSE)
        return psn_distance(response->kdeth.verbs_psn, message->last_psn) >= MAX_READS;
    if (!is_read && (response->opcode == OPCODE_TID_WRITE_RESPONSE || response->opcode == OPCODE_TID_ACK))
        return tid_grant_parse(&grant, response) ? psn_distance(grant.finished_psn, message->last_psn) >= 0
                                                 : !response->length;
    /* Any other kind of request had to wait for it, and so had a refusal. */
    return response->syndrome != NAK_PSN_SEQUENCE && (response->syndrome & SYNDROME_KIND_MASK) != SYNDROME_RNR;
}
