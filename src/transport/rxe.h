/*
 * Workarounds for Linux's Soft-RoCE driver, rxe; docs/verbs.md describes its faults. Adapters and uroce set the MigReq
 * bit and rxe never does, so a peer counts as rxe until a packet has the bit. wire/icrc.h computes its FLUSH's ICRC.
 */
#pragma once

#include "transport/internal.h"

static inline void rxe_note_packet(struct qp *qp, const struct packet *packet)
{
    qp->requester.rxe.ruled_out |= packet->migrated;
}

static inline bool wqe_is_empty_read(const struct send_wqe *wqe)
{
    return wqe->opcode == IBV_WR_RDMA_READ && wqe->length == 0;
}

/* For each WQE, once it has its PSNs. */
static inline void rxe_note_wqe(struct qp *qp, const struct send_wqe *wqe)
{
    if (wqe_is_empty_read(wqe))
        qp->requester.rxe.empty_read_end = wqe->end_psn;
}

/* rxe fails a repeated READ if it was empty and the newest READ or WRITE is not, or the other way round. */
static inline bool rxe_holds_back(const struct qp *qp, const struct send_wqe *wqe)
{
    const struct requester *requester = &qp->requester;

    if (requester->rxe.ruled_out)
        return false;
    if (wqe->length == 0 && opcode_has(wr_table[wqe->opcode].opcode, HAS_RETH))
        return rd_atomics_outstanding(requester) > 0;
    return requester->unacknowledged < requester->rxe.empty_read_end;
}

static inline void rxe_adjust_request(const struct qp *qp, const struct send_wqe *wqe, struct packet *request)
{
    /* rxe records an empty READ under key 0, and would not recognise a duplicate with another. */
    if (wqe_is_empty_read(wqe))
        request->rkey = 0;
    /* rxe drops a FLUSH with the standard ICRC. That goes first, and resends alternate between the two forms. */
    request->rxe_icrc = !qp->requester.rxe.ruled_out && qp->requester.probes % 2;
}

/* When rxe fails a READ half-way, its NAK has the request's first PSN, which may have been acknowledged already. */
static inline bool rxe_nak_names_oldest_wqe(const struct qp *qp, uint64_t psn)
{
    const struct requester *requester = &qp->requester;
    return requester->unacknowledged < requester->highest && psn >= oldest_wqe(qp)->first_psn &&
           psn < requester->highest;
}

/* rxe does not complete a message whose ACK comes while it is resending it, and no longer retries it either. */
static inline bool rxe_could_stall_on_ack(const struct packet *request)
{
    return !request->migrated && !request->ack_request && !opcode_has(request->opcode, ENDS_MESSAGE);
}
