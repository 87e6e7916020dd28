/*
 * A bounded choice of packets to draw. Each has a worth, and the bar rises whenever the store is full. Ordinary
 * packets thin out evenly; the start of a connection and the neighbours of trouble last longest.
 */
#pragma once

#include "cli/trace/decode.h"

struct flow;

enum { MAX_SAMPLES = 20000, SAMPLE_CONTEXT = 12, RECENT_SAMPLES = 64 };

struct sample {
    struct flow *flow;
    uint64_t record, ordinal; /* `ordinal` counts the connection's packets */
    struct frame_number frame;
    int64_t time;
    uint32_t psn, length;
    uint16_t marks;
    uint8_t opcode, syndrome, worth;
};

struct samples {
    uint64_t seen;
    size_t count;
    unsigned bar;
    struct sample recent[RECENT_SAMPLES]; /* held back in case trouble follows */
    struct sample kept[MAX_SAMPLES];
};

void samples_add(struct samples *samples, struct flow *flow, const struct sighting *sighting);
void samples_finish(struct samples *samples);
