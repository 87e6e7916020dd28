/*
 * The device as libibverbs presents it. Each device_NAME behaves as the manual page of ibv_NAME says, including how
 * it returns errors. Verbs that the headers inline are reached through the context's operation tables instead.
 */
#pragma once

#include <infiniband/verbs.h>

struct ibv_context *device_open(struct ibv_device *device);
int device_close(struct ibv_context *context);
int device_query(struct ibv_context *context, struct ibv_device_attr *attr);
/* Writes no more than `size` bytes, because the structure has grown over time. */
int device_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size);
int device_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid);
int device_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                        uint32_t flags, size_t entry_size);
ssize_t device_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t max_entries,
                               uint32_t flags, size_t entry_size);
int device_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey);
int device_get_async_event(struct ibv_context *context, struct ibv_async_event *event);
void device_ack_async_event(struct ibv_async_event *event);

struct ibv_pd *device_alloc_pd(struct ibv_context *context);
int device_dealloc_pd(struct ibv_pd *pd);
struct ibv_mr *device_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access);
int device_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address, size_t length, int access);
int device_dereg_mr(struct ibv_mr *mr);

struct ibv_comp_channel *device_create_comp_channel(struct ibv_context *context);
int device_destroy_comp_channel(struct ibv_comp_channel *channel);
struct ibv_cq *device_create_cq(struct ibv_context *context, int entries, void *cq_context,
                                struct ibv_comp_channel *channel, int vector);
int device_resize_cq(struct ibv_cq *cq, int entries);
int device_destroy_cq(struct ibv_cq *cq);
int device_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context);
void device_ack_cq_events(struct ibv_cq *cq, unsigned count);

struct ibv_srq *device_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init);
int device_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask);
int device_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr);
int device_destroy_srq(struct ibv_srq *srq);

struct ibv_qp *device_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init);
struct ibv_qp_ex *device_qp_to_qp_ex(struct ibv_qp *qp);
int device_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
int device_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init);
int device_destroy_qp(struct ibv_qp *qp);
int device_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);
int device_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);

struct ibv_ah *device_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr);
int device_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
                           struct ibv_ah_attr *attr);
int device_destroy_ah(struct ibv_ah *ah);

/* Sends the acknowledgements and packets that are being held back. For exit, _exit and exec. */
void device_flush(void);

/* Then sends the packets that an injected fault is delaying. */
void device_drain(void);

/* Says what was held back until exit. Returns the status to exit with, which --check=strict may have changed. */
int device_at_exit(int status);

/* Logs the counters of each device at level info. For the same occasions. */
void device_summarize(void);
