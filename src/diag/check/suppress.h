/* The file of --check-suppress. Each line is KINDS:PATTERN; docs/ci.md has the rest. */
#pragma once

#include "diag/check/kind.h"
#include "diag/check/site.h"

struct suppressions {
    struct suppression {
        uint32_t kinds;
        char *pattern;
    } * entries;
    size_t count;
};

/* Fills in zeroed `suppressions`. On failure it leaves none, and adds the reason to `problem`. */
bool suppressions_read(struct suppressions *suppressions, const char *path, struct text *problem);
void suppressions_free(struct suppressions *suppressions);

bool suppressions_match(const struct suppressions *suppressions, enum finding_kind kind, const struct frame *frame);
