/* When an imitated adapter puts a message's bytes in memory: a small one at the poll, and others out of order. */
#pragma once

#include "base/list.h"
#include "transport/qp.h"

/* Bytes that have arrived, and have yet to be written. */
struct late_bytes {
    struct list_node node;
    struct key_table *keys;
    struct key_request access; /* what the parts have in common */
    unsigned count;
    struct ibv_sge parts[MAX_SGE];
    uint8_t bytes[64];
};

/* Writes them, and leaves none. A part whose key has been revoked since is left out. */
void late_bytes_write(struct late_bytes *late);

/* A QP's. Its lock covers it. */
struct placement {
    uint32_t max_polled; /* the largest message that appears only when it is polled */
    bool out_of_order;
    uint32_t messages;
    struct late_bytes deferred; /* the end of the last packets, if their message goes on */
};

/* To be freed. NULL if the adapter writes all bytes as they come, or there is no memory. */
struct placement *placement_new(void);

/* What this thread writes to the program's memory between these two comes from the packet. */
struct arriving {
    struct placer placer;
    struct placement *placement;
    const struct qp *qp;
    const struct packet *packet;
};
void placement_begin(struct arriving *arriving);
void placement_end(void);

/* NULL, or the bytes that belong to the completion which this thread is adding to a CQ. They are to be freed. */
struct late_bytes *placement_take_unpolled(void);
