/* What a capture shows: its connections, messages and events. No I/O, and every store has a fixed limit. */
#pragma once

#include "cli/trace/copies.h"
#include "cli/trace/events.h"
#include "cli/trace/flow.h"
#include "cli/trace/management.h"
#include "cli/trace/pauses.h"
#include "cli/trace/repeats.h"
#include "cli/trace/samples.h"
#include "cli/trace/text.h"

enum { MAX_WARNINGS = MAX_FILES + 8 };

/* What the analysis made of one packet. */
enum mark {
    MARK_RESENT = 1 << 0,
    MARK_NAK = 1 << 1,
    MARK_RNR = 1 << 2,
    MARK_AFTER_GAP = 1 << 3,
    MARK_LATE = 1 << 4,
    MARK_BAD_ICRC = 1 << 5,
    MARK_AFTER_STALL = 1 << 6,
    MARK_FAULT = 1 << 7,
    MARK_COPY = 1 << 8, /* already seen at another place, or in another file */
    MARK_CUT = 1 << 9,
    MARK_MALFORMED = 1 << 10,
    MARK_COUNT = 11,
};

extern const char *const mark_names[MARK_COUNT];

struct analysis_options {
    struct ports ports;
    const struct clocks *clocks; /* NULL for one file */
    int64_t stall;               /* the shortest silence that is one */
    bool keeps_samples;
    sighting_fn *on_packet; /* optional; sees each packet with its marks */
    void *context;
};

struct totals {
    uint64_t records, other_records, unknown_link_records;
    uint64_t repeats; /* packets that another file had already. Unlike copies, they are not among `packets` */
    uint64_t packets, copies, cut, cut_headers, cut_batches, untracked, good_icrcs, unchecked_icrcs;
    uint64_t tallies[TALLY_COUNT];
};

struct analysis {
    struct analysis_options options;
    struct totals totals;
    uint64_t start;   /* the first record's time, in nanoseconds since 1970 */
    int64_t duration; /* from then to the latest record */
    uint32_t unknown_link_type;
    uint16_t likely_port; /* carries good RoCEv2, but is not among the options */
    char warnings[MAX_WARNINGS][TEXT_SIZE];
    size_t warning_count;

    const struct record *record; /* the one being read */
    struct flows flows;
    struct messages messages;
    struct events events;
    struct handshakes handshakes;
    struct copies copies;
    struct repeats repeats;
    struct pauses pauses;
    struct samples samples;
};

/* Returns NULL when out of memory. */
struct analysis *analysis_new(const struct analysis_options *options);
void analysis_free(struct analysis *analysis);

void analysis_add(struct analysis *analysis, const struct record *record);

/* Warns that a file ended early, after `frames`. `name` is NULL if it is the only one. */
void analysis_note_problem(struct analysis *analysis, const char *name, const char *problem, uint64_t frames);

/* Call once, before any report. */
void analysis_finish(struct analysis *analysis);

/* Adds one to a count, for the whole capture and for `flow` unless that is NULL. */
void analysis_tally(struct analysis *analysis, struct flow *flow, enum tally tally);

/* Whether the sender's fault injection says, in a comment, that it did this to the packet. */
bool sighting_has_fault(const struct sighting *sighting, const char *word);
