/* What the checks share. */
#pragma once

#include "diag/check/check.h"
#include "diag/check/report.h"

/* What was known of a send when it was posted. */
struct send_record {
    struct site site;
    uint32_t crc;
    bool has_crc;
};

struct checks {
    struct diag_qp *dqp; /* NULL for an SRQ */
    const uint32_t *srq_users;
    struct key_table *keys;
    uint32_t pd;
    bool inherited;
    struct site_cache sites; /* the queue's lock covers it */

    /* The QP's lock covers these. */
    struct send_record *sends; /* one for each slot */
    uint32_t settled;          /* the program may reuse the buffers of the sends before this one */
    uint32_t signalled_end;    /* past the newest signalled send */
    struct last_write {
        uint64_t source, target;
        uint32_t length, crc, index;
        bool repeated;
    } last_write;

    /* The lock in queues.c covers the rest. */
    uint64_t receives_posted, receives_taken;
    struct list buffers; /* of posted receives, in the order in which they will be free */
    struct list uses;    /* of MRs */
};

static inline struct send_record *send_record_at(const struct checks *checks, uint32_t index)
{
    return &checks->sends[index & checks->dqp->engine->qp.sq.ring.mask];
}

/* Notes that the send with this index is the queue's latest to use an MR. */
void note_send_use(struct checks *checks, uint32_t lkey, uint32_t index);

/* Whether the locked QP's send may still need its buffers, for all that the program can know. */
bool send_is_in_use(const struct checks *checks, uint32_t index);
