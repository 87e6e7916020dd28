/* Memory regions, memory windows and device memory. */
#pragma once

#include "transport/key.h"
#include "verbs/context.h"

struct mr {
    struct ibv_mr ibv;
    struct object object;
    struct key *key;
    struct object *device_memory; /* that it lies in, or NULL */
    size_t charged;               /* against RLIMIT_MEMLOCK */
};

/* The process's one table, made on first use; NULL with errno if there is no memory. Needs the control lock. */
struct key_table *mr_keys(void);
/* A new entry in it, likewise. */
struct key *mr_make_key(enum key_kind kind, const struct grant *grant);
void mrs_after_fork(void);

/* As transport_ops.persist. */
bool mr_persist(void *memory, uint64_t length);

/* Registers memory that is known to be ours. */
struct ibv_mr *mr_create(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access);

int mr_advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list,
              uint32_t count);

/* mw.c */
struct ibv_mw *mw_alloc(struct ibv_pd *pd, enum ibv_mw_type type);
int mw_dealloc(struct ibv_mw *mw);

/* dm.c */
struct ibv_dm *dm_alloc(struct ibv_context *context, struct ibv_alloc_dm_attr *attr);
int dm_free(struct ibv_dm *dm);
struct ibv_mr *dm_register(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length, unsigned access);
