/* TID RDMA as an extension of RC: a QP's state, the dispatch of packets, and the table of hooks. */
#include <stdlib.h>

#include "transport/tid/internal.h"

void tid_context_init(struct tid_context *context, uint32_t budget, uint64_t seed)
{
    *context = (struct tid_context){.free_flows = UINT32_MAX, .min_length = TID_MIN_LENGTH};
    congestion_init(&context->budget, budget, true);
    for (unsigned i = 0; i < TID_FLOWS; i++)
        context->generations[i] = (uint32_t)(random_next(&seed) % GENERATION_MASK);
    context->seed = seed;
}

struct tid *tid_make(struct qp *qp)
{
    if (tid_of(qp))
        return tid_of(qp);
    struct tid *tid = calloc(1, sizeof *tid);
    if (!tid)
        return NULL;
    tid->random = context_of(qp)->seed ^ (uint64_t)qp->number << 32 ^ qp->responder.expected_psn;
    for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
        tid->sinks[direction].direction = direction;
        tid->sinks[direction].probe_at = NEVER;
    }
    attachment_of(qp)->tid = tid;
    return tid;
}

static void reset(struct qp *qp)
{
    struct tid *tid = tid_of(qp);

    if (tid) {
        tid_stop_writing(qp);
        for (enum direction direction = 0; direction < DIRECTIONS; direction++)
            sink_release(qp, &tid->sinks[direction]);
        free(tid);
    }
    *attachment_of(qp) = (struct attachment){.context = context_of(qp)};
}

static bool recognises(const struct qp *qp, const struct packet *packet)
{
    return opcode_has(packet->opcode, HAS_KDETH) && opfn_of(qp)->state == OPFN_AGREED &&
           packet->kdeth.version == KDETH_VERSION && packet->kdeth.job_key == qp_job_key(qp);
}

static void dispatch(struct qp *qp, struct tid *tid, const struct packet *packet, bool marked, uint64_t now)
{
    switch (packet->opcode) {
    case OPCODE_TID_WRITE_REQUEST:
    case OPCODE_TID_READ_REQUEST:
        tid_take_repeated_request(qp, packet);
        break;
    case OPCODE_TID_WRITE_RESPONSE:
    case OPCODE_TID_ACK:
        tid_take_write_response(qp, packet, now);
        break;
    case OPCODE_TID_RESYNC:
        grant_resync(qp, &tid->sinks[TID_WRITE], packet->psn);
        break;
    default:
        if (marked)
            congestion_marked(&context_of(qp)->budget, now);
        sink_take_data(qp, &tid->sinks[packet->opcode == OPCODE_TID_READ_RESPONSE ? TID_READ : TID_WRITE], packet, now);
    }
}

static bool receive(struct qp *qp, const struct packet *packet, bool marked, uint64_t now)
{
    opfn_note_packet(qp, packet);
    if (!opcode_has(packet->opcode, HAS_KDETH))
        return false;
    /* Only the two requests are in the PSN sequence. The responder puts new ones in order, and calls take_request. */
    if (opcode_has(packet->opcode, HAS_RETH) && psn_distance(packet->psn, qp->responder.expected_psn) >= 0)
        return false;
    if (tid_of(qp))
        dispatch(qp, tid_of(qp), packet, marked, now);
    tid_assert_invariants(qp);
    return true;
}

static const struct extension_ops hooks = {
    .recognises = recognises,
    .receive = receive,
    .admit = tid_admit,
    .send_request = tid_send_request,
    .take_result = opfn_take_result,
    .before_fatal_nak = tid_before_fatal_nak,
    .take_request = tid_take_request,
    .send_data = tid_send_data,
    .send_grants = tid_send_grants,
    .expire = tid_expire,
    .reset = reset,
};

void tid_attach(struct qp *qp, struct tid_context *context)
{
    assert(!qp->extension.ops && (!context || qp->type == IBV_QPT_RC));
    struct attachment *attachment = context ? malloc(sizeof *attachment) : NULL;
    if (!attachment)
        return;
    *attachment = (struct attachment){.context = context};
    qp->extension = (struct extension){.ops = &hooks, .state = attachment, .deadline = NEVER};
}

void tid_detach(struct qp *qp)
{
    assert(!qp->extension.ops || !tid_of(qp));
    free(qp->extension.state);
    qp->extension = (struct extension){.deadline = NEVER};
}
