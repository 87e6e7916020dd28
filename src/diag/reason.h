/*
 * The words for each cause: what is wrong, a full stop, and the likely cure. They name a QP by its number, never as
 * "ours", because a peer on the same host may quote them.
 */
#pragma once

#include "diag/text.h"

/* A search of the key table for the MR that the program probably meant. */
struct key_search {
    struct key_table *keys; /* NULL if none is wanted */
    uint32_t pd;
    struct diagnosis why;
};

/* A diagnosis, and what it is about. The QP is locked. */
struct error_context {
    const struct qp *qp;
    const struct diagnosis *why;
    const struct send_wqe *request; /* NULL unless one of the QP's own failed */
    const struct packet *packet;    /* may be NULL */
    const struct path *path;        /* of a dropped packet */
    /* Set if the table is too large to search under a lock. The reason then lacks its reason_add_advice. */
    struct key_search *search;
};

/* reason.c */

/* Whose rules the transport has been given under --adapter, such as "the ConnectX". Set before any QP is made. */
extern struct rule_origins {
    const char *max_message_size, *invalidation;
} rule_origins;

void reason_add(struct text *text, const struct error_context *error);
void reason_add_link_format(struct text *text, uint8_t theirs, uint8_t ours);
void reason_add_psn(struct text *text, uint32_t theirs, uint32_t ours);

/* reason_key.c: the causes from CAUSE_KEY_UNKNOWN to CAUSE_MEMORY_FAULT, and CAUSE_QP_RIGHTS. */
void reason_add_access(struct text *text, const struct error_context *error);
/* Ends a reason with the cure. Without `searches` it leaves the table alone, and can only guess. */
void reason_add_advice(struct text *text, const struct key_search *search, bool searches);
/* Whether the request names one of this process's own regions as its target, yet goes to another process. */
bool reason_rkey_is_local(const struct qp *qp, const struct send_wqe *request);

/* reason_peer.c: adds why that peer does not answer, and returns whether the facts show a reason. */
struct qp_facts;
bool reason_add_silence(struct text *text, const struct qp *qp, const struct qp_facts *facts);
