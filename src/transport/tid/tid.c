/* TID RDMA as an extension of RC: a QP's state, the dispatch of packets, and the table of hooks. */
#include <stdlib.h>

#include "transport/tid/internal.h"

void tid_context_init(struct tid_context *context, uint32_t budget, uint64_t seed)
{
    *context = (struct tid_context){.budget = MAX(budget, MAX_MTU),
                                    .generation = (uint32_t)(random_next(&seed) % GENERATION_MASK),
                                    .min_length = TID_MIN_LENGTH,
                                    .max_flows = TID_FLOWS};
    context->seed = seed;
}

void tid_peer_init(struct tid_peer *peer, const struct path_traits *traits)
{
    *peer = (struct tid_peer){0};
    congestion_init(&peer->inbound, traits);
}

struct tid *tid_make(struct qp *qp)
{
    if (tid_of(qp))
        return tid_of(qp);
    struct tid *tid = calloc(1, sizeof *tid);
    if (!tid)
        return NULL;
    uint32_t generation = context_of(qp)->generation++ % GENERATION_MASK;
    tid->random = context_of(qp)->seed ^ (uint64_t)qp->number << 32 ^ generation;
    for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
        tid->sinks[direction].direction = direction;
        tid->sinks[direction].generation = generation;
        tid->sinks[direction].probe_at = NEVER;
    }
    attachment_of(qp)->tid = tid;
    return tid;
}

static void reset(struct qp *qp)
{
    struct tid *tid = tid_of(qp);

    if (tid) {
        tid_give_flow_back(qp);
        for (enum direction direction = 0; direction < DIRECTIONS; direction++)
            sink_release(qp, &tid->sinks[direction]);
        free(tid);
    }
    *attachment_of(qp) = (struct attachment){.context = context_of(qp), .peer = peer_of(qp)};
}

/* A request may come from a peer that negotiated before this QP was reset. */
static bool recognises(const struct qp *qp, const struct packet *packet)
{
    enum opfn_state state = opfn_of(qp)->state;
    bool is_expected = state == OPFN_AGREED || (state != OPFN_DECLINED && opcode_has(packet->opcode, HAS_RETH));

    return opcode_has(packet->opcode, HAS_KDETH) && is_expected && packet->kdeth.version == KDETH_VERSION &&
           packet->kdeth.job_key == job_key_of(qp->number);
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
            congestion_marked(&peer_of(qp)->inbound, now);
        sink_take_data(qp, &tid->sinks[packet->opcode == OPCODE_TID_READ_RESPONSE ? TID_READ : TID_WRITE], packet, now);
    }
}

static bool is_for_requester(const struct packet *packet)
{
    return packet->opcode == OPCODE_TID_WRITE_RESPONSE || packet->opcode == OPCODE_TID_ACK ||
           packet->opcode == OPCODE_TID_READ_RESPONSE;
}

static bool receive(struct qp *qp, const struct packet *packet, bool marked, uint64_t now)
{
    opfn_note_packet(qp, packet);
    if (!opcode_has(packet->opcode, HAS_KDETH))
        return false;
    /* Only the two requests are in the PSN sequence. The responder puts new ones in order, and calls take_request. */
    if (opcode_has(packet->opcode, HAS_RETH) && psn_distance(packet->psn, qp->responder.expected_psn) >= 0)
        return false;
    if (is_for_requester(packet))
        qp->requester.answered_at = now;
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
    .silent_since = tid_silent_since,
    .take_result = opfn_take_result,
    .before_fatal_nak = tid_before_fatal_nak,
    .take_request = tid_take_request,
    .send_data = tid_send_data,
    .send_grants = tid_send_grants,
    .expire = tid_expire,
    .reset = reset,
};

void tid_attach(struct qp *qp, struct tid_context *context, struct tid_peer *peer)
{
    assert(!qp->extension.ops && (!context || qp->type == IBV_QPT_RC));
    struct attachment *attachment = context ? malloc(sizeof *attachment) : NULL;
    if (!attachment)
        return;
    *attachment = (struct attachment){.context = context, .peer = peer};
    qp->extension = (struct extension){.ops = &hooks, .state = attachment, .deadline = NEVER};
}

/* What is under way belongs to the old path. It arrives uncharged, or is granted again. */
void tid_set_peer(struct qp *qp, struct tid_peer *peer)
{
    if (!qp->extension.ops)
        return;
    if (tid_of(qp)) {
        tid_give_flow_back(qp);
        for (enum direction direction = 0; direction < DIRECTIONS; direction++)
            budget_release(qp, &tid_of(qp)->sinks[direction]);
    }
    attachment_of(qp)->peer = peer;
}

void tid_detach(struct qp *qp)
{
    assert(!qp->extension.ops || !tid_of(qp));
    free(qp->extension.state);
    qp->extension = (struct extension){.deadline = NEVER};
}
