/*
 * Says why a connect may be getting no answer, long before it fails. It watches addresses and not connections: one
 * that answers anything is only slow. The control lock covers it.
 */
#pragma once

#include "cm/cm.h"

/* A REQ or SIDR_REQ has been sent, for the first time or again. */
void unanswered_sent(const struct path *path, uint64_t now);

/* A message has come from this address. */
void unanswered_heard(const struct gid *address);

uint64_t unanswered_deadline(void);
void unanswered_review(const struct cm *cm, uint64_t now);

/* The connection has used up its retries. */
void unanswered_explain_timeout(const struct cm_connection *connection);

/* For a forked child. */
void unanswered_forget(void);
