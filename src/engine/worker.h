/*
 * A worker drives a set of QPs over its links. It is one slot of the fabric, and owns all of the engine's state.
 *
 * A thread that posts sends for itself, under its QP's lock alone. A thread that polls takes its shard's
 * packets, and runs a round if there is more to do and it can get the worker's lock. That lock is the right to receive;
 * QPs and peers come and go only under it. The background thread runs rounds for a program that makes no calls.
 */
#pragma once

#include "engine/event.h"
#include "engine/idle.h"
#include "engine/shard.h"
#include "transport/tid/tid.h"

enum receive_supply {
    RECEIVE_POSTED,
    RECEIVE_EXPECTED, /* none is posted, but the program has completions still to poll */
    RECEIVE_MISSING,
};

/* What a worker is given besides its links. The simulator has a table of its own. */
struct worker_ops {
    /* Nanoseconds on a monotonic clock. The second may be a microsecond old, and is cheaper. */
    uint64_t (*now)(struct worker *worker);
    uint64_t (*recent)(struct worker *worker);
    /* Ends the background thread's sleep, or else its next one. Any thread may call it. */
    void (*wake)(struct worker *worker);
    /* A polling thread gives up its core. A nap lasts while `background.someone_naps` is set, and at most `length`. */
    void (*yield)(struct worker *worker);
    void (*nap)(struct worker *worker, uint64_t length);

    /* For a UC or UD QP, under its lock. */
    enum receive_supply (*receive_supply)(struct engine_qp *eqp);
    void (*report)(struct worker *worker, const struct engine_event *event);
};

struct worker_config {
    uint8_t slot;
    enum link_format format;
    bool extensions;
    bool predicts; /* nothing watches the packets that header prediction would take past the links' receiver */
    uint64_t number_secret, tid_secret;
};

struct timers {
    struct lock lock;
    struct heap heap;
    _Atomic uint64_t earliest; /* also read without the lock */
};

/*
 * What passes between the program's threads and the background thread; struct poll_state is a copy of most of it. Where
 * no order is given, a stale value costs only time.
 */
struct background {
    /*
     * When the background thread will next run by itself; 0 while it is awake. It stores this and then looks for work,
     * while others leave work and then load this, all sequentially consistent, so that one always sees the other.
     */
    _Alignas(64) _Atomic uint64_t wakes_at;
    _Atomic bool work_pending; /* there is work that no timer or packet will announce */
    _Atomic bool standing_by;  /* changes only under the worker's lock */
    _Atomic bool posted, took_event;
    _Atomic unsigned hits, hits_needed;
    _Atomic uint64_t batches_banned_until;
    _Atomic uint64_t last_batch;   /* when the latest batch that a post left behind was begun */
    _Atomic uint32_t someone_naps; /* a futex; a wake-up that is missed costs one nap */

    _Alignas(64) struct idle_state idle; /* the background thread's own */
};

struct worker {
    const struct worker_ops *ops;
    struct worker_config config; /* `slot` is 0 until worker_configure */
    struct links links;

    struct shard shards[SHARDS];
    /* These change seldom while only shards are polled. */
    _Atomic unsigned shards_in_use; /* a mask, which has the first and grows only under the lock */
    /* Threads that take a lock over and over give way to these, which would otherwise never find it free. */
    _Atomic unsigned lock_waiters;
    _Atomic unsigned shards_awaiting_write;       /* write_turns.h */
    _Atomic bool needs_rounds;                    /* polling a shard is not enough */
    const struct caller *_Atomic pollers[SHARDS]; /* who has been polling each, or NULL; only compared */

    /* The lock covers these. */
    _Alignas(128) struct round round; /* the one in progress */
    unsigned first_shard;             /* to have its scheduler run in the next */
    struct list holders;              /* QPs whose packets wait for a receive */
    size_t held_bytes;
    struct list last_acks; /* QPs that have yet to be given one (last_ack.h) */
    struct list all_qps;
    struct table qps, peers;
    struct list groups;
    unsigned group_count;
    struct tid_context tid; /* but posting threads charge its budget, which is atomic */
    uint32_t qps_made;

    _Alignas(64) struct scheduler scheduler; /* for the peers over UDP, which all shards share */
    struct queue_delay queue_delay;
    struct timers timers;
    struct background background;
};

/* What the engine remembers about one of the program's threads. Zero to begin with. */
struct caller {
    struct idle_state idle;
    uint64_t last_post, batch_started;
    unsigned posts_in_burst, short_polls;
    unsigned wait_skips, wait_penalty; /* of waits for a WRITE */
    bool wants_round;
};

/* worker.c */

/* Leaves it with no links, which are then added to `worker->links`. */
void worker_init(struct worker *worker, const struct worker_ops *ops);

/* Comes before the first QP. Needs the lock. */
void worker_configure(struct worker *worker, const struct worker_config *config);

/* A child's worker is as after worker_init, except that it keeps the faults. It has forgotten its QPs. */
void worker_before_fork(struct worker *worker);
void worker_after_fork(struct worker *worker, bool in_child);

#ifndef NDEBUG
bool worker_is_locked(const struct worker *worker);
#endif

void worker_lock(struct worker *worker);
/* Gives up at `limit`, a real time. */
bool worker_lock_until(struct worker *worker, const struct timespec *limit);
/* These two let those who are already waiting go first. */
bool worker_try_lock(struct worker *worker);
void worker_lock_last(struct worker *worker);
void worker_release(struct worker *worker);
/* Also sends what was batched meanwhile, and sees that QPs which were held up are looked at. */
void worker_unlock(struct worker *worker);
/* The same, after a change to the set of sockets. */
void worker_unlock_and_wake(struct worker *worker);

/* Needs the lock. Returns the shard for a new QP, which is the first if the one that is wanted has too many. */
struct shard *worker_use_shard(struct worker *worker, unsigned wanted);

/* Whether a QP waits its turn to send: in the schedulers of these shards, or in any of the worker's. */
bool shards_have_waiting_qps(const struct worker *worker, unsigned shards);
bool worker_has_waiting_qps(const struct worker *worker);

/* Whether senders on this host may wake the program themselves. */
bool worker_may_share_events(const struct worker *worker);

/* Needs a shard's lock, or the control lock under which the owner adds and removes QPs. */
struct engine_qp *worker_find_qp(struct worker *worker, uint32_t number);

/* For a path that is about to be used. `scope` is its interface. Needs the control lock and the worker's. */
void worker_prepare_path(struct worker *worker, const struct path *path, unsigned scope);

static inline uint64_t worker_now(struct worker *worker)
{
    return worker->ops->now(worker);
}

static inline struct worker *worker_of(struct links *links)
{
    return CONTAINER_OF(links, struct worker, links);
}

/* receive.c */

/* The links' receiver. */
void worker_receive(struct links *links, struct arrival *arrival, uint64_t now);

/* The same under one shard's lock. False if the packet needs the worker's, and has been left alone. */
bool shard_receive(struct links *links, struct arrival *arrival, uint64_t now);

/* Gives a packet to a locked QP, without holding it. */
void receive_locked(struct engine_qp *eqp, struct arrival *arrival, uint64_t now);

/* round.c */

/* Needs the lock. An ACK may wait `ack_delay` for a reply; with more than 0, somebody must be sure to run another
 * round. */
struct round worker_run(struct worker *worker, uint64_t now, uint64_t ack_delay);

/* The same for one shard, whose lock it needs, on shared memory and with no timers. Sets `needs_worker` if it left a
 * packet. */
struct round shard_run(struct worker *worker, unsigned index, uint64_t ack_delay, bool *needs_worker);

/* Needs the lock. A round that takes every packet which had reached this host, or lay in a batch, before the call. */
void worker_drain(struct worker *worker);

/* Sends deferred ACKs and batched packets. It may have interrupted a lock's holder, so it gives up at `limit`. */
void worker_flush(struct worker *worker, const struct timespec *limit);

/* post.c, which also has engine_qp_post_and_unlock */

/* Ends this thread's burst, and sends the batch that it has left behind if that has waited long enough. */
void worker_flush_old_batch(struct worker *worker, struct caller *caller);

/* poll.c */

/*
 * A poll of a completion queue with this count, whose QPs are in this mask of shards: makes progress if it is empty,
 * and returns whether it is not. This and the next need signals to be deferred.
 */
bool worker_poll(struct worker *worker, unsigned shards, const _Atomic uint32_t *completions, struct caller *caller);

/* Takes the packets that a sender has left to the program, unless another thread is taking them. */
void worker_catch_up(struct worker *worker);

/* The program may be about to wait for a completion event. */
void worker_expect_sleep(struct worker *worker, struct caller *caller);
