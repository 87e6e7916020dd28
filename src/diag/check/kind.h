/* The kinds of finding, by the names that users give to --check-skip and in suppression files. */
#pragma once

#include "diag/text.h"

enum finding_kind {
    FINDING_STALE_MR,
    FINDING_BAD_REGISTRATION,
    FINDING_MEMLOCK,
    FINDING_EARLY_DEREG,
    FINDING_CHANGED_BUFFER,
    FINDING_OVERLAPPING_RECEIVES,
    FINDING_MISSING_FENCE,
    FINDING_READ_DEPTH,
    FINDING_PATH_MTU,
    FINDING_UNSIGNALED,
    FINDING_UNPOLLED_CQ,
    FINDING_LEAK,
    FINDING_KINDS,
};

const char *finding_kind_name(enum finding_kind kind);

/*
 * Sets a bit in `kinds` for each name in a list, which commas or blanks separate; "*" is every kind. At an unknown name
 * it returns false, and adds the reason to `problem`.
 */
bool finding_kinds_parse(const char *list, uint32_t *kinds, struct text *problem);
