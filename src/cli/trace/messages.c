#include "cli/trace/messages.h"

#include <stdlib.h>

#include "cli/trace/flow.h"

const char *const message_kind_names[MESSAGE_KIND_COUNT] = {
    "SEND", "WRITE", "READ", "COMPARE_SWAP", "FETCH_ADD", "FLUSH", "ATOMIC_WRITE", "OPFN", "TID_WRITE", "TID_READ",
};

const char *const outcome_names[OUTCOME_COUNT] = {"sent", "completed", "failed", "flushed", "unanswered"};

enum message_kind message_kind_of(const struct packet *request)
{
    switch (opcode_table[request->opcode].operation) {
    case OPERATION_WRITE:
        return MESSAGE_WRITE;
    case OPERATION_READ:
        return MESSAGE_READ;
    case OPERATION_COMPARE_SWAP:
        return request->address == UINT64_MAX ? MESSAGE_OPFN : MESSAGE_COMPARE_SWAP;
    case OPERATION_FETCH_ADD:
        return MESSAGE_FETCH_ADD;
    case OPERATION_FLUSH:
        return MESSAGE_FLUSH;
    case OPERATION_ATOMIC_WRITE:
        return MESSAGE_ATOMIC_WRITE;
    case OPERATION_TID:
        return request->opcode == OPCODE_TID_READ_REQUEST ? MESSAGE_TID_READ : MESSAGE_TID_WRITE;
    default:
        return MESSAGE_SEND;
    }
}

static struct message *message_of(struct list_node *node)
{
    return list_owner(node, offsetof(struct message, node));
}

struct message *message_oldest(const struct message_queue *queue)
{
    return message_of(queue->pending.first);
}

struct message *message_at(const struct message_queue *queue, uint32_t psn)
{
    struct message *message = message_of(queue->pending.last);

    for (unsigned steps = 0; message && steps < WINDOW_SIZE; steps++) {
        if (psn_distance(psn, message->first_psn) >= 0)
            return message;
        message = message_of(message->node.previous);
    }
    return NULL;
}

static void insert_before(struct list *list, struct list_node *node, struct list_node *next)
{
    if (!next) {
        list_append(list, node);
        return;
    }
    *node = (struct list_node){.next = next, .previous = next->previous, .linked = true};
    *(next->previous ? &next->previous->next : &list->first) = node;
    next->previous = node;
}

/* The message that a packet belongs to, which may be a new one. Its other packets may have come in any order. */
static struct message *place(struct messages *messages, struct flow *flow, const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    struct message *before = message_at(&flow->queue, packet->psn);
    struct message *after = message_of(before ? before->node.next : flow->queue.pending.first);

    if (before && !opcode_has(packet->opcode, STARTS_MESSAGE) &&
        (!before->has_end || psn_distance(packet->psn, before->last_psn) <= 0))
        return before;
    if (after && !after->has_start && !opcode_has(packet->opcode, ENDS_MESSAGE)) {
        after->first_psn = packet->psn;
        return after;
    }

    struct message *message = messages->pending < MAX_PENDING_MESSAGES ? malloc(sizeof *message) : NULL;
    if (!message)
        return NULL;
    *message = (struct message){.flow = flow,
                                .record = sighting->record,
                                .frame = sighting->frame,
                                .time = sighting->time,
                                .first_psn = packet->psn,
                                .last_psn = packet->psn,
                                .kind = message_kind_of(packet)};
    insert_before(&flow->queue.pending, &message->node, after ? &after->node : NULL);
    messages->pending++;
    return message;
}

static uint32_t length_of(const struct packet *packet, enum message_kind kind)
{
    if (opcode_has(packet->opcode, HAS_ATOMIC_ETH))
        return sizeof(uint64_t);
    return kind == MESSAGE_SEND || kind == MESSAGE_WRITE ? packet->length : packet->dma_length;
}

void message_add(struct messages *messages, struct flow *flow, const struct sighting *sighting, uint32_t psns)
{
    const struct packet *packet = &sighting->packet;
    struct message_queue *queue = &flow->queue;
    enum message_kind kind = message_kind_of(packet);
    bool ends = opcode_has(packet->opcode, ENDS_MESSAGE), is_reliable = flow->key.service == SERVICE_RC;

    queue->counts[kind] += ends;
    if (messages->pending == MAX_PENDING_MESSAGES && queue->pending.first)
        message_end(messages, flow, message_oldest(queue), OUTCOME_UNANSWERED, 0);
    struct message *message = place(messages, flow, sighting);
    if (!message) {
        messages->omitted += ends;
        return;
    }

    message->length += length_of(packet, kind);
    message->has_start |= opcode_has(packet->opcode, STARTS_MESSAGE);
    message->has_end |= ends;
    if (psn_distance(packet->psn, message->last_psn) >= 0)
        message->last_psn = (packet->psn + psns - 1) & PSN_MASK;
    if (is_reliable && !message->is_awaited &&
        (packet->ack_request || (kind != MESSAGE_SEND && kind != MESSAGE_WRITE))) {
        message->is_awaited = true;
        queue->awaited++;
    }
    if (!is_reliable && ends)
        messages_end_all(messages, flow, OUTCOME_SENT);
}

void message_end(struct messages *messages, struct flow *flow, struct message *message, enum outcome outcome,
                 int64_t time)
{
    struct message_queue *queue = &flow->queue;

    message->outcome = outcome;
    if (outcome == OUTCOME_COMPLETED) {
        message->latency = MAX(time - message->time, 0);
        queue->completed++;
        queue->total_latency += (double)message->latency;
        queue->max_latency = MAX(queue->max_latency, message->latency);
    }
    if (messages->count < MAX_LISTED_MESSAGES)
        messages->listed[messages->count++] = *message;
    else
        messages->omitted++;
    queue->awaited -= message->is_awaited;
    messages->pending--;
    list_remove(&queue->pending, &message->node);
    free(message);
}

void messages_end_all(struct messages *messages, struct flow *flow, enum outcome outcome)
{
    LIST_EACH (struct message, message, &flow->queue.pending, node)
        message_end(messages, flow, message, outcome, 0);
}

static int compare_messages(const void *one, const void *other)
{
    const struct message *a = one, *b = other;

    if (a->record != b->record)
        return a->record < b->record ? -1 : 1;
    if (a->flow != b->flow)
        return a->flow->index < b->flow->index ? -1 : 1;
    return psn_distance(a->first_psn, b->first_psn);
}

void messages_sort(struct messages *messages)
{
    qsort(messages->listed, messages->count, sizeof *messages->listed, compare_messages);
}
