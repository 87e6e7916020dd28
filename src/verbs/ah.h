/* Address handles. */
#pragma once

#include "verbs/context.h"

struct ah {
    struct ibv_ah ibv;
    struct path path;
    struct object object;
};

static inline const struct path *ah_path(struct ibv_ah *ah)
{
    return &CONTAINER_OF(ah, struct ah, ibv)->path;
}
