/*
 * A packet that is in several files counts once. A resend may be the same to the last bit, so each transmission can be
 * claimed only once by each file: three in one file and two in another make three.
 */
#pragma once

#include "cli/trace/clocks.h"

/* Room for what is in flight between the capture points. */
enum { MAX_TRANSMISSIONS = 1 << 17 };

struct repeats {
    uint64_t count;
    /* Both refer to a transmission by its number, from 1. Each takes the place of the oldest. */
    uint64_t newest[MAX_TRANSMISSIONS]; /* by fingerprint */
    struct transmission {
        struct identity identity;
        uint64_t older; /* in the same chain */
        int64_t time;
        uint64_t files[MAX_FILES / 64];
        uint16_t first_file;
        uint8_t reported;
    } transmissions[MAX_TRANSMISSIONS];
};

/* As copies_check, for a sighting that is no copy within its own file. */
bool repeats_check(struct repeats *repeats, const struct clocks *clocks, const struct sighting *sighting,
                   const struct identity *identity, uint8_t **reported);
