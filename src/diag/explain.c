#include "diag/explain.h"

#include <errno.h>
#include <stdlib.h>

#include "diag/first_message.h"
#include "diag/message.h"
#include "diag/nak_reason.h"
#include "diag/reason.h"
#include "diag/silence.h"
#include "engine/timers.h"
#include "link/known_cause.h"
#include "os/clock.h"
#include "os/log.h"
#include "wire/describe.h"

/* A little less than the least time for which our own requester retries, so that both sides explain. */
#define DROP_DELAY MILLISECONDS(400)
/* A correct program may be late with its receives, or slow to answer, for this long. */
#define STALL_DELAY MILLISECONDS(2000)
/* The peer is asked for its state after this much silence, and again this long before an explanation is due. */
#define QUERY_DELAY MILLISECONDS(100)
#define QUERY_LEAD MILLISECONDS(300)

_Static_assert(CAUSE_FORCED < 64, "explained_causes has a bit for each cause");

/* A drop that may be a harmless race, and is looked at again later. */
struct pending_drop {
    struct diagnosis why; /* CAUSE_NONE once it has been settled */
    struct path path;
    struct packet packet;
    uint64_t first_at, last_at, progress;
};

static bool is_reliable(const struct qp *qp)
{
    return qp->service == SERVICE_RC || qp->service == SERVICE_XRC;
}

/* A message whose reason may have an end that is slow to find. */
struct explanation {
    struct message message;
    struct key_search search;
    struct silence silence;
};

static bool is_explained(const struct diag_qp *dqp, enum cause cause)
{
    return dqp->explain.explained_causes >> cause & 1;
}

static void mark_explained(struct diag_qp *dqp, enum cause cause)
{
    dqp->explain.explained_causes |= 1ULL << cause;
}

static struct explanation *explanation_of(struct message *message)
{
    return CONTAINER_OF(message, struct explanation, message);
}

/* Thousands of QPs may fail together, so not every one gets its search. */
static bool finish_key_search(struct message *message)
{
    static struct log_limit limit;

    reason_add_advice(&message->text, &explanation_of(message)->search, log_limit_allows(&limit));
    return true;
}

static bool finish_silence(struct message *message)
{
    silence_add_cause(&message->text, &explanation_of(message)->silence);
    return true;
}

static bool finish_silence_if_known(struct message *message)
{
    return silence_add_cause(&message->text, &explanation_of(message)->silence);
}

static void post(struct explanation *explanation)
{
    if (explanation->search.keys)
        explanation->message.finish = finish_key_search;
    message_post(&explanation->message, explanation->message.finish ? sizeof *explanation : sizeof(struct message));
}

static struct text about_request(const struct qp *qp, const struct send_wqe *request)
{
    struct text text = {0};

    text_add(&text, "QP 0x%x: ", qp->number);
    text_add_request(&text, request);
    if (wr_table[request->opcode].traits & WR_LOCAL)
        return text;
    text_add(&text, " to ");
    if (qp->service == SERVICE_UD)
        text_add_qp(&text, request->datagram.qp_number, &request->datagram.path.destination);
    else
        text_add_qp(&text, qp->attr.dest_qp_num, &qp->path.destination);
    return text;
}

/* `packet` is NULL for a READ whose response is under way. */
static struct text about_arrival(const struct qp *qp, const char *action, const struct packet *packet,
                                 const struct gid *source)
{
    static const char *const names[] = {[OPERATION_SEND] = "a SEND",
                                        [OPERATION_WRITE] = "an RDMA WRITE",
                                        [OPERATION_READ] = "an RDMA READ",
                                        [OPERATION_COMPARE_SWAP] = "a compare-and-swap",
                                        [OPERATION_FETCH_ADD] = "a fetch-and-add",
                                        [OPERATION_FLUSH] = "a FLUSH",
                                        [OPERATION_ATOMIC_WRITE] = "an ATOMIC WRITE"};
    unsigned operation = packet ? opcode_table[packet->opcode].operation : OPERATION_READ;
    if (operation == OPERATION_TID && opcode_has(packet->opcode, HAS_RETH))
        operation = packet->opcode == OPCODE_TID_READ_REQUEST ? OPERATION_READ : OPERATION_WRITE;
    bool named = operation < ARRAY_SIZE(names) && names[operation];
    struct text text = {0};

    text_add(&text, "QP 0x%x: %s %s", qp->number, action, named ? names[operation] : "a packet");
    if (packet && opcode_has(packet->opcode, HAS_RETH)) {
        text_add(&text, " of ");
        text_add_count(&text, packet->dma_length, "byte");
    } else if (packet && operation == OPERATION_SEND && opcode_has(packet->opcode, STARTS_MESSAGE) &&
               opcode_has(packet->opcode, ENDS_MESSAGE)) {
        text_add(&text, " of ");
        text_add_count(&text, packet->length, "byte");
    }
    text_add(&text, " from ");
    if (packet && (packet->opcode & SERVICE_MASK) == SERVICE_UD && named)
        text_add_qp(&text, packet->source_qp, source);
    else if (qp->state >= IBV_QPS_RTR && gid_equal(source, &qp->path.destination))
        text_add_qp(&text, qp->attr.dest_qp_num, source);
    else
        text_add(&text, "%s", gid_text(source).text);
    return text;
}

/*
 * Whether silence is only the end of a connection that worked: the program has been told of a disconnect, or has
 * nothing outstanding but keep-alives and, to a peer that is known to have left, messages that it does not wait for.
 */
static bool is_teardown(const struct diag_qp *dqp, const struct qp_facts *peer)
{
    const struct qp *qp = &dqp->engine->qp;
    bool closed =
        peer->status == PEER_FOUND && !peer->failure[0] && (peer->state == IBV_QPS_ERR || peer->state == IBV_QPS_RESET);
    bool left = closed || peer->status == PEER_NO_PROCESS || peer->status == PEER_NO_QP;

    if (dqp->explain.disconnected)
        return true;
    if (!(left || peer->status == PEER_UNKNOWN) || port_is_down(dqp->engine->port))
        return false;
    for (uint32_t i = qp->sq.oldest; i != qp->sq.posted; i++) {
        const struct send_wqe *request = send_queue_at(&qp->sq, i);
        bool keep_alive = request->length == 0 && request->opcode == IBV_WR_RDMA_WRITE;
        bool awaited = request->length && (qp->signal_all || request->flags & IBV_SEND_SIGNALED);
        if (!keep_alive && (awaited || !left || !dqp->engine->counters[COUNTER_RECEIVED_PACKETS]))
            return false;
    }
    return true;
}

static struct text about_failure(const struct qp *qp, const struct send_wqe *request, const struct packet *packet)
{
    struct text text = {0};

    if (request) {
        text = about_request(qp, request);
        text_add(&text, " failed with %s", status_name(qp->why.status));
    } else if (!packet && qp->why.cause >= CAUSE_CQ_OVERRUN) {
        text_add(&text, "QP 0x%x failed", qp->number);
    } else if (qp->service == SERVICE_UD) {
        text_add(&text, "QP 0x%x: refused a SEND from QP 0x%x", qp->number, packet ? packet->source_qp : 0);
    } else {
        text = about_arrival(qp, "refused", packet, &qp->path.destination);
    }
    if (!request && qp->responder.has_receive && qp->why.cause <= CAUSE_MEMORY_FAULT && !qp->why.access.remote) {
        text_add(&text, " into its receive (");
        text_add_id(&text, qp->responder.receive.wr_id);
        text_add(&text, ")");
    }
    return text;
}

static void explain_retries_exceeded(struct diag_qp *dqp, struct explanation *explanation)
{
    struct qp_facts peer;

    peer_query_result(dqp, &peer);
    silence_describe(&explanation->silence, dqp, &peer, dqp->engine->qp.why.actual);
    explanation->message.finish = finish_silence;
    if (is_teardown(dqp, &peer))
        explanation->message.level = LOG_INFO;
    dqp->explain.failure = strdup(explanation->silence.cause.bytes);
}

/* Returns whether there is more to go on than the NAK's code. */
static bool add_nak_details(struct text *text, const struct diag_qp *dqp, const struct send_wqe *request)
{
    if (!reason_rkey_is_local(&dqp->engine->qp, request))
        return nak_reason_add(text, dqp);
    text_add(text,
             "rkey 0x%x is the key of one of this process's own regions, as an lkey is. Use the rkey that "
             "the peer's ibv_reg_mr returned",
             request->remote.rkey);
    return true;
}

static void explain_other_failure(struct diag_qp *dqp, struct explanation *explanation, const struct send_wqe *request,
                                  const struct packet *packet)
{
    const struct qp *qp = &dqp->engine->qp;
    enum cause cause = qp->why.cause;
    struct text reason = {0};

    if (cause != CAUSE_REMOTE_NAK || !add_nak_details(&reason, dqp, request))
        reason_add(&reason, &(struct error_context){qp, &qp->why, request, packet, .search = &explanation->search});
    text_add(&explanation->message.text, "%s", reason.bytes);

    /* The peer's copy cannot wait for a search. */
    if (explanation->search.keys)
        reason_add_advice(&reason, &explanation->search, false);
    dqp->explain.failure = strdup(reason.bytes);
    bool sends_nak = !request && is_reliable(qp) && cause < CAUSE_QP_STATE;
    if (sends_nak)
        nak_reason_send(dqp, &reason);
}

static void explain_failure(struct diag_qp *dqp, const struct send_wqe *request, const struct packet *packet)
{
    const struct qp *qp = &dqp->engine->qp;

    if (dqp->explain.failure_explained || !log_enabled(LOG_WARN))
        return;
    dqp->explain.failure_explained = true;

    struct explanation explanation = {.message = {.level = LOG_WARN, .cause = qp->why.cause}};
    text_add(&explanation.message.text, "%s: ", about_failure(qp, request, packet).bytes);
    if (qp->why.cause == CAUSE_NO_ANSWER)
        explain_retries_exceeded(dqp, &explanation);
    else
        explain_other_failure(dqp, &explanation, request, packet);
    post(&explanation);
}

static void explain_rnr(struct diag_qp *dqp)
{
    struct explain_state *state = &dqp->explain;
    const struct qp *qp = &dqp->engine->qp;
    uint64_t now = clock_now();

    if (state->rnr_psn != qp->requester.unacknowledged) {
        state->rnr_psn = qp->requester.unacknowledged;
        state->rnr_since = now;
    }
    if (now < state->rnr_since + STALL_DELAY || is_explained(dqp, CAUSE_RNR_RETRIES) || state->disconnected)
        return;
    mark_explained(dqp, CAUSE_RNR_RETRIES);

    struct message message = {.level = LOG_WARN, .cause = CAUSE_RNR_RETRIES};
    message.text = about_request(qp, send_queue_at(&qp->sq, qp->sq.oldest));
    text_add(&message.text,
             " is stuck: the peer has had no receive posted for %.0f s. It is retried until the peer posts one",
             (double)(now - state->rnr_since) / 1e9);
    message_post(&message, sizeof message);
}

/* With a long timeout, or none, the failure that would explain the silence is far off. */
static void explain_stall(struct diag_qp *dqp, uint64_t waited)
{
    const struct qp *qp = &dqp->engine->qp;
    struct qp_facts peer;

    mark_explained(dqp, CAUSE_NO_ANSWER);
    peer_query_result(dqp, &peer);
    if (is_teardown(dqp, &peer) || peer.status == PEER_SILENT)
        return;

    struct explanation explanation = {.message = {.level = LOG_WARN, .cause = CAUSE_NO_ANSWER}};
    silence_describe(&explanation.silence, dqp, &peer, waited);
    if (explanation.silence.is_known && !explanation.silence.checks_loopback)
        silence_remember(dqp, &explanation.silence.cause);
    explanation.message.finish = qp->attr.timeout ? finish_silence_if_known : finish_silence;
    explanation.message.text = about_request(qp, send_queue_at(&qp->sq, qp->sq.oldest));
    text_add(&explanation.message.text, " is stuck: ");
    post(&explanation);
}

static void explain_probe(struct diag_qp *dqp)
{
    const struct qp *qp = &dqp->engine->qp;
    uint64_t now = clock_now(), waited = now - qp->requester.heard_at;

    if (waited < QUERY_DELAY || qp->sq.oldest == qp->sq.posted || !log_enabled(LOG_WARN))
        return;
    bool may_stall = !is_explained(dqp, CAUSE_NO_ANSWER);
    bool fails_soon = qp->requester.retries >= qp->attr.retry_cnt && qp->requester.retry_at < now + QUERY_LEAD;
    bool stalls_soon = may_stall && waited + QUERY_LEAD >= STALL_DELAY;
    peer_query_send(dqp, fails_soon || stalls_soon);
    if (may_stall && waited >= STALL_DELAY && !peer_query_poll(dqp))
        explain_stall(dqp, waited);
}

static void report_drop(struct diag_qp *dqp, const struct diagnosis *why, const struct path *path,
                        const struct packet *packet)
{
    const struct qp *qp = &dqp->engine->qp;
    bool draws_rnr_nak = why->cause == CAUSE_NO_RECEIVE && is_reliable(qp);
    struct explanation explanation = {.message = {.level = LOG_WARN, .cause = why->cause}};
    struct text reason = {0}, cause = {0};

    mark_explained(dqp, why->cause);
    reason_add(&reason, &(struct error_context){qp, why, NULL, packet, path, &explanation.search});
    explanation.message.text = about_arrival(qp, draws_rnr_nak ? "cannot take" : "dropped", packet, &path->source);
    text_add(&explanation.message.text, ": %s", reason.bytes);
    post(&explanation);

    /* These keep the peer's answers out as well as its requests. A QP that has worked has only met a stray. */
    bool stops_answers = why->cause == CAUSE_ADDRESS || why->cause == CAUSE_SERVICE || why->cause == CAUSE_PKEY;
    if (stops_answers && is_reliable(qp) && !accepted_packets(dqp)) {
        text_add(&cause, "a packet from %s was dropped earlier, because %s", gid_text(&path->source).text,
                 reason.bytes);
        silence_remember(dqp, &cause);
    }
}

/* Changes whenever the QP accepts a request. */
static uint64_t progress_of(const struct diag_qp *dqp)
{
    return is_reliable(&dqp->engine->qp) ? dqp->engine->qp.responder.expected_psn : accepted_packets(dqp);
}

static uint64_t delay_for(enum cause cause)
{
    return cause == CAUSE_NO_RECEIVE ? STALL_DELAY : DROP_DELAY;
}

static bool never_had_receives(const struct diag_qp *dqp)
{
    const struct qp *qp = &dqp->engine->qp;
    return !qp->shares_receives && qp->type != IBV_QPT_XRC_RECV && qp->rq.posted == 0;
}

/* Whether the same packet would still be dropped, and is no leftover from a sender that has finished. */
static bool persists(struct diag_qp *dqp, const struct pending_drop *drop, uint64_t now)
{
    const struct qp *qp = &dqp->engine->qp;
    bool repeats = now < drop->last_at + delay_for(drop->why.cause) / 2;

    if (qp->state == IBV_QPS_ERR || dqp->explain.disconnected || progress_of(dqp) != drop->progress)
        return false;
    switch (drop->why.cause) {
    case CAUSE_QP_STATE:
        return qp->state == drop->why.actual;
    case CAUSE_PSN_MISMATCH:
        return !qp->responder.started;
    case CAUSE_NO_RECEIVE:
        return never_had_receives(dqp) || (repeats && !receive_queue_count(&qp->rq));
    default:
        return repeats || !accepted_packets(dqp);
    }
}

static void review_drop(struct diag_qp *dqp, uint64_t now)
{
    struct pending_drop *drop = dqp->explain.pending_drop;

    if (!drop || !drop->why.cause)
        return;

    uint64_t due = drop->first_at + delay_for(drop->why.cause);
    if (now < due) {
        if (due < dqp->engine->armed_for)
            timers_arm(dqp->engine, due);
        return;
    }
    if (persists(dqp, drop, now))
        report_drop(dqp, &drop->why, &drop->path, &drop->packet);
    drop->why.cause = CAUSE_NONE;
}

static void defer_drop(struct diag_qp *dqp, const struct diagnosis *why, const struct path *path,
                       const struct packet *packet)
{
    uint64_t now = clock_now();

    if (!dqp->explain.pending_drop)
        dqp->explain.pending_drop = calloc(1, sizeof(struct pending_drop));
    struct pending_drop *drop = dqp->explain.pending_drop;
    if (!drop)
        return;
    bool moved_on = why->cause == CAUSE_QP_STATE && why->actual != drop->why.actual;
    if (drop->why.cause != why->cause || moved_on || drop->progress != progress_of(dqp))
        *drop = (struct pending_drop){*why, *path, *packet, now, now, progress_of(dqp)};
    drop->last_at = now;
    review_drop(dqp, now);
}

void explain_link_format(struct worker *worker, const struct path *path)
{
    struct text text = {0};

    reason_add_link_format(&text, path->format, settings()->link);
    known_cause_report(&worker->links, &path->source, "cannot take packets from %s: %s", gid_text(&path->source).text,
                       text.bytes);
}

static void explain_drop(struct worker *worker, struct diag_qp *dqp, const struct diagnosis *why,
                         const struct path *path, const struct packet *packet)
{
    enum cause cause = why->cause;
    char description[DESCRIPTION_SIZE];

    if (!log_enabled(LOG_WARN))
        return;
    if (log_enabled(LOG_DEBUG))
        log_print(LOG_DEBUG, "%s: %s", dqp || cause ? "not accepted" : "no such QP",
                  describe_bth(description, sizeof description, packet));
    if (cause == CAUSE_LINK_FORMAT)
        explain_link_format(worker, path);
    /* A packet for no QP may be meant for whoever had our slot before. A broken UC message follows any loss. */
    if (!dqp || is_explained(dqp, cause) || dqp->engine->qp.state == IBV_QPS_ERR ||
        opcode_has(packet->opcode, IS_RESPONSE) || cause == CAUSE_OPCODE_ORDER)
        return;

    /* A group's member need not listen, and other drops can be races or strays. The rest are mistakes for certain. */
    if (cause == CAUSE_NO_RECEIVE && packet->dest_qp == QPN_MULTICAST)
        return;
    if (cause == CAUSE_NO_RECEIVE || cause == CAUSE_QP_STATE || cause == CAUSE_PSN_MISMATCH || cause == CAUSE_ADDRESS ||
        cause == CAUSE_SERVICE)
        defer_drop(dqp, why, path, packet);
    else
        report_drop(dqp, why, path, packet);
}

static void explain_reset(struct diag_qp *dqp)
{
    struct explain_state *state = &dqp->explain;
    struct pending_drop *drop = state->pending_drop;

    /* Nothing can come of waiting now. */
    if (drop && drop->why.cause == CAUSE_NO_RECEIVE && never_had_receives(dqp))
        drop->first_at = 0;
    first_message_review(dqp);
    first_message_note_reset(dqp);
    review_drop(dqp, clock_now());
    peer_query_free(dqp);
    free(drop);
    free(state->failure);
    free(state->silence_cause);
    *state = (struct explain_state){.disconnected = state->disconnected || dqp->engine->qp.state >= IBV_QPS_RTR};
}

void explain_transition(struct diag_qp *dqp, enum ibv_qp_state to)
{
    assert(lock_is_held(&dqp->engine->lock));
    if (to == IBV_QPS_RTR)
        dqp->explain.disconnected = false;
    if (to == IBV_QPS_RESET)
        explain_reset(dqp);
}

void explain_disconnected(struct diag_qp *dqp)
{
    lock_take(&dqp->engine->lock);
    dqp->explain.disconnected = true;
    lock_give(&dqp->engine->lock);
}

void explain_event(struct worker *worker, struct diag_qp *dqp, const struct engine_event *event)
{
    int saved_errno = errno;

    assert(dqp ? lock_is_held(&dqp->engine->lock) : event->type == ENGINE_PACKET_DROPPED);
    switch (event->type) {
    case ENGINE_QP_FAILED:
        explain_failure(dqp, event->request, event->packet);
        break;
    case ENGINE_PACKET_DROPPED:
        explain_drop(worker, dqp, event->why, event->path, event->packet);
        break;
    case ENGINE_RNR_NAK:
        explain_rnr(dqp);
        break;
    case ENGINE_PROBE:
        explain_probe(dqp);
        break;
    case ENGINE_FIRST_DATAGRAM:
        first_message_check(dqp, event->path, event->packet->dest_qp);
        break;
    case ENGINE_TIMER:
        first_message_review(dqp);
        review_drop(dqp, clock_now());
        peer_query_poll(dqp);
        break;
    case ENGINE_QP_REMOVED:
        explain_reset(dqp);
        break;
    }
    errno = saved_errno;
}

void explain_start(struct diag_qp *(*find)(uint32_t number))
{
    messages_start();
    nak_reasons_start();
    peer_queries_start(find);
}
