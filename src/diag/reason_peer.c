/* The words for a peer on this host that does not answer. */
#include "diag/peer_query.h"
#include "diag/reason.h"
#include "os/log.h"

static bool add_mismatch(struct text *text, const struct qp *qp, const struct qp_facts *facts)
{
    uint32_t psn = qp->requester.unacknowledged & PSN_MASK;

    if (facts->port_down)
        text_add(text, "the peer's port is down. Bring it up");
    else if (facts->service != qp->service)
        text_add(text, "the peer's QP is %s, not %s. Give both the same qp_type", service_name(facts->service),
                 service_name(qp->service));
    else if (facts->state < IBV_QPS_RTR)
        text_add(text, "the peer's QP is %sin %s. Wait until it has reached RTR before sending",
                 facts->state == IBV_QPS_INIT ? "still " : "", state_name(facts->state));
    else if (facts->failure[0])
        text_add(text, "the peer's QP had already failed: %s", facts->failure);
    else if (facts->state == IBV_QPS_ERR)
        text_add(text, "the peer has moved its QP to ERR, as a disconnect does. Finish sending before it does so");
    else if (facts->dest_qp != qp->number)
        text_add(text,
                 "the peer's QP is connected to QP 0x%x, not to this one. Each side's dest_qp_num must be the "
                 "other's qp_num",
                 facts->dest_qp);
    else if (!gid_equal(&facts->address, &qp->path.destination) || !gid_equal(&facts->peer_address, &qp->path.source))
        text_add(text,
                 "the peer's QP is at %s and connected to %s, but this one is at %s. Each side's dgid must be "
                 "the GID at the other's sgid_index",
                 gid_text(&facts->address).text, gid_text(&facts->peer_address).text, gid_text(&qp->path.source).text);
    else if (!facts->started && facts->expected_psn != psn)
        reason_add_psn(text, facts->expected_psn, psn);
    else
        return false;
    return true;
}

bool reason_add_silence(struct text *text, const struct qp *qp, const struct qp_facts *facts)
{
    if (facts->status == PEER_UNKNOWN)
        return false;
    if (facts->status == PEER_NO_PROCESS)
        text_add(text, "the peer's QP does not exist: its process has exited, or dest_qp_num is wrong. Keep the peer "
                       "running, with the same --port, until the completion has arrived");
    else if (facts->status == PEER_SILENT)
        text_add(text, "the peer's process does not respond. If it is stopped in a debugger, set timeout to 0 to wait "
                       "for ever");
    else if (facts->format != qp->path.format)
        reason_add_link_format(text, facts->format, qp->path.format);
    else if (facts->status == PEER_NO_QP)
        text_add(text, "the peer's QP does not exist: it was destroyed, or dest_qp_num is wrong. Keep it until the "
                       "completion has arrived");
    else
        return add_mismatch(text, qp, facts);
    return true;
}
