#include "diag/silence.h"

#include <stdlib.h>

#include "diag/loopback.h"
#include "diag/reason.h"
#include "link/known_cause.h"
#include "os/clock.h"
#include "verbs/adapter.h"
#include "verbs/qp.h"

/* A peer that could never be reached may have stopped sending this long before our own first request. */
#define CAUSE_LIFETIME MILLISECONDS(10000)

void silence_remember(struct verbs_qp *vqp, const struct text *cause)
{
    free(vqp->trouble.silence_cause);
    vqp->trouble.silence_cause = strdup(cause->bytes);
    vqp->trouble.silence_accepted = accepted_packets(vqp);
}

/* Adds what an earlier message has said about this QP, unless a packet has come through since. */
static bool add_cause_of_qp(struct text *text, const struct verbs_qp *vqp)
{
    if (!vqp->trouble.silence_cause || vqp->trouble.silence_accepted != accepted_packets(vqp))
        return false;
    text_add(text, "%s", vqp->trouble.silence_cause);
    return true;
}

/* Adds what an earlier message has said about the peer's address. */
static bool add_cause_of_address(struct text *text, const struct verbs_qp *vqp)
{
    const struct qp *qp = &vqp->engine.qp;
    uint64_t since = qp->requester.heard_at;
    struct known_cause known;

    if (!accepted_packets(vqp))
        since -= MIN(since, CAUSE_LIFETIME);
    if (!known_cause_find(&adapter_worker()->links, &qp->path.destination, qp->number, since, &known))
        return false;
    text_add(text, "%s", known.text);
    return true;
}

bool silence_add_cause(struct text *text, const struct verbs_qp *vqp, const struct qp_facts *peer, uint64_t waited)
{
    const struct qp *qp = &vqp->engine.qp;
    bool is_found = peer->status == PEER_FOUND || peer->status == PEER_SILENT;

    if (vqp->device->port.down) {
        text_add(text, "the port of %s is down. Bring it up", vqp->device->ibv.name);
        return true;
    }
    /* What the peer says now is best. But its absence may only follow from an earlier cause. */
    if (is_found && reason_add_silence(text, qp, peer))
        return true;
    if (!is_found && (loopback_add_remote_destination(text, &qp->path) || add_cause_of_qp(text, vqp)))
        return true;
    if (add_cause_of_address(text, vqp))
        return true;

    bool has_reason = reason_add_silence(text, qp, peer);
    struct diagnosis why = {.cause = CAUSE_NO_ANSWER, .actual = waited};
    if (!has_reason)
        reason_add(text, &(struct incident){.qp = qp, .why = &why});
    if (is_found || accepted_packets(vqp) || !loopback_may_be_remote(&qp->path))
        return has_reason;
    loopback_add_hint(text, &qp->path);
    return has_reason || loopback_leads_here(&qp->path);
}
