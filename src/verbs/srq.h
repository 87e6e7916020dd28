/* Shared receive queues, plain and XRC. */
#pragma once

#include "base/table.h"
#include "verbs/cq.h"

struct srq {
    struct ibv_srq ibv;

    struct lock lock; /* covers the queue and the limit */
    struct receive_queue queue;
    uint32_t limit;

    uint32_t pd;
    struct xrcd *xrcd; /* NULL for a plain one, as is `cq` */
    struct cq *cq;
    struct table_node number;
    struct checks *checks;

    struct object object;
    size_t pinned_bytes;
    struct queue_memory memory;
    struct event_source async_events;
};

static inline struct srq *srq_of(struct ibv_srq *srq)
{
    return CONTAINER_OF(srq, struct srq, ibv);
}

struct ibv_srq *srq_create_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *init);
int srq_get_number(struct ibv_srq *ibv, uint32_t *number);
int srq_post(struct ibv_srq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);

/* Takes the oldest receive, and raises the limit event if that is due. */
bool srq_take(struct srq *srq, struct receive_wqe *out);

bool srq_is_empty(struct srq *srq);

/* The XRC SRQ with this number in this domain, or NULL. Needs the worker's lock or the control lock. */
struct srq *srq_find(const struct xrcd *xrcd, uint32_t number);
