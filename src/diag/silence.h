/* Chooses the best of what is known about why a QP gets no answer. */
#pragma once

#include "diag/peer_query.h"
#include "diag/text.h"

struct silence {
    struct text cause;
    bool is_known; /* `cause` is more than the usual list of things to check */
    /* What is left for silence_add_cause to find out, which takes the kernel's routes or interfaces. */
    bool checks_route, checks_loopback;
    struct path path;
};

/* These two run under the QP's lock. */

void silence_describe(struct silence *silence, const struct diag_qp *dqp, const struct qp_facts *peer, uint64_t waited);

/* Keeps a cause that has been explained, to repeat when the retries run out. */
void silence_remember(struct diag_qp *dqp, const struct text *cause);

/* For a thread that holds no lock of the data path. Adds the cause, and returns whether it is known. */
bool silence_add_cause(struct text *text, const struct silence *silence);
