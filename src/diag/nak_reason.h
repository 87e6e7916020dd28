/*
 * A NAK has room for only a code. So a responder that fails sends its reason to a requester on this host first, as a
 * notice on the control socket. The requester then finds it there without waiting.
 */
#pragma once

#include "diag/qp.h"
#include "diag/text.h"

/* Takes notices from now on. Needs the control lock. */
void nak_reasons_start(void);

/* These two run under the QP's lock. */

void nak_reason_send(const struct diag_qp *responder, const struct text *reason);

/* Adds the reason that the QP's peer has sent, and returns whether there is one. */
bool nak_reason_add(struct text *text, const struct diag_qp *requester);
