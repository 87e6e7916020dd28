/* Runs a capture through the analysis, and writes what it shows as text, JSON or a page. */
#pragma once

#include <stdio.h>

#include "cli/trace/analysis.h"
#include "cli/trace/merge.h"

struct report {
    FILE *out;
    struct merge *merge;
    char name[TEXT_SIZE + 32]; /* of the captures together; safe to print */
    const char *format;
    bool is_json, lists_packets, lists_messages;
    uint64_t packets_written;
};

/* Reads the captures to their ends, writing their packets if asked. Returns NULL when out of memory. */
struct analysis *report_read(struct report *report, struct analysis_options options);

/* Writes the rest, once the analysis is finished. */
void report_write(const struct report *report, const struct analysis *analysis);

/* Needs an analysis that kept samples. */
void page_write(FILE *out, const struct report *report, const struct analysis *analysis);

void text_write_packet(FILE *out, const struct sighting *sighting);
void text_write_report(const struct report *report, const struct analysis *analysis);
