/*
 * Explains in plain words why a QP failed or is getting nowhere, and keeps quiet about races and teardown. Nothing
 * here waits for another process, and what is slow is left to diag/message.h.
 */
#pragma once

#include "diag/qp.h"

/* `find` gives the QP with a number, or NULL. Both need the control lock. A forked child calls it again. */
void explain_start(struct diag_qp *(*find)(uint32_t number));

/* `dqp` belongs to the event's QP, and is NULL if that is. */
void explain_event(struct worker *worker, struct diag_qp *dqp, const struct engine_event *event);

/* The QP is about to change state. Needs the worker's lock and the QP's. */
void explain_transition(struct diag_qp *dqp, enum ibv_qp_state to);

/* The connection manager has ended this QP's connection. Takes the QP's lock. */
void explain_disconnected(struct diag_qp *dqp);

/* A packet or a connection message came in another format than --link says. */
void explain_link_format(struct worker *worker, const struct path *path);
