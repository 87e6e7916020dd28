/* What the imitated adapter makes of ibv_modify_qp's attributes. */
#pragma once

#include <infiniband/verbs.h>

/* max_rd_atomic and max_dest_rd_atomic as the adapter keeps them. The transport has room for only MAX_RD_ATOMIC. */
struct read_depths {
    uint8_t initiator, responder;
};

struct read_depths read_depths_of_new_qp(void);

/* Turns `attr` into what the transport is to be given, and updates `depths`. Returns 0, or refuses. */
int qp_profile_adjust(struct ibv_qp_attr *attr, int mask, struct read_depths *depths);
