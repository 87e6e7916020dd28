/* Feature negotiation, through a compare-and-swap that the program never sees. */
#include "transport/tid/internal.h"

#define OPFN_ADDRESS UINT64_MAX

enum {
    FEATURE_MASK = 0xf,
    FEATURE_TID_RDMA = 1,
    JOB_KEY_SHIFT = 16,
    TIMEOUT_SHIFT = 32,
    /* Where we differ from hfi1, in bits that it leaves 0. Our TID RDMA needs all three. */
    ANY_ALIGNMENT = 1 << 26,
    SELECTIVE_RESEND = 1 << 27,
    BUDGETED_GRANTS = 1 << 28,
    DIFFERENCES = ANY_ALIGNMENT | SELECTIVE_RESEND | BUDGETED_GRANTS,
};

static uint64_t own_parameters(const struct qp *qp)
{
    return (uint64_t)qpn_slot(qp->number) << 48 | (uint64_t)(MAX_SEGMENT_PACKETS - 1) << 37 |
           (uint64_t)qp->attr.timeout << TIMEOUT_SHIFT | DIFFERENCES |
           (uint64_t)job_key_of(qp->number) << JOB_KEY_SHIFT | MAX_SEGMENTS << 10 | MAX_SEGMENTS << 4 |
           FEATURE_TID_RDMA;
}

void opfn_start(struct qp *qp, uint8_t wr_opcode)
{
    if (opfn_of(qp)->state == OPFN_PEER_UNKNOWN) {
        requester_begin_internal(qp, &(struct send_wqe){.opcode = wr_opcode});
    } else if (opfn_of(qp)->state == OPFN_OFFERED) {
        struct send_wqe request = {.opcode = IBV_WR_ATOMIC_CMP_AND_SWP,
                                   .remote = {.address = OPFN_ADDRESS, .compare = own_parameters(qp)}};
        requester_begin_internal(qp, &request);
        opfn_of(qp)->state = OPFN_REQUESTED;
    }
}

/* The ICRC does not cover the bit, so only the newest packet's counts. */
void opfn_note_packet(struct qp *qp, const struct packet *packet)
{
    if (opfn_of(qp)->state <= OPFN_OFFERED)
        opfn_of(qp)->state = packet->opfn ? OPFN_OFFERED : OPFN_NOT_OFFERED;
}

static void agree(struct qp *qp, uint8_t peer_job_key)
{
    if (opfn_of(qp)->state != OPFN_AGREED)
        qp->ops->count(qp, COUNTER_OPFN_AGREED, 1);
    *opfn_of(qp) = (struct opfn){OPFN_AGREED, peer_job_key};
}

/* Only uroce has agreed with us, and its parameters follow from its QP number. */
void opfn_resume(struct qp *qp)
{
    if (opfn_of(qp)->state != OPFN_AGREED)
        agree(qp, job_key_of(qp->attr.dest_qp_num));
}

/* Takes the peer's parameters, from its request or its response. False if we cannot work with them. */
static bool negotiate(struct qp *qp, uint64_t parameters)
{
    struct opfn *opfn = opfn_of(qp);

    if ((parameters & FEATURE_MASK) != FEATURE_TID_RDMA || (parameters & DIFFERENCES) != DIFFERENCES) {
        if (opfn->state != OPFN_AGREED)
            opfn->state = OPFN_DECLINED;
        return false;
    }
    agree(qp, parameters >> JOB_KEY_SHIFT & 0x3f);
    return true;
}

static bool is_opfn_request(const struct packet *request)
{
    return request->opcode == OPCODE_COMPARE_SWAP && request->address == OPFN_ADDRESS && request->rkey == 0 &&
           (request->opfn || (request->compare & DIFFERENCES) == DIFFERENCES);
}

bool opfn_take_request(struct qp *qp, const struct packet *request)
{
    /* In the middle of a message, or without a free resource, plain RC refuses it like any other atomic. */
    if (!is_opfn_request(request) || qp->responder.operation != OPERATION_UNKNOWN || resources_are_full(qp))
        return false;
    bool agreed = negotiate(qp, request->compare);
    responder_queue_response(qp, request, agreed ? own_parameters(qp) : request->compare & FEATURE_MASK);
    return true;
}

void opfn_take_result(struct qp *qp, uint64_t parameters)
{
    negotiate(qp, parameters);
}
