/* A QP as the program and the engine see it, around its transport. */
#pragma once

#include "diag/trouble.h"
#include "link/link.h"
#include "verbs/srq.h"

struct checks;
struct peer;

/* ibv_qp_ex as newer headers have it. */
struct qp_builders {
    struct ibv_qp_ex known;
    void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, size_t length, uint8_t type, uint8_t level);
    void *yet_newer[8];
};

enum wait_kind { WAIT_TO_RESPOND, WAIT_TO_REQUEST, WAIT_TO_GRANT, WAIT_KINDS };

/* Where QPs queue for one peer's link and window. */
struct waiting_room {
    struct list queues[WAIT_KINDS];
    _Atomic unsigned lengths[WAIT_KINDS]; /* also read without the lock, so that a newcomer does not jump the queue */
    struct list_node node;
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
    bool observed; /* by --log trace or --check */
    struct checks *checks;
    _Atomic bool told_full;

    /* Covers everything down to the next comment. */
    struct lock lock;
    struct link_route route; /* for UD, that of the last packet */
    struct peer *peer, *alternate_peer;
    uint64_t armed_for; /* the timers hold the QP for this time or earlier; NEVER if they do not */
    bool waiting[WAIT_KINDS];
    /* An ACK may wait for a reply to carry it, as long as the program keeps replying. */
    struct {
        bool posted;
        uint8_t skips, penalty;
    } replies;
    bool inherited; /* from a parent process, whose QP it still is */
    uint64_t counters[COUNTER_COUNT];
    struct qp qp;
    struct trouble trouble;

    /* The engine's lock covers these. */
    struct table_node number;
    struct list_node attention;
    uint64_t ack_waits_since; /* 0 unless an ACK has been left for a reply to carry */
    uint64_t holding_since;

    /* The backlog's lock and the timers' lock cover these. */
    struct waiting_room *room, own_room; /* a QP without a peer waits alone */
    struct list_node wait_nodes[WAIT_KINDS];
    uint32_t timer_index;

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
    unsigned groups;
    bool abandoned; /* destroyed by its creator, but still open elsewhere */
    struct queue_memory send_memory, receive_memory;
    struct event_source async_events;
};

static inline struct verbs_qp *verbs_qp_of(struct ibv_qp *qp)
{
    return CONTAINER_OF(qp, struct verbs_qp, ibv);
}

static inline struct verbs_qp *verbs_qp_around(struct qp *qp)
{
    return CONTAINER_OF(qp, struct verbs_qp, qp);
}

/* queue_pair.c */

struct ibv_qp *verbs_qp_create_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init);
struct ibv_qp *verbs_qp_open(struct ibv_context *context, struct ibv_qp_open_attr *attr);
/* The QP behind a handle from either of those. */
struct verbs_qp *verbs_qp_resolve(struct ibv_qp *qp);
uint64_t verbs_qp_counter(struct verbs_qp *vqp, enum counter counter);

/* host.c */

extern const struct transport_ops verbs_qp_ops;

/* post.c */

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
int post_bind(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind);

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
