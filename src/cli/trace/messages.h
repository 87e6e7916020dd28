/* Gathers a flow's request packets into messages, and follows each until it is answered. */
#pragma once

#include "base/list.h"
#include "cli/trace/decode.h"

struct flow;

enum { MAX_LISTED_MESSAGES = 10000, MAX_PENDING_MESSAGES = 262144 };

enum message_kind {
    MESSAGE_SEND,
    MESSAGE_WRITE,
    MESSAGE_READ,
    MESSAGE_COMPARE_SWAP,
    MESSAGE_FETCH_ADD,
    MESSAGE_FLUSH,
    MESSAGE_ATOMIC_WRITE,
    MESSAGE_OPFN,
    MESSAGE_TID_WRITE,
    MESSAGE_TID_READ,
    MESSAGE_KIND_COUNT,
};

enum outcome { OUTCOME_SENT, OUTCOME_COMPLETED, OUTCOME_FAILED, OUTCOME_FLUSHED, OUTCOME_UNANSWERED, OUTCOME_COUNT };

extern const char *const message_kind_names[MESSAGE_KIND_COUNT], *const outcome_names[OUTCOME_COUNT];

struct message {
    struct list_node node;
    const struct flow *flow;
    uint64_t record, length;
    struct frame_number frame;
    uint64_t received;     /* of a READ's data */
    int64_t time, latency; /* from its first packet to its answer */
    uint32_t first_psn, last_psn;
    enum message_kind kind;
    enum outcome outcome;
    bool has_start, has_end;
    bool is_awaited; /* the responder owes an answer */
    bool is_granted; /* of a TID WRITE */
};

/* One flow's messages. */
struct message_queue {
    struct list pending; /* in PSN order */
    uint32_t awaited;
    uint64_t counts[MESSAGE_KIND_COUNT];
    uint64_t completed;
    double total_latency;
    int64_t max_latency;
};

/* Those of the whole capture. The first to end are listed; the rest are only counted. */
struct messages {
    size_t pending, count;
    uint64_t omitted;
    struct message listed[MAX_LISTED_MESSAGES];
};

enum message_kind message_kind_of(const struct packet *request);

/* Takes a request packet the first time that it is seen. It uses `psns` PSNs. */
void message_add(struct messages *messages, struct flow *flow, const struct sighting *sighting, uint32_t psns);

/* Both return NULL if there is none. The second gives the latest one that starts at or before `psn`. */
struct message *message_oldest(const struct message_queue *queue);
struct message *message_at(const struct message_queue *queue, uint32_t psn);

void message_end(struct messages *messages, struct flow *flow, struct message *message, enum outcome outcome,
                 int64_t time);
void messages_end_all(struct messages *messages, struct flow *flow, enum outcome outcome);

/* Puts the list in the order in which the messages began. */
void messages_sort(struct messages *messages);
