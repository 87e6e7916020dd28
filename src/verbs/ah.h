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

/* The IPv4 group that stands for a multicast GID on an IPv4 address. */
struct gid gid_ipv4_group(const struct gid *gid);
