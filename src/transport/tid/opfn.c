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
           (uint64_t)qp->attr.timeout << TIMEOUT_SHIFT | DIFFERENCES | (uint64_t)qp_job_key(qp) << JOB_KEY_SHIFT |
           MAX_SEGMENTS << 10 | MAX_SEGMENTS << 4 | FEATURE_TID_RDMA;
}

void opfn_start(struct qp *qp, uint8_t wr_opcode)
{
    if (qp->extensions.state == OPFN_PEER_UNKNOWN) {
        requester_begin_internal(qp, &(struct send_wqe){.opcode = wr_opcode});
    } else if (qp->extensions.state == OPFN_OFFERED) {
        struct send_wqe request = {.opcode = IBV_WR_ATOMIC_CMP_AND_SWP,
                                   .remote = {.address = OPFN_ADDRESS, .compare = own_parameters(qp)}};
        requester_begin_internal(qp, &request);
        qp->extensions.state = OPFN_REQUESTED;
    }
}

bool opfn_is_request(const struct qp *qp, const struct packet *request)
{
    return qp->extensions.context && request->opcode == OPCODE_COMPARE_SWAP && request->address == OPFN_ADDRESS &&
           request->rkey == 0 && (request->opfn || (request->compare & DIFFERENCES) == DIFFERENCES);
}

uint64_t opfn_negotiate(struct qp *qp, uint64_t parameters)
{
    struct extensions *extensions = &qp->extensions;

    if ((parameters & FEATURE_MASK) != FEATURE_TID_RDMA || (parameters & DIFFERENCES) != DIFFERENCES) {
        if (extensions->state != OPFN_AGREED)
            extensions->state = OPFN_DECLINED;
        return parameters & FEATURE_MASK;
    }
    qp->ops->count(qp, COUNTER_OPFN_AGREED, extensions->state != OPFN_AGREED);
    extensions->state = OPFN_AGREED;
    extensions->peer_job_key = parameters >> JOB_KEY_SHIFT & 0x3f;
    extensions->peer_timeout = parameters >> TIMEOUT_SHIFT & 0x1f;
    return own_parameters(qp);
}
