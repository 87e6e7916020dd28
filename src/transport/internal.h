/* What the transport's own files share. */
#pragma once

#include <assert.h>

#include "transport/qp.h"
#include "wire/aeth.h"

/* What a QP sends before the next QP's turn: little enough to be fair, and enough to fill a few GSO batches. */
enum { TURN_BYTES = 256 << 10 };

static inline bool qp_is_reliable(const struct qp *qp)
{
    return qp->service == SERVICE_RC || qp->service == SERVICE_XRC;
}

static inline uint32_t qp_packets(const struct qp *qp, uint32_t length)
{
    return length <= qp->mtu ? 1 : ((length - 1) >> __builtin_ctz(qp->mtu)) + 1;
}

/* What a packet costs in the peer's socket, where a small one still takes a buffer. */
static inline uint32_t qp_charge_unit(const struct qp *qp)
{
    return MAX(qp->mtu, MIN_CHARGE_UNIT);
}

/* Drops the start of a run that lies behind the expected PSN, if the rest is new. Returns its distance from that PSN.
 */
static inline int32_t skip_duplicates(struct packet *run, int32_t distance)
{
    uint32_t duplicates = (uint32_t)-distance;

    if (duplicates >= packet_count(run))
        return distance;
    packet_narrow(run, duplicates, packet_count(run) - duplicates);
    return 0;
}

static inline bool wqe_has(const struct send_wqe *wqe, unsigned traits)
{
    return wr_table[wqe->opcode].traits & traits;
}

static inline bool wqe_is_extended(const struct send_wqe *wqe)
{
    return wqe->flags & WQE_EXTENDED;
}

static inline bool wqe_is_plain_read(const struct send_wqe *wqe)
{
    return wqe->opcode == IBV_WR_RDMA_READ && !wqe_is_extended(wqe);
}

/* Whether it takes an entry of `rd_atomic_ends`, and an ACK cannot complete it. */
static inline bool wqe_needs_response(const struct send_wqe *wqe)
{
    return wqe_has(wqe, WR_RD_ATOMIC) || wqe_is_extended(wqe);
}

/* The WQE that completes next. */
static inline struct send_wqe *oldest_wqe(const struct qp *qp)
{
    return qp->sq.internal ? qp->sq.internal : send_queue_at(&qp->sq, qp->sq.oldest);
}

/* Whether a WQE has begun and not completed. */
static inline bool has_outstanding_wqe(const struct qp *qp)
{
    return qp->sq.oldest != qp->sq.fresh || qp->sq.internal;
}

/* Whether the internal WQE is to be sent, or sent again, before the one at the cursor. */
static inline bool internal_wqe_is_next(const struct qp *qp)
{
    return qp->sq.internal && qp->requester.next < qp->sq.internal->end_psn;
}

static inline uint32_t rd_atomics_outstanding(const struct requester *requester)
{
    return requester->rd_atomic_next - requester->rd_atomic_oldest;
}

/* Where the response to the oldest outstanding READ or atomic request ends. */
static inline uint64_t oldest_rd_atomic_end(const struct requester *requester)
{
    return requester->rd_atomic_ends[requester->rd_atomic_oldest % MAX_RD_ATOMIC];
}

/* After going back, a QP has outstanding work and yet nothing in flight. */
static inline bool has_packets_in_flight(const struct requester *requester)
{
    return requester->unacknowledged < requester->next;
}

/* Adapters keep this limit as a logarithm, so 0 acts as 1. */
static inline uint32_t rd_atomic_limit(const struct qp *qp)
{
    return MAX(qp->attr.max_rd_atomic, 1U);
}

static inline bool wqe_is_signaled(const struct qp *qp, const struct send_wqe *wqe)
{
    return wqe->flags & IBV_SEND_SIGNALED || qp->signal_all;
}

static inline bool is_reverse_path(const struct path *arrival, const struct path *ours)
{
    return gid_equal(&arrival->source, &ours->destination) && gid_equal(&arrival->destination, &ours->source);
}

/* An implied ACK brings no credits. The limit keeps up, so that one message can always be sent to fetch them. */
static inline void count_acknowledged_receive(struct requester *requester)
{
    if (requester->receives_acknowledged++ == requester->receive_limit)
        requester->receive_limit++;
}

static inline void take_credits(struct requester *requester, uint8_t syndrome)
{
    unsigned code = syndrome & SYNDROME_CODE_MASK;
    uint32_t limit = requester->receives_acknowledged + credits_decode(code);

    if (!requester->counts_credits || (int32_t)(limit - requester->receive_limit) > 0)
        requester->receive_limit = limit;
    requester->counts_credits = code != CREDITS_NOT_COUNTED;
}

/* These two are false if the completion queue overran, which has failed the QP. */
static inline bool deliver_completion(struct qp *qp, const struct completion *completion)
{
    if (qp->ops->complete(qp, completion))
        return true;
    qp_fail(qp, CAUSE_CQ_OVERRUN);
    return false;
}

/* For the WQE that `sq.oldest` has just passed. */
static inline bool report_send(struct qp *qp, const struct send_wqe *wqe, enum ibv_wc_status status)
{
    struct completion completion = {.wc = {.wr_id = wqe->wr_id,
                                           .status = status,
                                           .opcode = wr_table[wqe->opcode].completion,
                                           .byte_len = wqe->length,
                                           .qp_num = qp->number},
                                    .sq = &qp->sq,
                                    .released = qp->sq.oldest};
    return deliver_completion(qp, &completion);
}

/* invariants.c */

#ifdef NDEBUG
static inline void qp_assert_invariants(const struct qp *qp)
{
}
#else
void qp_assert_invariants(const struct qp *qp);
#endif

/* qp.c */

/* Starts a packet to the connected peer, with no payload. Only the BTH's fields are set. */
void qp_start_packet(const struct qp *qp, struct packet *packet, uint8_t opcode, uint64_t psn);
/* As transport_ops.emit; it also releases the payload, and diagnoses a fault. */
int qp_emit(struct qp *qp, const struct path *path, const struct packet *run, struct span *payload);
/* Sends a packet that has no payload. False if the link is full. */
bool qp_emit_bare(struct qp *qp, const struct packet *packet);

/* completion.c */

/* Completes the oldest send. False if the completion queue overran, which has failed the QP. */
bool complete_send(struct qp *qp, enum ibv_wc_status status);
/* Completes the current receive, with what the caller has put in `completion`. The same result. */
bool complete_receive(struct qp *qp, struct completion *completion);
/* Completes the oldest send in error, for the reason in `qp->why`, and flushes the rest. */
__attribute__((cold)) void fail_send(struct qp *qp, enum ibv_wc_status status, const struct packet *response);
/* Reports `qp->why` on the current receive, or else by `event`, and flushes the rest. */
__attribute__((cold)) void fail_receive(struct qp *qp, enum ibv_wc_status status, enum ibv_event_type event,
                                        const struct packet *request);
void enter_error(struct qp *qp);
void flush_sends(struct qp *qp);
void flush_receives(struct qp *qp);

/* state.c */

__attribute__((cold)) void qp_migrate(struct qp *qp);
void qp_check_drained(struct qp *qp);

/* requester.c */

/* What can be known to be wrong with a request before any of it is sent. */
enum ibv_wc_status wqe_inspect(struct qp *qp, const struct send_wqe *wqe);
/* Pins part of a request's own buffers: its source, or where its result goes. */
enum cause wqe_span(struct qp *qp, const struct send_wqe *wqe, uint32_t offset, uint32_t length, struct span *span);
/* Copies part of a response into the request's buffers. */
enum cause wqe_place(struct qp *qp, const struct send_wqe *wqe, uint32_t offset, const void *data, uint32_t length);

/*
 * Begins a request that has no data and no completion, ahead of the next WQE. Nothing may be outstanding. If it fails,
 * that WQE fails.
 */
void requester_begin_internal(struct qp *qp, const struct send_wqe *request);

/* Sends the oldest unacknowledged packet or READ request again. Returns where it ends, or 0 if it was not sent. */
uint64_t requester_repeat_oldest(struct qp *qp);
/* Sends the newest packet again. If any before it is missing, the peer says so. */
void requester_repeat_newest(struct qp *qp);
/* The payload that the QP's next probe, or its answer, will put on the path. */
uint32_t requester_probe_data(const struct qp *qp);

/* charge.c */

/* Charges the window for what is in flight now. */
void charge_update(struct qp *qp);
/* Gives the charge back. Only packets that are sent later are charged again. */
void charge_release(struct qp *qp);

/* retry.c */

void retry_reset(struct qp *qp, uint32_t first_psn);
void retry_stop(struct qp *qp);
/* The packets from `psn` up to `next` have just left. If they are timed, it is until `answered_psn` is answered. */
void retry_sent(struct qp *qp, uint64_t psn, uint64_t answered_psn, uint64_t now);
/* Has a QP with nothing in flight probe for a sign of life, and fail in the usual time if there is none. */
void retry_await_sign_of_life(struct qp *qp, uint64_t now);
/* A response has come, whatever it says. */
void retry_answered(struct qp *qp, uint64_t now);
/* The packet with this PSN has had its answer, perhaps beyond a gap. */
void retry_measure(struct qp *qp, uint64_t psn, uint64_t now);
/* The peer has shown progress: refills the retry counts and restarts the timers. */
void retry_progress(struct qp *qp, uint64_t now);
/* Starts the wait for the next probe again. The QP's own timeout goes on. */
void retry_postpone_probe(struct qp *qp, uint64_t now);
/* Goes back to the oldest unacknowledged packet, after a loss. */
void retry_rewind(struct qp *qp, uint64_t now);
/* Repeats the READ request that holds the oldest gap, and no later one. */
void retry_repair(struct qp *qp, uint64_t now);
__attribute__((cold)) void retry_after_rnr(struct qp *qp, const struct packet *nak, uint64_t now);

/* completer.c */

void completer_receive(struct qp *qp, struct packet *response, uint64_t now);

/* Moves past the oldest WQE's packets before `end`. False if completing it failed the QP. */
bool completer_advance(struct qp *qp, uint64_t end);
/* Acknowledges the SEND and WRITE packets before `end`. False if a WQE that needs its own response is in the way. */
bool completer_acknowledge(struct qp *qp, uint64_t end);

/* message.c: checks and placement of SENDs and WRITEs, for RC and UC alike */

enum cause check_opcode_order(struct qp *qp, const struct packet *packet);
enum cause check_qp_rights(struct qp *qp, uint32_t rights);
/* Finds the protection domain for the request that `packet` starts. */
enum cause message_find_pd(struct qp *qp, const struct packet *packet);
enum cause message_take_receive(struct qp *qp);
/* Fills and releases a span. */
enum cause message_write(struct qp *qp, struct span *span, const void *data, unsigned placing);
/* Copies bytes to the current receive. */
enum cause message_fill_receive(struct qp *qp, uint32_t offset, const void *data, uint32_t length);
/* Runs the remaining checks and places the packet. On failure the message in progress is as it was. */
enum cause message_place(struct qp *qp, const struct packet *packet);
/* After the last packet has been placed. False if the completion queue overran. */
bool message_complete(struct qp *qp, const struct packet *last);

/* responder.c */

void responder_receive(struct qp *qp, const struct path *path, struct packet *request, uint64_t now);
/* Accepts a READ, an atomic, an ATOMIC WRITE or a FLUSH at the expected PSN. A resource must be free. */
void responder_queue_response(struct qp *qp, const struct packet *request, uint64_t result);
void responder_owe_nak(struct responder *responder, uint8_t syndrome, uint32_t psn);
/* Fails the QP for the reason in `qp->why`, and owes the peer the NAK that goes with it. */
__attribute__((cold)) void responder_refuse(struct qp *qp, uint32_t psn, const struct packet *request);

/* responder_send.c */

/* Gives the request at the expected PSN a resource, and queues its response. */
struct responder_resource *resource_add(struct qp *qp, enum operation operation, uint32_t packets);
/* Whether a new request would overwrite a resource whose response has never been sent. */
bool resources_are_full(const struct qp *qp);
/* Queues the response to a duplicate again, if its resource is still there. */
void responder_replay(struct qp *qp, const struct packet *duplicate);
void responder_discard_responses(struct qp *qp);
/* The key or memory of an accepted READ has gone, as `qp->why` says. */
void responder_fail_read(struct qp *qp, uint32_t psn, bool repeated);

/* unreliable.c */

void uc_receive(struct qp *qp, const struct path *path, const struct packet *packet);
void ud_receive(struct qp *qp, const struct path *path, const struct packet *packet);
