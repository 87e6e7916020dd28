#include "diag/explain.h"

#include <stdlib.h>

#include "diag/first_message.h"
#include "diag/inquiry.h"
#include "diag/reason.h"
#include "diag/silence.h"
#include "engine/timers.h"
#include "link/known_cause.h"
#include "os/clock.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/qp.h"
#include "wire/describe.h"

/* A little less than the least time for which our own requester retries, so that both sides get to speak. */
#define DROP_PATIENCE MILLISECONDS(400)
/* A correct program may be late with its receives, or slow to answer, for this long. */
#define STALL_PATIENCE MILLISECONDS(2000)

_Static_assert(CAUSE_FORCED < 64, "trouble.told has a bit for each cause");

struct suspicion {
    struct diagnosis why; /* CAUSE_NONE once it has been settled */
    struct path path;
    struct packet packet;
    uint64_t first_at, last_at, progress;
};

static bool is_reliable(const struct qp *qp)
{
    return qp->service == SERVICE_RC || qp->service == SERVICE_XRC;
}

/* Each cause has its own limit, so that a flood of one cannot hide another. */
static void say(enum log_level level, enum cause cause, const struct text *text)
{
    static struct log_limit limits[CAUSE_FORCED + 1];
    if (log_enabled(LOG_DEBUG) || (log_enabled(level) && log_limit_allows(&limits[cause])))
        log_print(level, "%s.", text->bytes);
}

static bool has_told(const struct verbs_qp *vqp, enum cause cause)
{
    return vqp->trouble.told >> cause & 1;
}

static void tell(struct verbs_qp *vqp, enum cause cause, const struct text *text)
{
    vqp->trouble.told |= 1ULL << cause;
    say(LOG_WARN, cause, text);
}

static struct text about_request(const struct qp *qp, const struct send_wqe *request)
{
    struct text text = {0};

    /* The program knows nothing of OPFN, only of the request that waits behind it. */
    if (request->flags & WQE_HIDDEN && qp->sq.oldest + 1 != qp->sq.posted)
        request = send_queue_at(&qp->sq, qp->sq.oldest + 1);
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
static bool is_teardown(const struct verbs_qp *vqp, const struct qp_facts *peer)
{
    const struct qp *qp = &vqp->engine.qp;
    bool closed =
        peer->status == PEER_FOUND && !peer->failure[0] && (peer->state == IBV_QPS_ERR || peer->state == IBV_QPS_RESET);
    bool left = closed || peer->status == PEER_NO_PROCESS || peer->status == PEER_NO_QP;

    if (vqp->trouble.disconnected)
        return true;
    if (!(left || peer->status == PEER_UNKNOWN) || vqp->device->port.down)
        return false;
    for (uint32_t i = qp->sq.oldest; i != qp->sq.posted; i++) {
        const struct send_wqe *request = send_queue_at(&qp->sq, i);
        bool keep_alive = request->length == 0 && request->opcode == IBV_WR_RDMA_WRITE;
        bool awaited = request->length && (qp->signal_all || request->flags & IBV_SEND_SIGNALED);
        if (!keep_alive && (awaited || !left || !vqp->engine.counters[COUNTER_RECEIVED_PACKETS]))
            return false;
    }
    return true;
}

/* Adds what only the peer can tell, or else what is known here. Returns the level that it deserves. */
static enum log_level add_failure(struct text *text, struct verbs_qp *vqp, const struct incident *incident)
{
    enum cause cause = incident->why->cause;
    struct qp_facts peer;

    if (cause == CAUSE_NO_ANSWER) {
        inquiry_ask(vqp, &peer);
        silence_add_cause(text, vqp, &peer, incident->why->actual);
        return is_teardown(vqp, &peer) ? LOG_INFO : LOG_WARN;
    }
    if (cause == CAUSE_REMOTE_NAK && reason_rkey_is_local(incident->qp, incident->request)) {
        text_add(text,
                 "rkey 0x%x is the key of one of this process's own regions, as an lkey is. Use the rkey that "
                 "the peer's ibv_reg_mr returned",
                 incident->request->remote.rkey);
        return LOG_WARN;
    }
    if (cause == CAUSE_REMOTE_NAK) {
        inquiry_ask(vqp, &peer);
        if (peer.status == PEER_FOUND && peer.failure[0]) {
            text_add(text, "at the peer, %s", peer.failure);
            return LOG_WARN;
        }
    }
    reason_add(text, incident);
    return cause == CAUSE_ABANDONED_WRITE && vqp->trouble.disconnected ? LOG_INFO : LOG_WARN;
}

void explain_failure(struct verbs_qp *vqp, const struct send_wqe *request, const struct packet *packet)
{
    const struct qp *qp = &vqp->engine.qp;
    struct text text = {0}, reason = {0};

    if (vqp->trouble.explained || !log_enabled(LOG_WARN))
        return;
    enum log_level level = add_failure(&reason, vqp, &(struct incident){qp, &qp->why, request, packet, NULL});
    vqp->trouble.explained = true;
    vqp->trouble.failure = strdup(reason.bytes);

    if (request) {
        text = about_request(qp, request);
        text_add(&text, " failed with %s", status_name(qp->why.status));
    } else if (!packet && qp->why.cause >= CAUSE_ABANDONED_WRITE) {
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
    text_add(&text, ": %s", reason.bytes);
    say(level, qp->why.cause, &text);
}

void explain_rnr(struct verbs_qp *vqp)
{
    struct trouble *trouble = &vqp->trouble;
    const struct qp *qp = &vqp->engine.qp;
    uint64_t now = clock_now();

    if (trouble->refused_psn != qp->requester.unacknowledged) {
        trouble->refused_psn = qp->requester.unacknowledged;
        trouble->refused_since = now;
    }
    if (now < trouble->refused_since + STALL_PATIENCE || has_told(vqp, CAUSE_RNR_RETRIES) || trouble->disconnected)
        return;
    struct text text = about_request(qp, send_queue_at(&qp->sq, qp->sq.oldest));
    text_add(&text, " is stuck: the peer has had no receive posted for %.0f s. It is retried until the peer posts one",
             (double)(now - trouble->refused_since) / 1e9);
    tell(vqp, CAUSE_RNR_RETRIES, &text);
}

/* With a long timeout, or none, the failure that would explain this is far off. */
void explain_silence(struct verbs_qp *vqp)
{
    const struct qp *qp = &vqp->engine.qp;
    uint64_t waited = clock_now() - qp->requester.heard_at;
    struct qp_facts peer;

    if (waited < STALL_PATIENCE || has_told(vqp, CAUSE_NO_ANSWER) || qp->sq.oldest == qp->sq.posted ||
        !log_enabled(LOG_WARN))
        return;
    vqp->trouble.told |= 1ULL << CAUSE_NO_ANSWER;
    inquiry_ask(vqp, &peer);
    if (is_teardown(vqp, &peer) || peer.status == PEER_SILENT)
        return;
    struct text cause = {0};
    if (silence_add_cause(&cause, vqp, &peer, waited))
        silence_remember(vqp, &cause);
    else if (qp->attr.timeout)
        return;
    struct text text = about_request(qp, send_queue_at(&qp->sq, qp->sq.oldest));
    text_add(&text, " is stuck: %s", cause.bytes);
    say(LOG_WARN, CAUSE_NO_ANSWER, &text);
}

static void report_drop(struct verbs_qp *vqp, const struct diagnosis *why, const struct path *path,
                        const struct packet *packet)
{
    const struct qp *qp = &vqp->engine.qp;
    bool held_off = why->cause == CAUSE_NO_RECEIVE && is_reliable(qp);
    struct text text = about_arrival(qp, held_off ? "cannot take" : "dropped", packet, &path->source);
    struct text reason = {0}, cause = {0};

    reason_add(&reason, &(struct incident){qp, why, NULL, packet, path});
    text_add(&text, ": %s", reason.bytes);
    tell(vqp, why->cause, &text);

    /* These keep the peer's answers out as well as its requests. A QP that has worked has only met a stray. */
    bool stops_answers = why->cause == CAUSE_ADDRESS || why->cause == CAUSE_SERVICE || why->cause == CAUSE_PKEY;
    if (stops_answers && is_reliable(qp) && !accepted_packets(vqp)) {
        text_add(&cause, "a packet from %s was dropped earlier, because %s", gid_text(&path->source).text,
                 reason.bytes);
        silence_remember(vqp, &cause);
    }
}

/* Changes whenever the QP accepts a request. */
static uint64_t progress_of(const struct verbs_qp *vqp)
{
    return is_reliable(&vqp->engine.qp) ? vqp->engine.qp.responder.expected_psn : accepted_packets(vqp);
}

static uint64_t patience_for(enum cause cause)
{
    return cause == CAUSE_NO_RECEIVE ? STALL_PATIENCE : DROP_PATIENCE;
}

static bool never_had_receives(const struct verbs_qp *vqp)
{
    return !vqp->srq && !vqp->xrcd && vqp->engine.qp.rq.posted == 0;
}

/* Whether the same packet would still be dropped, and is no leftover from a sender that has finished. */
static bool persists(struct verbs_qp *vqp, const struct suspicion *suspicion, uint64_t now)
{
    const struct qp *qp = &vqp->engine.qp;
    bool repeats = now < suspicion->last_at + patience_for(suspicion->why.cause) / 2;

    if (qp->state == IBV_QPS_ERR || vqp->trouble.disconnected || progress_of(vqp) != suspicion->progress)
        return false;
    switch (suspicion->why.cause) {
    case CAUSE_QP_STATE:
        return qp->state == suspicion->why.actual;
    case CAUSE_PSN_MISMATCH:
        return !qp->responder.started;
    case CAUSE_NO_RECEIVE:
        return never_had_receives(vqp) || (repeats && !receive_queue_count(&qp->rq));
    default:
        return repeats || !accepted_packets(vqp);
    }
}

void explain_review(struct verbs_qp *vqp, uint64_t now)
{
    struct suspicion *suspicion = vqp->trouble.suspicion;

    first_message_review(vqp);
    if (!suspicion || !suspicion->why.cause)
        return;

    uint64_t due = suspicion->first_at + patience_for(suspicion->why.cause);
    if (now < due) {
        if (due < vqp->engine.armed_for)
            timers_arm(&vqp->engine, due);
        return;
    }
    if (persists(vqp, suspicion, now))
        report_drop(vqp, &suspicion->why, &suspicion->path, &suspicion->packet);
    suspicion->why.cause = CAUSE_NONE;
}

static void suspect(struct verbs_qp *vqp, const struct diagnosis *why, const struct path *path,
                    const struct packet *packet)
{
    uint64_t now = clock_now();

    if (!vqp->trouble.suspicion && !(vqp->trouble.suspicion = calloc(1, sizeof(struct suspicion))))
        return;
    struct suspicion *suspicion = vqp->trouble.suspicion;
    bool moved_on = why->cause == CAUSE_QP_STATE && why->actual != suspicion->why.actual;
    if (suspicion->why.cause != why->cause || moved_on || suspicion->progress != progress_of(vqp))
        *suspicion = (struct suspicion){*why, *path, *packet, now, now, progress_of(vqp)};
    suspicion->last_at = now;
    explain_review(vqp, now);
}

void explain_link_format(const struct path *path)
{
    struct text text = {0};

    reason_add_link_format(&text, path->format, settings()->link);
    known_cause_report(&adapter_worker()->links, &path->source, "cannot take packets from %s: %s",
                       gid_text(&path->source).text, text.bytes);
}

void explain_drop(struct verbs_qp *vqp, const struct diagnosis *why, const struct path *path,
                  const struct packet *packet)
{
    enum cause cause = why->cause;
    char description[DESCRIPTION_SIZE];

    if (!log_enabled(LOG_WARN))
        return;
    if (log_enabled(LOG_DEBUG))
        log_print(LOG_DEBUG, "%s: %s", vqp || cause ? "not accepted" : "no such QP",
                  describe_bth(description, sizeof description, packet));
    if (cause == CAUSE_LINK_FORMAT)
        explain_link_format(path);
    /* A packet for no QP may be meant for whoever had our slot before. A broken UC message follows any loss. */
    if (!vqp || has_told(vqp, cause) || vqp->engine.qp.state == IBV_QPS_ERR ||
        opcode_has(packet->opcode, IS_RESPONSE) || cause == CAUSE_OPCODE_ORDER)
        return;

    /* A group's member need not listen, and other drops can be races or strays. The rest are mistakes for certain. */
    if (cause == CAUSE_NO_RECEIVE && packet->dest_qp == QPN_MULTICAST)
        return;
    if (cause == CAUSE_NO_RECEIVE || cause == CAUSE_QP_STATE || cause == CAUSE_PSN_MISMATCH || cause == CAUSE_ADDRESS ||
        cause == CAUSE_SERVICE)
        suspect(vqp, why, path, packet);
    else
        report_drop(vqp, why, path, packet);
}

void explain_reset(struct verbs_qp *vqp)
{
    struct trouble *trouble = &vqp->trouble;
    struct suspicion *suspicion = trouble->suspicion;

    /* Nothing can come of waiting now. */
    if (suspicion && suspicion->why.cause == CAUSE_NO_RECEIVE && never_had_receives(vqp))
        suspicion->first_at = 0;
    explain_review(vqp, clock_now());
    free(suspicion);
    free(trouble->failure);
    free(trouble->silence_cause);
    first_message_note_reset(vqp);
    *trouble = (struct trouble){.disconnected = trouble->disconnected || vqp->engine.qp.state >= IBV_QPS_RTR};
}

void explain_disconnected(uint32_t qp_number)
{
    struct verbs_qp *vqp = verbs_qp_find(qp_number);
    if (!vqp)
        return;
    lock_take(&vqp->engine.lock);
    vqp->trouble.disconnected = true;
    lock_give(&vqp->engine.lock);
}

void explain_event(struct worker *worker, const struct engine_event *event)
{
    struct verbs_qp *vqp = event->eqp ? verbs_qp_around(&event->eqp->qp) : NULL;

    switch (event->type) {
    case ENGINE_QP_FAILED:
        explain_failure(vqp, event->request, event->packet);
        break;
    case ENGINE_PACKET_DROPPED:
        explain_drop(vqp, event->why, event->path, event->packet);
        break;
    case ENGINE_RNR_NAK:
        explain_rnr(vqp);
        break;
    case ENGINE_PROBE:
        explain_silence(vqp);
        break;
    case ENGINE_FIRST_DATAGRAM:
        first_message_check(vqp, event->path, event->packet->dest_qp);
        break;
    case ENGINE_TIMER:
        explain_review(vqp, clock_now());
        break;
    case ENGINE_QP_REMOVED:
        explain_reset(vqp);
        break;
    }
}
