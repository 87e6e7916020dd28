/* What tells that two sightings are of one transmission, whatever routers have done to its TTL, ECN and MACs. */
#pragma once

#include "cli/trace/decode.h"

struct identity {
    uint64_t fingerprint; /* which a resend shares */
    /* A resend may differ in these, and a copy never does. Each is 0 where the capture does not show it. */
    uint32_t icrc, size;
    uint16_t ip_id;
};

struct identity identity_of(const struct sighting *sighting);

bool identities_agree(const struct identity *one, const struct identity *other);
