/* Completion queues and completion channels. */
#pragma once

#include "os/lock.h"
#include "transport/qp.h"
#include "verbs/pd.h"

struct cq_entry {
    struct ibv_wc wc;
    struct send_queue *sq; /* whose slots polling this entry frees, or NULL */
    uint32_t released;
    bool solicited, has_source, has_late_bytes; /* only if the CQ is `observed` */
    uint64_t time;
};

struct engine_qp;

enum cq_arming { ARMED_NOT, ARMED_SOLICITED, ARMED_ANY };

struct cq {
    union {
        struct ibv_cq ibv;
        struct ibv_cq_ex extended;
    };

    /* Covers the ring and the notification. */
    struct lock lock;
    _Atomic uint32_t count; /* also read without the lock, to skip an empty queue */
    uint32_t first, mask, capacity;
    struct cq_entry *entries;
    struct purged_qps *purged; /* whose entries are still in the ring, or NULL */
    union {
        struct {
            uint8_t armed; /* enum cq_arming */
            bool overrun, timestamps;
            bool observed; /* by --check or --adapter */
        };
        uint32_t needs_care; /* any of those four */
    };
    bool ignores_overrun;
    uint8_t tx_queue;
    struct event_slot *event_slot; /* NULL, or as cq_events.h; the worker's lock is needed too to change it */
    _Atomic unsigned events_taken; /* stops counting once the CQ shares its state */

    /* These change under the control lock. */
    _Atomic unsigned shards; /* a mask of those that its QPs have been in; never empty */
    uint8_t vector, shard;
    bool has_shard;

    /* These count only if it is observed. */
    bool checked, notifies_on_arm;
    uint8_t error_completion, short_receive_status; /* as in the profile */
    uint32_t since_event;   /* how many entries have come since the last event, up to the capacity */
    struct list late_bytes; /* of the entries that have any, in their order */
    struct unpolled *unpolled;

    /* Held from ibv_start_poll to ibv_end_poll. */
    struct lock batch_lock;
    struct cq_entry current;

    struct object object;
    struct pd *parent;
    struct queue_memory memory;
    size_t charged; /* against RLIMIT_MEMLOCK */
    struct event_source async_events, completion_events;
};

struct channel {
    struct ibv_comp_channel ibv;
    struct object object;
    struct event_queue events;
    struct sleeper *sleeper; /* for --check, or NULL */
    _Atomic bool has_event_slots;
};

static inline struct cq *cq_of(struct ibv_cq *cq)
{
    return CONTAINER_OF(cq, struct cq, ibv);
}

static inline struct channel *channel_of(struct ibv_comp_channel *channel)
{
    return CONTAINER_OF(channel, struct channel, ibv);
}

/* cq.c */

struct ibv_cq_ex *cq_create_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);

/* cq_fields.c */

/* Gives the program an observed CQ's entry, as the adapter that is imitated would. */
void cq_fill_fields(const struct cq *cq, struct ibv_wc *wc, const struct cq_entry *entry);

/* cq_shards.c. These need the control lock, and a CQ may be NULL in the first two. */

unsigned cq_choose_shard(const struct cq *receive_cq, const struct cq *send_cq);
void cq_join_shard(struct cq *cq, unsigned shard);
void cq_leave_shards(struct cq *cq);

/* cq_purge.c */

/* Removes a QP's unpolled completions, as adapters do when it is reset or destroyed. `cq` may be NULL. */
void cq_purge(struct cq *cq, uint32_t qp_number);
/* Removes the entries of the purged QPs, and of one more unless that is 0. Needs the lock. */
NOINLINE void cq_sweep(struct cq *cq, uint32_t qp_number);

/* Takes the lock, and leaves only live entries in the ring. */
static inline void cq_lock(struct cq *cq)
{
    lock_take(&cq->lock);
    if (cq->purged)
        cq_sweep(cq, 0);
}

/* cq_poll.c */

/* For a locked QP. False if the queue has overrun. */
bool cq_push(struct cq *cq, const struct completion *completion, struct engine_qp *eqp);
int cq_poll(struct ibv_cq *ibv, int count, struct ibv_wc *wc);
int cq_request_notification(struct ibv_cq *ibv, int solicited_only);
/* If the queue is armed and not empty, raises its event now. */
void cq_notify_of_unpolled(struct cq *cq);
void cq_set_polling_operations(struct ibv_cq_ex *extended);
