/* The seam between TID RDMA and plain RC: converting requests, the interlocks, and sorting packets. */
#include <stdlib.h>

#include "transport/tid/internal.h"

/* A QP that has had a flow for this many transfers lets it go when another is waiting. */
enum { TRANSFERS_PER_TURN = 16 };

void tid_context_init(struct tid_context *context, uint32_t budget, uint64_t seed)
{
    *context = (struct tid_context){.free_flows = UINT32_MAX, .min_length = TID_MIN_LENGTH};
    congestion_init(&context->budget, budget, true);
    for (unsigned i = 0; i < TID_FLOWS; i++)
        context->generations[i] = (uint32_t)(random_next(&seed) % GENERATION_MASK);
    context->seed = seed;
}

void tid_attach(struct qp *qp, struct tid_context *context)
{
    qp->extensions.context = context;
}

void tid_detach(struct qp *qp)
{
    tid_release(qp);
    qp->extensions.context = NULL;
}

static struct tid *state_of(struct qp *qp)
{
    struct extensions *extensions = &qp->extensions;

    if (extensions->tid || !(extensions->tid = calloc(1, sizeof *extensions->tid)))
        return extensions->tid;
    extensions->tid->random = extensions->context->seed ^ (uint64_t)qp->number << 32 ^ qp->responder.expected_psn;
    for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
        extensions->tid->sinks[direction].direction = direction;
        extensions->tid->sinks[direction].probe_at = NEVER;
    }
    return extensions->tid;
}

static void stop_writing(struct qp *qp)
{
    qp->extensions.context->writers -= qp->extensions.tid->is_writer;
    qp->extensions.tid->is_writer = false;
}

void tid_release(struct qp *qp)
{
    struct tid *tid = qp->extensions.tid;

    if (tid) {
        stop_writing(qp);
        for (enum direction direction = 0; direction < DIRECTIONS; direction++)
            sink_release(qp, &tid->sinks[direction]);
        free(tid);
    }
    qp->extensions = (struct extensions){.context = qp->extensions.context, .deadline = NEVER};
}

static bool start_writing(struct qp *qp, struct tid *tid)
{
    struct tid_context *context = qp->extensions.context;

    if (!tid->is_writer && context->writers < TID_FLOWS) {
        context->writers++;
        tid->is_writer = true;
    }
    return tid->is_writer;
}

/* A plain WRITE with a bad L_Key fails unseen by the peer. A converted one would leave it waiting for data. */
static bool has_valid_source(struct qp *qp, const struct send_wqe *wqe)
{
    struct span span;

    if (wqe_span(qp, wqe, 0, wqe->length, &span))
        return false;
    span_release(&span);
    return true;
}

/* False if something is lacking. The request is then sent as a plain one. */
static bool reserve(struct qp *qp, const struct send_wqe *wqe)
{
    struct tid *tid = wqe_inspect(qp, wqe) == IBV_WC_SUCCESS ? state_of(qp) : NULL;

    if (!tid)
        return false;
    if (wqe->opcode == IBV_WR_RDMA_READ)
        return sink_take_flow(qp, &tid->sinks[TID_READ]);
    return has_valid_source(qp, wqe) && start_writing(qp, tid);
}

static bool is_eligible(const struct qp *qp, const struct send_wqe *wqe)
{
    if (wqe->opcode != IBV_WR_RDMA_WRITE && wqe->opcode != IBV_WR_RDMA_READ)
        return false;
    if (wqe->length < qp->extensions.context->min_length || wqe->length > MAX_MESSAGE_SIZE)
        return false;
    /* A peer whose QP number has no slot is another adapter, and is not worth an OPFN probe. */
    if (qp->extensions.state == OPFN_PEER_UNKNOWN)
        return qpn_slot(qp->attr.dest_qp_num) != 0;
    return qp->extensions.state != OPFN_NOT_OFFERED && qp->extensions.state != OPFN_DECLINED;
}

/*
 * TID data travels outside the PSN sequence, so order needs waits. A TID request may follow plain SENDs and WRITEs, or
 * TID requests of its own kind. Nothing else may follow it.
 */
bool tid_admit(struct qp *qp, struct send_wqe *wqe)
{
    const struct send_wqe *previous = send_queue_at(&qp->sq, qp->sq.fresh - 1);
    bool follows_tid = qp->sq.oldest != qp->sq.fresh && wqe_is_extended(previous);
    uint32_t outstanding = rd_atomics_outstanding(&qp->requester);

    if (wqe_is_extended(wqe) || !is_eligible(qp, wqe))
        return !follows_tid;
    if (qp->extensions.state != OPFN_AGREED) {
        if (!has_outstanding_wqe(qp))
            opfn_start(qp, wqe->opcode);
        return false;
    }
    if (outstanding && !(follows_tid && previous->opcode == wqe->opcode))
        return false;
    if (outstanding >= (wqe->opcode == IBV_WR_RDMA_WRITE ? TID_MAX_WRITES : rd_atomic_limit(qp)))
        return false;
    if (!reserve(qp, wqe))
        return !follows_tid;
    wqe->flags |= WQE_EXTENDED;
    return true;
}

void tid_note_progress(struct qp *qp, unsigned wr_opcode, uint32_t psn, bool finished, uint64_t now)
{
    struct requester *requester = &qp->requester;
    uint64_t named = requester->unacknowledged + ((psn - requester->unacknowledged) & PSN_MASK);

    if (named >= requester->highest)
        return;
    /* TID requests are the newest outstanding WQEs, with a PSN each. */
    uint64_t age = requester->assigned - named;
    if (age > qp->sq.fresh - qp->sq.oldest ||
        !wqe_is_tid(send_queue_at(&qp->sq, qp->sq.fresh - (uint32_t)age), wr_opcode))
        return;
    completer_acknowledge(qp, named);
    while (finished && qp->state != IBV_QPS_ERR && requester->unacknowledged <= named)
        completer_advance(qp, requester->unacknowledged + 1);
    if (qp->state == IBV_QPS_ERR)
        return;
    requester->probe_end = 0;
    retry_progress(qp, now);
    qp_check_drained(qp);
}

static bool send_read_request(struct qp *qp, const struct send_wqe *wqe)
{
    struct sink *sink = &qp->extensions.tid->sinks[TID_READ];
    uint32_t index = sink->oldest;

    while (index != sink->next && sink_transfer(sink, index)->wqe != wqe)
        index++;
    bool is_new = index == sink->next;
    if (is_new)
        sink_add(qp, sink,
                 &(struct transfer){.address = wqe->remote.address,
                                    .rkey = wqe->remote.rkey,
                                    .length = wqe->length,
                                    .psn = wqe->first_psn & PSN_MASK,
                                    .wqe = wqe});
    if (grant_probe(qp, sink, index))
        return true;
    /* Nothing may be granted for a request that has not left. */
    sink->next -= is_new;
    return false;
}

static bool send_write_request(struct qp *qp, const struct send_wqe *wqe)
{
    struct packet request;

    if (wqe == oldest_wqe(qp) && qp->requester.retries)
        source_resync(qp);
    start_writing(qp, qp->extensions.tid);
    tid_start_packet(qp, &request, OPCODE_TID_WRITE_REQUEST, wqe->first_psn & PSN_MASK);
    request.ack_request = true;
    request.address = wqe->remote.address;
    request.rkey = wqe->remote.rkey;
    request.dma_length = wqe->length;
    return qp_emit_bare(qp, &request);
}

bool tid_send_request(struct qp *qp, const struct send_wqe *wqe)
{
    bool sent = wqe->opcode == IBV_WR_RDMA_READ ? send_read_request(qp, wqe) : send_write_request(qp, wqe);

    if (sent && wqe->first_psn < qp->requester.highest)
        qp->ops->count(qp, COUNTER_TID_PROBES, 1);
    return sent;
}

bool tid_is_placing(const struct qp *qp)
{
    return qp->extensions.tid && !sink_is_idle(&qp->extensions.tid->sinks[TID_WRITE]);
}

static enum cause check_request(struct qp *qp, const struct packet *request, uint32_t rights)
{
    struct key_request access = {request->rkey,       rights, qp->pd, qp->number, request->address,
                                 request->dma_length, false};

    if (check_qp_rights(qp, rights))
        return qp->why.cause;
    if (rights == IBV_ACCESS_REMOTE_READ && qp->attr.max_dest_rd_atomic == 0)
        return diagnose(&qp->why, CAUSE_READ_RESOURCES, 1, 0);
    if (request->dma_length == 0 || request->dma_length > MAX_MESSAGE_SIZE)
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, request->dma_length, MAX_MESSAGE_SIZE);
    struct key *key = key_pin(qp->keys, &access, &qp->why);
    if (!key)
        return qp->why.cause;
    key_unpin(key);
    return CAUSE_NONE;
}

static enum cause accept_write(struct qp *qp, struct sink *sink, const struct packet *request)
{
    /* A refusal would end the earlier transfers too, so it waits until the request comes again after them. */
    if (check_request(qp, request, IBV_ACCESS_REMOTE_WRITE))
        return sink_is_idle(sink) ? qp->why.cause : CAUSE_NOT_YET;
    if (sink->next - sink->oldest == MAX_TRANSFERS ||
        (!sink_is_idle(sink) && sink->run_length >= TRANSFERS_PER_TURN && qp->extensions.context->flow_wanted))
        return CAUSE_NOT_YET;
    if (!sink_take_flow(qp, sink)) {
        qp->extensions.context->flow_wanted = true;
        return CAUSE_NO_FLOW;
    }
    sink_add(qp, sink,
             &(struct transfer){.address = request->address,
                                .rkey = request->rkey,
                                .length = request->dma_length,
                                .psn = request->psn & PSN_MASK});
    return CAUSE_NONE;
}

static void serve_read(struct qp *qp, const struct packet *request, const struct tid_grant *grant)
{
    if (grant->length <= request->dma_length && grant->offset <= request->dma_length - grant->length)
        source_add(qp, TID_READ, &(struct job){*grant, request->address + grant->offset, request->rkey, false});
}

static enum cause accept_read(struct qp *qp, const struct packet *request)
{
    struct tid_grant grant;

    if (tid_is_placing(qp))
        return diagnose(&qp->why, CAUSE_OPCODE_ORDER, request->opcode, OPERATION_TID);
    if (!tid_grant_parse(&grant, request))
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, request->length, 0);
    if (check_request(qp, request, IBV_ACCESS_REMOTE_READ))
        return grant.behind ? CAUSE_NOT_YET : qp->why.cause;
    serve_read(qp, request, &grant);
    return CAUSE_NONE;
}

enum cause tid_accept(struct qp *qp, const struct packet *request)
{
    struct tid *tid = state_of(qp);

    if (!tid)
        return CAUSE_NO_FLOW;
    if (qp->responder.operation != OPERATION_UNKNOWN)
        return diagnose(&qp->why, CAUSE_OPCODE_ORDER, request->opcode, qp->responder.operation);
    enum cause cause = request->opcode == OPCODE_TID_WRITE_REQUEST ? accept_write(qp, &tid->sinks[TID_WRITE], request)
                                                                   : accept_read(qp, request);
    if (!cause) {
        qp->responder.msn++;
        qp->responder.expected_psn = (qp->responder.expected_psn + 1) & PSN_MASK;
    }
    return cause;
}

void tid_repeat(struct qp *qp, const struct packet *request)
{
    struct tid_grant grant;

    if (!qp->extensions.tid)
        return;
    if (request->opcode == OPCODE_TID_WRITE_REQUEST)
        sink_acknowledge(qp, &qp->extensions.tid->sinks[TID_WRITE], 0);
    else if (tid_grant_parse(&grant, request) && qp->attr.qp_access_flags & IBV_ACCESS_REMOTE_READ)
        serve_read(qp, request, &grant);
}

/* A grant, a TID ACK or a TID NAK: each says how far the responder has come, and may ask for data. */
static void take_write_response(struct qp *qp, const struct packet *packet, uint64_t now)
{
    struct job job = {0};
    bool has_grant = tid_grant_parse(&job.grant, packet);
    uint32_t finished = has_grant ? job.grant.finished_psn : packet->kdeth.verbs_psn;

    tid_note_progress(qp, IBV_WR_RDMA_WRITE, finished, true, now);
    if (!has_grant || !job.grant.stuck)
        tid_note_progress(qp, IBV_WR_RDMA_WRITE, has_grant ? job.grant.psn : packet->kdeth.resync_psn, false, now);
    if (!qp->extensions.tid)
        return;
    if (has_grant && job.grant.repeated)
        congestion_lost(qp->congestion, PACKETS_AFTER_LOSS * qp_charge_unit(qp), now);
    if (has_grant)
        source_add(qp, TID_WRITE, &job);
    if (rd_atomics_outstanding(&qp->requester) == 0)
        stop_writing(qp);
}

void tid_receive(struct qp *qp, const struct packet *packet, bool marked, uint64_t now)
{
    struct tid *tid = qp->extensions.tid;

    if (!tid)
        return;
    if (packet->opcode == OPCODE_TID_WRITE_RESPONSE || packet->opcode == OPCODE_TID_ACK) {
        take_write_response(qp, packet, now);
    } else if (packet->opcode == OPCODE_TID_RESYNC) {
        grant_resync(qp, &tid->sinks[TID_WRITE], packet->psn);
    } else {
        if (marked)
            congestion_marked(&qp->extensions.context->budget, now);
        sink_take_data(qp, &tid->sinks[packet->opcode == OPCODE_TID_READ_RESPONSE ? TID_READ : TID_WRITE], packet, now);
    }
}
