/* Protection, parent, thread and XRC domains. */
#pragma once

#include "verbs/context.h"

/* A parent domain is one of these too, and shares its protection domain's `id`. */
struct pd {
    struct ibv_pd ibv;
    struct object object;
    uint32_t id;
    struct ibv_parent_domain_init_attr parent;
};

struct xrcd {
    struct ibv_xrcd ibv;
    struct object object;
    uint32_t id; /* equal for handles of the same file */
    int fd;      /* holds the lock that shows other processes that the domain exists; -1 without a file */
    dev_t file_system;
    ino_t inode;
    struct list_node node;
};

static inline struct pd *pd_of(struct ibv_pd *pd)
{
    return CONTAINER_OF(pd, struct pd, ibv);
}

static inline struct xrcd *xrcd_of(struct ibv_xrcd *xrcd)
{
    return CONTAINER_OF(xrcd, struct xrcd, ibv);
}

/* The memory of a queue, which comes from a parent domain's allocator if there is one. */
struct queue_memory {
    void *bytes;
    struct pd *allocator;
};

/* `pd` may be NULL. False, with errno set, if there is no memory. */
bool queue_memory_alloc(struct queue_memory *memory, struct pd *pd, size_t size);
void queue_memory_free(struct queue_memory *memory);

struct ibv_pd *parent_domain_alloc(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr);
struct ibv_td *td_alloc(struct ibv_context *context, struct ibv_td_init_attr *attr);
int td_dealloc(struct ibv_td *td);

/* xrcd.c */
struct ibv_xrcd *xrcd_open(struct ibv_context *context, struct ibv_xrcd_init_attr *attr);
int xrcd_close(struct ibv_xrcd *ibv);
