/* The verbs set-up that every test program needs. Any failure ends the program. */
#pragma once

#include <infiniband/verbs.h>

#include "check.h"

enum {
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS,
    TEST_QKEY = 0x11223344,
    GRH_BYTES = 40,
};

/* The first device, with a protection domain. */
struct adapter {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_port_attr port;
    union ibv_gid gid;
    int gid_index;
    uint8_t timeout; /* for qp_attributes: 14, or what QP_TIMEOUT says */
};

struct adapter adapter_open(int gid_index);
void adapter_close(struct adapter *adapter);

/* Registers fresh zeroed memory; region_free undoes both. */
struct ibv_mr *region_new(struct ibv_pd *pd, size_t size, unsigned access);
void region_free(struct ibv_mr *mr);

static inline struct ibv_sge region_sge(const struct ibv_mr *mr, size_t offset, size_t length)
{
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, length, mr->lkey};
}

static inline uint8_t *region_at(const struct ibv_mr *mr, size_t offset)
{
    return (uint8_t *)mr->addr + offset;
}

/* A QP in RESET with four SGEs and 64 inline bytes, whose queues both hold `depth` requests. */
struct ibv_qp *qp_new(struct ibv_pd *pd, enum ibv_qp_type type, struct ibv_cq *cq, unsigned depth);

/* The same for RC, with the ibv_wr_* calls for `operations`. */
struct ibv_qp *builder_qp_new(struct ibv_pd *pd, struct ibv_cq *cq, unsigned depth, uint64_t operations);

/* `fd` is the domain's file, or -1 for a private domain. */
struct ibv_xrcd *xrcd_open(struct ibv_context *context, int fd, int flags);
struct ibv_qp *xrc_target_new(struct ibv_xrcd *xrcd);

/* What one end tells the other. */
struct qp_address {
    union ibv_gid gid;
    uint32_t qpn, psn;
    uint64_t lid; /* wide, so that no padding is sent */
};

/* The first PSN lies just before the wrap, so that every test crosses it. */
struct qp_address qp_address(const struct adapter *adapter, const struct ibv_qp *qp);

struct ibv_ah_attr address_vector(const struct adapter *adapter, const struct qp_address *peer);

/* Every attribute that a connection to `peer` needs. Change what a test is about, then call qp_raise. */
struct ibv_qp_attr qp_attributes(const struct adapter *adapter, const struct ibv_qp *qp, const struct qp_address *peer);

/* The attributes that the step up to INIT, RTR or RTS requires. */
int qp_required_mask(enum ibv_qp_type type, enum ibv_qp_state state);

/* Takes a QP from its present state, step by step, up to `state`. */
void qp_raise(struct ibv_qp *qp, struct ibv_qp_attr attributes, enum ibv_qp_state state);

/* RESET to RTS with the default attributes. */
void qp_connect(const struct adapter *adapter, struct ibv_qp *qp, const struct qp_address *peer);

/* A new RC QP that is connected to itself, with a CQ of its own. */
struct ibv_qp *looped_qp_new(const struct adapter *adapter);

enum ibv_qp_state qp_state(struct ibv_qp *qp);

/* For the transitions that take no attribute. */
void qp_move(struct ibv_qp *qp, enum ibv_qp_state state);

/* These return what the verb does. */
int post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge);
int post_srq_receive(struct ibv_srq *srq, uint64_t id, struct ibv_sge sge);
int post_request(struct ibv_qp *qp, struct ibv_send_wr request);

/* A signalled request. `sge` must outlive it; `address` and `rkey` are ignored by a SEND. */
struct ibv_send_wr make_request(enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge *sge, uint64_t address,
                                uint32_t rkey);

/* Posts a signalled bind with id 0 for either type of window, whose `rkey` becomes the new key. */
int window_bind(struct ibv_qp *qp, struct ibv_mw *window, struct ibv_mw_bind_info range);

/* Polls for the next completion, whatever its status. */
struct ibv_wc next_completion(struct ibv_cq *cq);
struct ibv_wc completion_within(struct ibv_cq *cq, double seconds);

struct ibv_wc expect_completion_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
                                   enum ibv_wc_status status);

/* Evaluates to the next completion, which must have this id and status. */
#define EXPECT_COMPLETION(cq, id, status) expect_completion_at(__FILE__, __LINE__, cq, id, status)

/* Whether polling finds nothing for this long. */
bool stays_empty(struct ibv_cq *cq, double seconds);

/* Waits for the next completion event, acknowledges it and returns its CQ. */
struct ibv_cq *next_cq_event(struct ibv_comp_channel *channel);

/* Whether the descriptor becomes readable in time. */
bool readable_within(int fd, int milliseconds);

/* Waits for the next asynchronous event, and acknowledges it. */
struct ibv_async_event next_event(struct ibv_context *context);
