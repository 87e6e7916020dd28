/*
 * A queue pair's transport, free of I/O. The host feeds it work requests, packets and the time, and gets packets,
 * completions and events back through `transport_ops`. The host serialises all calls on one QP; qp_receive and
 * qp_expire must also be serialised across QPs that share a `struct congestion`.
 *
 * After any call the host lets the QP transmit (qp_probe, qp_respond, qp_request, qp_grant) and looks at qp_deadline.
 */
#pragma once

#include "transport/congestion.h"
#include "transport/counters.h"
#include "transport/extension.h"
#include "transport/queue.h"
#include "wire/packet.h"

enum { MAX_RD_ATOMIC = 16 };

struct completion {
    struct ibv_wc wc;
    struct send_queue *sq; /* of a send, or NULL */
    uint32_t released;     /* polling it frees that queue's slots before this index */
    uint32_t srq_number;   /* of an XRC receive */
    bool is_receive, solicited;
};

enum { EMIT_FAULT = -1 };

/* What the host knows of why no answer has come. Only the first of these spends a retry. */
enum silence_cause {
    SILENCE_UNEXPLAINED,
    SILENCE_UNREAD,   /* the peer is alive, and what was sent has yet to be read; so nothing is sent again */
    SILENCE_OVERFLOW, /* a socket on this host has been dropping packets, where an adapter would have paused the link */
};

struct transport_ops {
    /*
     * Sends a run whose payload is in `payload`, and returns how many of its packets were taken. Fewer than all
     * means that the link is full. EMIT_FAULT means that the payload could not be read.
     */
    int (*emit)(struct qp *qp, const struct path *path, const struct packet *run, const struct span *payload);
    /* False if the completion queue has overrun. */
    bool (*complete)(struct qp *qp, const struct completion *completion);
    void (*raise)(struct qp *qp, enum ibv_event_type event);
    void (*count)(struct qp *qp, enum counter counter, uint32_t amount);

    /* `qp->why` has just put the QP in an error state. Either argument may be NULL. */
    void (*failed)(struct qp *qp, const struct send_wqe *request, const struct packet *packet);
    /* A packet was dropped or held off, for the reason in `why`; the QP goes on. */
    void (*dropped)(struct qp *qp, const struct diagnosis *why, const struct path *path, const struct packet *packet);

    /* For a QP with an SRQ, or an XRC target, for which `srq_number` counts. */
    bool (*take_shared_receive)(struct qp *qp, uint32_t srq_number, struct receive_wqe *out);
    /* The protection domain of that SRQ, or 0 if the QP may not use it. */
    uint32_t (*shared_domain)(struct qp *qp, uint32_t srq_number);

    /*
     * The message that ends at `psn` is in place, and the program may end as soon as it sees that. So its ACK, which is
     * `extension_ack` or else a plain one, must outlive the process. The operation may be NULL.
     */
    void (*record_ack)(struct qp *qp, uint32_t psn, const struct packet *extension_ack);

    enum silence_cause (*explain_silence)(struct qp *qp);
    /* The QP has moved to its alternate path. */
    void (*migrated)(struct qp *qp);
    /* Writes file-backed memory to its file. */
    bool (*persist)(void *memory, uint64_t length);
};

/*
 * PSNs here count on past 2^24. Packets before `unacknowledged` are done with, `next` is the next to be sent or resent,
 * those before `highest` have been sent at least once, and those before `assigned` belong to WQEs that have begun.
 */
struct requester {
    uint64_t unacknowledged, next, highest, assigned;
    uint64_t run_end; /* past `next` if the link took only part of the last run */

    /* Where each outstanding READ, atomic or the like ends. A large READ goes out as several. */
    uint64_t rd_atomic_ends[MAX_RD_ATOMIC];
    uint32_t rd_atomic_oldest, rd_atomic_next;

    /* Credits, in messages that take a receive. */
    uint32_t receives_begun, receives_acknowledged, receive_limit;
    bool counts_credits;

    /* The congestion window is charged for the packets from `charged_from` to `next`. */
    uint64_t charged_from;
    int64_t charged;
    uint64_t timed_psn, timed_at; /* the packet whose round trip is being measured; `timed_at` is 0 if none */
    unsigned timed_flaws;

    uint64_t answered_at;                /* when any response last came */
    uint64_t heard_at;                   /* when the wait for progress began */
    uint64_t silent_since;               /* the same, but for the time that was spent behind other traffic */
    uint64_t retry_at, probe_at, rnr_at; /* deadlines are NEVER while they do not run */
    uint64_t prompt_until;               /* an answer before then is most likely to the last probe */
    uint64_t probe_end;                  /* of the outstanding probe, or 0 */
    uint64_t last_beyond_gap;            /* the newest response seen beyond a gap */
    uint64_t placed_ahead;  /* bit i: the oldest READ's packet i places past `unacknowledged` is in place */
    uint64_t repair_end;    /* of the part of that READ which was last requested again */
    uint32_t unmatched_psn; /* of a response about nothing that we sent */
    uint64_t attempt_at;    /* of the newest probe that `attempts` counts. Sending and ACKs need not reset either */
    uint64_t exhausted_at;  /* when `retries` passed retry_cnt */
    uint8_t retries, rnr_retries, probes, attempts;
    bool probed_read_tail; /* the last probe was for several packets of a READ whose response had begun */
    bool was_overtaken;    /* at the last probe, a later request of another QP had been answered */
    bool rewound;          /* `next` has gone back, and nothing has been acknowledged since */
    bool one_packet;       /* after an RNR NAK, only one packet may be in flight */
    bool silent;           /* it has given back its part of the window, and takes no more until it is answered */
    bool attempted;        /* something that draws a response has left since the retry timer started */
    bool probe_reserved;   /* `probe_at` is its place among the peer's probes */
    bool probe_due, saw_unmatched;
    bool is_disturbed;    /* a timer has expired or the QP has gone back, since the last progress */
    bool timers_deferred; /* `probe_at` only says when they start (predicted.h) */

    struct {
        uint64_t empty_read_end; /* of the newest READ of no bytes */
        bool ruled_out;
    } rxe; /* for rxe.h */
};

/* What the responder keeps of a READ, an atomic, an ATOMIC WRITE or a FLUSH, to send or repeat its response. */
struct responder_resource {
    uint64_t address; /* or an atomic's result */
    uint32_t rkey, length, pd;
    uint32_t psn, packets, msn;
    /* The response being sent, which for a duplicate READ may be any part of the whole. It ends `end` bytes in. */
    uint32_t first_packet, next_packet, end_packet, end;
    uint8_t operation;
    bool repeated;
};

struct responder {
    uint32_t expected_psn, msn;
    uint32_t acknowledged_psn; /* of the newest SEND or WRITE packet */
    bool started, established;

    /* The message in progress. */
    uint8_t operation; /* OPERATION_UNKNOWN between messages */
    uint32_t placed, pd, srq_number;
    struct {
        uint64_t address;
        uint32_t rkey, length;
    } target;
    bool has_receive; /* `receive`, the current one, has left its queue and not yet completed */

    uint32_t acks_owed; /* requests that asked for one since the last was sent */
    uint8_t nak_owed;   /* a syndrome, or 0 */
    uint32_t nak_psn;
    bool awaiting_resend; /* the gap has had its NAK */
    bool cnp_owed, becn_owed;
    uint64_t cnp_at;
    uint64_t unacknowledged_since; /* when the first packet since the last AckReq came, or 0 */

    uint32_t resources_next, resources_unsent; /* the newest MAX_RD_ATOMIC are kept */
    struct responder_resource resources[MAX_RD_ATOMIC];
    struct receive_wqe receive;
};

struct qp {
    /* Set by the host before qp_reset. */
    const struct transport_ops *ops;
    struct key_table *keys;
    uint32_t number, pd;
    enum ibv_qp_type type;
    uint32_t max_message_size; /* for sends; 0 stands for MAX_MESSAGE_SIZE */
    bool signal_all, shares_receives;
    struct send_queue sq;
    struct receive_queue rq;
    /* Set by the host for a reliable QP before it reaches RTS; change it only through qp_set_congestion. */
    struct congestion *congestion;

    enum ibv_qp_state state;
    uint8_t service;
    uint32_t mtu; /* in bytes; the host sets a UD QP's */
    struct path path, alternate_path;
    struct ibv_qp_attr attr;
    struct requester requester;
    struct responder responder;
    struct extension extension;
    struct key_cache send_key, receive_key; /* for predicted.h */
    struct diagnosis why;
};

/* Also initialises a new QP. Work is discarded without completions. */
void qp_reset(struct qp *qp);

void qp_set_congestion(struct qp *qp, struct congestion *congestion);

/* Why a modification is refused. `attributes` is a mask of those at fault, or 0 if the transition itself is. */
struct modify_refusal {
    enum { REFUSED_TRANSITION, REFUSED_MISSING, REFUSED_EXTRA, REFUSED_VALUE } reason;
    int attributes;
};

/* Checks the transition, the mask and the values that do not depend on the device. */
bool qp_may_modify(const struct qp *qp, const struct ibv_qp_attr *attr, int mask, struct modify_refusal *refusal);

/* Applies what qp_may_modify has allowed. The paths stand for the address vectors, and are read if those are set. */
void qp_modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask, const struct path *path,
               const struct path *alternate_path);

void qp_query(const struct qp *qp, struct ibv_qp_attr *attr);

const char *state_name(enum ibv_qp_state state);

/* Fails the QP from outside, as a catastrophic error does. */
__attribute__((cold, noinline)) void qp_fail(struct qp *qp, enum cause cause);

/* Answers the request that a reliable QP expects next with an RNR NAK, as if no receive were posted. */
void qp_hold_off(struct qp *qp);

/* Whether the state allows posting at all. */
bool qp_accepts_sends(const struct qp *qp);
bool qp_supports(const struct qp *qp, unsigned wr_opcode);

/* Posts the first `count` of send_queue_vacancy's slots, which the host has filled. */
void qp_post_sends(struct qp *qp, uint32_t count);
/* Must follow qp_post_sends, unless header prediction has sent them all. */
void qp_flush_if_failed(struct qp *qp);

/* Returns 0 or an errno. */
int qp_post_receive(struct qp *qp, const struct ibv_recv_wr *wr);

/* The same for one element, on an RC QP. False if it has left the request to qp_post_receive. */
static inline bool qp_post_plain_receive(struct qp *qp, const struct ibv_recv_wr *wr)
{
    struct receive_queue *queue = &qp->rq;

    /* A QP with an SRQ has a queue of no entries. */
    if (qp->state == IBV_QPS_RESET || qp->state == IBV_QPS_ERR || !queue->ring.max_sge ||
        receive_queue_count(queue) + qp->responder.has_receive >= queue->ring.max_wr)
        return false;
    struct receive_wqe *wqe = ring_entry(&queue->ring, queue->posted++);
    wqe->wr_id = wr->wr_id;
    wqe->length = MIN(wr->sg_list->length, MAX_MESSAGE_SIZE);
    wqe->sge_count = 1;
    wqe->sges[0] = *wr->sg_list;
    return true;
}

/* Takes a packet or run that has passed its ICRC. With `known_opcode` false, only its BTH has been decoded. */
void qp_receive(struct qp *qp, const struct path *path, struct packet *packet, bool known_opcode, uint64_t now);

/* Sends owed responses and NAKs, and an owed ACK if `acknowledge` is set. One call sends a bounded amount. */
enum transmit_result qp_respond(struct qp *qp, bool acknowledge);

/* Sends requests. One call sends a bounded amount. */
enum transmit_result qp_request(struct qp *qp, uint64_t now);

/* Sends a probe if one is due. A probe does not wait its turn for the window. */
enum transmit_result qp_probe(struct qp *qp);

/*
 * Sends the extension's grants: always for data that was lost, and with `may_spend` one more out of its budget.
 * Call it after a batch of packets rather than after each, so that mild reordering is not taken for loss.
 */
enum transmit_result qp_grant(struct qp *qp, bool may_spend, uint64_t now);

static inline bool qp_has_grants(const struct qp *qp)
{
    return qp->extension.owes_grants;
}

/* Whether qp_respond has more than a plain ACK to send. */
static inline bool qp_owes_response(const struct qp *qp)
{
    return qp->responder.resources_unsent || qp->responder.nak_owed || qp->responder.cnp_owed ||
           qp->extension.owes_data;
}

static inline bool qp_has_requests(const struct qp *qp)
{
    return qp->sq.cursor != qp->sq.posted;
}

/* When qp_expire must next be called, or NEVER. Calling early does no harm. */
static inline uint64_t qp_deadline(const struct qp *qp)
{
    return MIN(MIN(qp->requester.rnr_at, qp->extension.deadline), MIN(qp->requester.probe_at, qp->requester.retry_at));
}

void qp_expire(struct qp *qp, uint64_t now);
