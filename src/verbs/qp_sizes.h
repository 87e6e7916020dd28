/* The sizes of a QP's queues: what the device or the imitated adapter allows, and what it rounds them up to. */
#pragma once

#include <infiniband/verbs.h>

struct qp_sizes {
    struct ibv_qp_cap cap;
    size_t ring_bytes; /* what a card would pin for both queues */
};

/* `sizes->cap` comes with zeros for a queue that the QP does not have. Returns 0, or refuses with EINVAL. */
int qp_sizes_settle(struct qp_sizes *sizes, const struct ibv_qp_init_attr_ex *init);

/* The depth of an SRQ that is asked to hold `max_wr`. */
uint32_t srq_depth(uint32_t max_wr);

/* Counts rings against RLIMIT_MEMLOCK if the adapter pins them, and sets what to release. Returns 0, or refuses. */
int rings_pin(size_t *pinned_bytes, size_t bytes, const char *verb);
