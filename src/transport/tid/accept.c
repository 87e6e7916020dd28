/* The responder's side of TID RDMA: checks and accepts requests, and keeps other kinds from overtaking a WRITE. */
#include "transport/tid/internal.h"

static bool write_is_arriving(const struct qp *qp)
{
    return tid_of(qp) && !sink_is_idle(&tid_of(qp)->sinks[TID_WRITE]);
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
    /* The WRITEs before this one were lost in a reset of the QP. To finish it would tell the peer that they are done.
     */
    bool follows_lost_write = request->kdeth.flow_psn & WRITE_IS_BEHIND && !sink_has_been_used(sink);
    if (follows_lost_write || sink->next - sink->oldest == MAX_TRANSFERS)
        return CAUSE_NOT_YET;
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

    if (write_is_arriving(qp))
        return diagnose(&qp->why, CAUSE_OPCODE_ORDER, request->opcode, OPERATION_TID);
    if (!tid_grant_parse(&grant, request))
        return diagnose(&qp->why, CAUSE_MESSAGE_LENGTH, request->length, 0);
    if (check_request(qp, request, IBV_ACCESS_REMOTE_READ))
        return grant.behind ? CAUSE_NOT_YET : qp->why.cause;
    if (!grant.behind)
        tid_of(qp)->sources[TID_READ].knows_serial = false;
    serve_read(qp, request, &grant);
    return CAUSE_NONE;
}

static enum cause accept_request(struct qp *qp, const struct packet *request)
{
    struct tid *tid = tid_make(qp);

    if (!tid)
        return CAUSE_NOT_YET;
    opfn_resume(qp);
    if (qp->responder.operation != OPERATION_UNKNOWN)
        return diagnose(&qp->why, CAUSE_OPCODE_ORDER, request->opcode, qp->responder.operation);
    enum cause cause = request->opcode == OPCODE_TID_WRITE_REQUEST ? accept_write(qp, &tid->sinks[TID_WRITE], request)
                                                                   : accept_read(qp, request);
    if (!cause) {
        qp->ops->count(qp, request->opcode == OPCODE_TID_WRITE_REQUEST ? COUNTER_WRITE_REQUESTS : COUNTER_READ_REQUESTS,
                       1);
        qp->responder.msn++;
        qp->responder.expected_psn = (qp->responder.expected_psn + 1) & PSN_MASK;
    }
    return cause;
}

bool tid_take_request(struct qp *qp, const struct packet *request)
{
    enum cause cause;

    if (opcode_has(request->opcode, HAS_KDETH))
        cause = accept_request(qp, request);
    else if (write_is_arriving(qp))
        cause = diagnose(&qp->why, CAUSE_OPCODE_ORDER, request->opcode, OPERATION_TID);
    else
        return opfn_take_request(qp, request);

    if (cause == CAUSE_NOT_YET)
        qp->responder.awaiting_resend = true; /* no NAK: the requester's probe brings it again */
    else if (cause)
        responder_refuse(qp, request->psn, request);
    return true;
}

/* A sink that has stalled has no timer, and starts again when the source shows that it is there. */
static void take_repeated_write(struct qp *qp, struct sink *sink)
{
    if (sink_has_been_used(sink))
        sink_acknowledge(qp, sink, 0);
    if (!sink->stalled)
        return;
    sink->owes_probe = qp->extension.owes_grants = true;
    if (!sink_is_stuck(sink))
        sink->rounds_without_data++;
}

void tid_take_repeated_request(struct qp *qp, const struct packet *request)
{
    struct tid_grant grant;

    if (request->opcode == OPCODE_TID_WRITE_REQUEST)
        take_repeated_write(qp, &tid_of(qp)->sinks[TID_WRITE]);
    else if (tid_grant_parse(&grant, request) && qp->attr.qp_access_flags & IBV_ACCESS_REMOTE_READ)
        serve_read(qp, request, &grant);
}
