/* A packet that one file has from two places, such as a bridge and its port, must not pass for a resend. */
#pragma once

#include "cli/trace/identity.h"

enum { COPY_SETS = 16384, COPY_WAYS = 4 };

struct copies {
    struct original {
        struct identity identity;
        uint64_t vantage, record;
        uint16_t file;
        uint8_t reported;
    } sets[COPY_SETS][COPY_WAYS];
};

/*
 * Remembers the packet, and says whether the same one was lately seen at another place. `*reported` then points at a
 * byte that all its copies share, which begins as 0 and lasts until the next call.
 */
bool copies_check(struct copies *copies, const struct sighting *sighting, const struct identity *identity,
                  uint8_t **reported);
