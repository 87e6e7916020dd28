/* Memory regions, memory windows and device memory. */
#pragma once

#include "transport/key.h"
#include "verbs/context.h"

struct region {
    struct ibv_mr ibv;
    struct object object;
    struct key *key;
    struct object *device_memory; /* that it lies in, or NULL */
};

/* The process's one table, made on first use; NULL with errno if there is no memory. Needs the control lock. */
struct key_table *region_keys(void);
/* A new entry in it, likewise. */
struct key *region_make_key(enum key_kind kind, const struct grant *grant);
void regions_after_fork(void);

/* As transport_ops.persist. */
bool region_persist(void *memory, uint64_t length);

/* Registers memory that is known to be ours. */
struct ibv_mr *region_create(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access);

int region_advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list,
                  uint32_t count);

/* window.c */
struct ibv_mw *window_alloc(struct ibv_pd *pd, enum ibv_mw_type type);
int window_dealloc(struct ibv_mw *mw);

/* device_memory.c */
struct ibv_dm *device_memory_alloc(struct ibv_context *context, struct ibv_alloc_dm_attr *attr);
int device_memory_free(struct ibv_dm *dm);
struct ibv_mr *device_memory_register(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length,
                                      unsigned access);
