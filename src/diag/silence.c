#include "diag/silence.h"

#include <stdlib.h>

#include "diag/loopback.h"
#include "diag/reason.h"
#include "link/known_cause.h"
#include "os/clock.h"
#include "os/lab_state.h"

/* A peer that could never be reached may have stopped sending this long before our own first request. */
#define CAUSE_LIFETIME MILLISECONDS(10000)

void silence_remember(struct diag_qp *dqp, const struct text *cause)
{
    free(dqp->explain.silence_cause);
    dqp->explain.silence_cause = strdup(cause->bytes);
    dqp->explain.silence_accepted = accepted_packets(dqp);
}

/* Adds what an earlier message has said about this QP, unless a packet has come through since. */
static bool add_cause_of_qp(struct text *text, const struct diag_qp *dqp)
{
    if (!dqp->explain.silence_cause || dqp->explain.silence_accepted != accepted_packets(dqp))
        return false;
    text_add(text, "%s", dqp->explain.silence_cause);
    return true;
}

/* Adds what an earlier message has said about the peer's address. */
static bool add_cause_of_address(struct text *text, const struct diag_qp *dqp)
{
    const struct qp *qp = &dqp->engine->qp;
    uint64_t since = qp->requester.heard_at;
    struct known_cause known;

    if (!accepted_packets(dqp))
        since -= MIN(since, CAUSE_LIFETIME);
    if (!known_cause_find(&dqp->engine->worker->links, &qp->path.destination, qp->number, since, &known))
        return false;
    text_add(text, "%s", known.text);
    return true;
}

void silence_describe(struct silence *silence, const struct diag_qp *dqp, const struct qp_facts *peer, uint64_t waited)
{
    const struct qp *qp = &dqp->engine->qp;
    struct text *text = &silence->cause;
    bool is_found = peer->status == PEER_FOUND || peer->status == PEER_SILENT;

    *silence = (struct silence){.is_known = true, .path = qp->path};
    if (port_is_down(dqp->engine->port)) {
        text_add(text, "the port of %s is down. Bring it up", dqp->engine->port->name);
        return;
    }
    char in_lab[LAB_CAUSE_SIZE];
    if (lab_explain_silence(&qp->path.source, &qp->path.destination, in_lab)) {
        text_add(text, "%s", in_lab);
        return;
    }
    /* What the peer says now is best. But its absence may only follow from an earlier cause. */
    if (is_found && reason_add_silence(text, qp, peer))
        return;
    silence->checks_route = !is_found;
    if (!is_found && add_cause_of_qp(text, dqp))
        return;
    if (add_cause_of_address(text, dqp))
        return;

    silence->checks_loopback = !is_found && !accepted_packets(dqp);
    silence->is_known = reason_add_silence(text, qp, peer);
    if (!silence->is_known) {
        struct diagnosis why = {.cause = CAUSE_NO_ANSWER, .actual = waited};
        reason_add(text, &(struct error_context){.qp = qp, .why = &why});
    }
}

bool silence_add_cause(struct text *text, const struct silence *silence)
{
    if (silence->checks_route && loopback_add_remote_destination(text, &silence->path))
        return true;
    text_add(text, "%s", silence->cause.bytes);
    if (!silence->checks_loopback || !loopback_may_be_remote(&silence->path))
        return silence->is_known;
    loopback_add_hint(text, &silence->path);
    return silence->is_known || loopback_leads_here(&silence->path);
}
