/* A QP as the program and the engine see it, around its transport. */
#pragma once

#include "diag/qp.h"
#include "verbs/qp_profile.h"
#include "verbs/srq.h"

/* ibv_qp_ex as newer headers have it. */
struct qp_builders {
    struct ibv_qp_ex known;
    void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, size_t length, uint8_t type, uint8_t level);
    void *yet_newer[8];
};

struct verbs_qp {
    union {
        struct ibv_qp ibv;
        struct qp_builders builders;
    };
    struct device *device;
    struct cq *send_cq, *receive_cq;
    struct srq *srq;
    struct xrcd *xrcd;
    struct placement *placement; /* NULL unless the adapter that is imitated delays or reorders bytes */
    bool observed;               /* by --log trace, --check or --adapter */
    _Atomic bool warned_full;

    bool inherited; /* from a parent process, whose QP it still is */

    struct diag_qp diag;
    struct engine_qp engine;

    /* Held from ibv_wr_start to ibv_wr_complete. */
    struct {
        pthread_mutex_t lock;
        uint64_t enabled;
        bool extended;
        struct send_wqe *wqe;
        uint32_t count;
        int error;
    } building;

    /* The control lock covers the rest. */
    struct object object;
    struct read_depths read_depths; /* changed with the QP's lock too */
    size_t pinned_bytes;
    bool creator_closed; /* destroyed by its creator, but still open elsewhere */
    struct queue_memory send_memory, receive_memory;
    struct event_source async_events;
};

static inline struct verbs_qp *verbs_qp_of(struct ibv_qp *qp)
{
    return CONTAINER_OF(qp, struct verbs_qp, ibv);
}

static inline struct verbs_qp *verbs_qp_around(struct qp *qp)
{
    return CONTAINER_OF(qp, struct verbs_qp, engine.qp);
}

/* qp.c */

struct ibv_qp *verbs_qp_create_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init);
struct ibv_qp *verbs_qp_open(struct ibv_context *context, struct ibv_qp_open_attr *attr);
/* The QP behind a handle from either of those. */
struct verbs_qp *verbs_qp_resolve(struct ibv_qp *qp);
/* The QP with this number, or NULL. Needs the control lock or the worker's. */
struct verbs_qp *verbs_qp_find(uint32_t number);
uint64_t verbs_qp_counter(struct verbs_qp *vqp, enum counter counter);

/* qp_ops.c */

extern const struct transport_ops verbs_qp_ops;
enum receive_supply verbs_qp_receive_supply(struct engine_qp *eqp);
void verbs_qp_report(struct worker *worker, const struct engine_event *event);

/* post.c */

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
int post_bind(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind);

/* Posts the first `count` requests that have been filled in on a locked QP, and unlocks it. */
void verbs_qp_post_and_unlock(struct verbs_qp *vqp, uint32_t count);

/* The steps of filling a request, for both ways of posting. Each int is 0 or an errno that has been explained. */
int wqe_start(struct verbs_qp *vqp, uint32_t ahead, unsigned opcode, struct send_wqe **wqe);
int wqe_set_list(struct verbs_qp *vqp, struct send_wqe *wqe, const struct ibv_sge *list, size_t count);
int wqe_add_inline(struct verbs_qp *vqp, struct send_wqe *wqe, const void *data, size_t length);
int wqe_set_destination(struct verbs_qp *vqp, struct send_wqe *wqe, struct ibv_ah *ah, uint32_t qp_number,
                        uint32_t qkey);
int wqe_set_bind(struct send_wqe *wqe, const struct ibv_mw *mw, enum ibv_mw_type type, uint32_t rkey,
                 const struct ibv_mw_bind_info *info);
int wqe_check_state(struct verbs_qp *vqp);

/* builder.c */

/* Whether a QP of this kind has all of the ibv_qp_create_send_ops_flags. */
bool builders_supported(const struct qp *qp, uint64_t operations);
void builders_install(struct qp_builders *builders);
