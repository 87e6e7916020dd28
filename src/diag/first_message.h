/*
 * A UC or UD message to a loopback address that another host gave is lost without any error. So each such QP's first
 * message is checked for a destination that is missing on this host. These run under the QP's lock.
 */
#pragma once

#include "diag/qp.h"

/* Comes before the message is sent, since its receiver may leave as soon as it has it. */
void first_message_check(struct diag_qp *dqp, const struct path *path, uint32_t dest_qp);

/* These two also need the worker's lock. The second is for a QP that is about to be reset or destroyed. */
void first_message_review(struct diag_qp *dqp);
void first_message_note_reset(const struct diag_qp *dqp);
