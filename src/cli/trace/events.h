/* The things in a capture that are worth telling. */
#pragma once

#include "cli/trace/decode.h"
#include "cli/trace/text.h"

struct analysis;
struct flow;

enum event_kind {
    EVENT_RESEND,
    EVENT_SEQUENCE_NAK,
    EVENT_RNR_NAK,
    EVENT_FATAL_NAK,
    EVENT_GAP,
    EVENT_LATE,
    EVENT_STALL,
    EVENT_UNANSWERED,
    EVENT_BAD_ICRC,
    EVENT_MALFORMED,
    EVENT_CONGESTION,
    EVENT_PAUSE,
    EVENT_FAULT,
    EVENT_RESYNC,
    EVENT_CM_REFUSAL,
    EVENT_CM,
    EVENT_OPFN,
    EVENT_COMMENT,
    EVENT_KIND_COUNT,
};

/* Each kind has its own limit, so that a flood of resends cannot hide the one fatal NAK. */
enum { MAX_EVENTS_OF_KIND = 1000 };

extern const struct event_info {
    const char *key, *label;
    bool is_trouble;
} event_table[EVENT_KIND_COUNT];

struct event {
    enum event_kind kind;
    const struct flow *flow; /* may be NULL */
    uint64_t record;
    struct frame_number frame;
    int64_t time;
    int64_t duration; /* of a stall or an RNR wait */
    uint32_t psn;
    uint64_t packets; /* a run of resent packets is one event */
    char text[TEXT_SIZE];
};

struct events {
    uint64_t totals[EVENT_KIND_COUNT];
    size_t count;
    struct event kept[EVENT_KIND_COUNT * MAX_EVENTS_OF_KIND];
    struct event overflow;
};

/* Never returns NULL: past the limit the event is counted, and the result is a scratch one. */
__attribute__((format(printf, 5, 6))) struct event *event_add(struct analysis *analysis, enum event_kind kind,
                                                              struct flow *flow, const struct sighting *sighting,
                                                              const char *format, ...);

/* How many were counted but not kept. */
uint64_t events_omitted(const struct events *events);
