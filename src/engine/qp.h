/* A QP as a worker drives it: the transport, with its lock, its route and its places in the worker's queues. */
#pragma once

#include "base/heap.h"
#include "base/table.h"
#include "engine/wait_queues.h"
#include "link/link.h"
#include "os/lock.h"

struct caller;
struct peer;
struct shard;
struct worker;

/* See hold.h. */
struct held_packets {
    struct list packets;
    struct list_node node; /* in the worker's `holders` */
    size_t bytes;
    uint64_t since; /* when the QP ran out of receives; 0 once it has had one again */
    bool paused;
};

struct engine_qp {
    struct worker *worker;
    struct port *port;
    struct shard *shard;

    /* Covers everything down to the next comment. */
    struct lock lock;
    struct link_route route; /* for UD, that of the last packet */
    struct peer *peer, *alternate_peer;
    uint64_t armed_for;       /* the timers hold the QP for this time or earlier; NEVER if they do not */
    uint64_t timers_start_at; /* while it equals `armed_for`, that is soon enough for deferred timers to start */
    bool predicts, sends_to_shm, peer_is_own_worker;
    uint8_t mtu_and_format;            /* that its short packets must have */
    uint64_t admitted_source;          /* the id of one that has its peer's addresses, or 0 */
    bool offers_events;                /* the next packet's sender is to be offered these */
    struct event_slot *event_slots[2]; /* as link_offer_events takes them */
    bool has_been_reset;
    bool waiting[WAIT_KINDS];
    bool has_cut_run; /* it counts in its queues' `cut_runs` */
    struct {
        bool posted; /* since the last ACK was deferred or sent */
        uint8_t skips, penalty;
    } replies;
    uint32_t write_turns;
    uint64_t counters[COUNTER_COUNT];
    struct qp qp;

    /* The shard's lock covers these. */
    struct list_node ready;
    uint64_t ack_deferred_at; /* 0 unless an ACK has been left for a reply to carry */

    /* The worker's lock covers these. */
    struct table_node by_number;
    struct list_node in_worker;
    unsigned groups; /* multicast groups that it is attached to */
    struct held_packets held;
    struct {
        struct list_node node;
        uint32_t psn;
    } last_ack;

    /* The scheduler's lock covers these. */
    struct wait_queues *queues, own_queues; /* a QP without a peer waits alone */
    struct list_node wait_nodes[WAIT_KINDS];

    struct heap_node timer; /* the timers' lock covers it */
};

static inline struct engine_qp *engine_qp_of(struct qp *qp)
{
    return CONTAINER_OF(qp, struct engine_qp, qp);
}

/*
 * Numbers a QP whose transport has been set up, and whose `port` is set. It joins this shard if that has room. Returns
 * 0 or an errno. Takes the worker's lock.
 */
int engine_qp_add(struct engine_qp *eqp, struct worker *worker, unsigned shard);

/* Sends what the QP owes. Afterwards no thread touches it or its buffers. Takes both locks. */
void engine_qp_remove(struct engine_qp *eqp);

/*
 * An adapter takes a packet as it arrives, in the state that the QP then has. So before some changes of state, all that
 * has reached this host must be taken. The first says whether this is one, and the second does it. Both take their own
 * locks, and neither waits for a peer.
 */
bool engine_qp_must_drain(struct engine_qp *eqp, enum ibv_qp_state to);
void engine_qp_drain(struct engine_qp *eqp);

/* These need the worker's lock and the QP's. */

/*
 * The first half of a modification, which changes nothing if it fails. Either path may be NULL, and has been prepared
 * if not. Returns 0, ENOMEM, or EADDRNOTAVAIL if no link has a path's source.
 */
int engine_qp_set_peers(struct engine_qp *eqp, const struct path *path, const struct path *alternate, uint32_t dest_qp);

/* The second half, as qp_modify. */
void engine_qp_modify(struct engine_qp *eqp, const struct ibv_qp_attr *attr, int mask, const struct path *path,
                      const struct path *alternate);

/* Lets the QP send all that it can. */
void engine_qp_transmit(struct engine_qp *eqp, uint64_t now);

/* A locked QP's completion has raised an event that its peer could have announced. Needs no other lock. */
void engine_qp_offer_events(struct engine_qp *eqp, struct event_slot *slot, bool is_receive);

/* Posts the requests that have been filled in on a locked QP, sends them and unlocks it. Needs no other lock. */
void engine_qp_post_and_unlock(struct engine_qp *eqp, uint32_t count, struct caller *caller);

/* The engine's part of a QP's transport_ops. The QP's owner supplies the rest: completions, events and SRQs. */
#define ENGINE_TRANSPORT_OPS                                                                                           \
    .emit = engine_qp_emit, .count = engine_qp_count, .failed = engine_qp_failed, .dropped = engine_qp_dropped,        \
    .explain_silence = engine_qp_explain_silence, .migrated = engine_qp_migrated, .record_ack = engine_qp_record_ack

int engine_qp_emit(struct qp *qp, const struct path *path, const struct packet *run, const struct span *payload);
void engine_qp_count(struct qp *qp, enum counter counter, uint32_t amount);
void engine_qp_failed(struct qp *qp, const struct send_wqe *request, const struct packet *packet);
void engine_qp_dropped(struct qp *qp, const struct diagnosis *why, const struct path *path,
                       const struct packet *packet);
enum silence_cause engine_qp_explain_silence(struct qp *qp);
void engine_qp_migrated(struct qp *qp);
void engine_qp_record_ack(struct qp *qp, uint32_t psn, const struct packet *extension_ack);
