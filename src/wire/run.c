#include "wire/run.h"

static uint32_t packet_size(const struct packet *run)
{
    return run->mtu ?: run->length;
}

bool run_is_open(const struct packet *run)
{
    uint32_t size = packet_size(run);

    if (size < MIN_MTU || size > MAX_MTU || size & (size - 1) || run->length & (size - 1))
        return false;
    if (!opcode_has(run->opcode, HAS_PAYLOAD) || opcode_has(run->opcode, ENDS_MESSAGE))
        return false;
    /* A run's KDETH header, AckReq and solicited bit are its last packet's. Congestion marks count one by one. */
    if (opcode_has(run->opcode, HAS_KDETH) && !run->kdeth.suppress_header)
        return false;
    return !run->ack_request && !run->solicited && !run->fecn && !run->becn;
}

static bool continues_segment(const struct packet *run, const struct packet *next)
{
    const struct kdeth *a = &run->kdeth, *b = &next->kdeth;

    if (next->psn != ((run->psn + packet_count(run)) & KDETH_PSN_MASK) || b->offset != a->offset + run->length)
        return false;
    if (opcode_has(next->opcode, HAS_AETH) && (next->syndrome != run->syndrome || next->msn != run->msn))
        return false;
    return a->version == b->version && a->interrupt == b->interrupt && a->token == b->token &&
           a->job_key == b->job_key && a->flow_psn == b->flow_psn && a->verbs_psn == b->verbs_psn &&
           a->flow_qp == b->flow_qp && a->verbs_qp == b->verbs_qp;
}

bool run_is_continued_by(const struct packet *run, const struct packet *next)
{
    uint32_t size = packet_size(run);

    if (!opcode_has(next->opcode, HAS_PAYLOAD) || opcode_has(next->opcode, STARTS_MESSAGE) ||
        opcode_of_part(next->opcode, false, false) != opcode_of_part(run->opcode, false, false))
        return false;
    if (next->length == 0 || next->length > size)
        return false;
    if (next->dest_qp != run->dest_qp || next->pkey != run->pkey || next->srq_number != run->srq_number ||
        next->migrated != run->migrated || next->opfn != run->opfn || next->fecn || next->becn)
        return false;
    if (opcode_has(next->opcode, HAS_KDETH))
        return continues_segment(run, next);
    /* A READ's last response has an AETH of its own. */
    return next->psn == ((run->psn + packet_count(run)) & PSN_MASK) && !opcode_has(next->opcode, HAS_AETH) &&
           (next->length == size || opcode_has(next->opcode, ENDS_MESSAGE));
}

/* The ONLY opcode that goes with a SEND's or WRITE's LAST. */
static uint8_t opcode_of_whole(uint8_t last)
{
    if (opcode_has(last, HAS_IETH))
        return (last & SERVICE_MASK) | OPCODE_SEND_ONLY_INVALIDATE;
    return last + (OPCODE_SEND_ONLY - OPCODE_SEND_LAST);
}

void run_extend(struct packet *run, const struct packet *next)
{
    run->mtu = (uint16_t)packet_size(run);
    run->length += next->length;
    run->solicited = next->solicited;
    run->ack_request = next->ack_request;
    if (opcode_has(next->opcode, HAS_KDETH))
        run->kdeth.suppress_header = next->kdeth.suppress_header;
    if (opcode_has(next->opcode, HAS_IMMEDIATE))
        run->immediate = next->immediate;
    if (opcode_has(next->opcode, HAS_IETH))
        run->invalidate_rkey = next->invalidate_rkey;
    if (opcode_has(next->opcode, ENDS_MESSAGE))
        run->opcode = opcode_has(run->opcode, STARTS_MESSAGE) ? opcode_of_whole(next->opcode) : next->opcode;
}
