/* What the checks share. */
#pragma once

#include "diag/check/check.h"
#include "diag/check/intervals.h"
#include "diag/check/report.h"

/* What was known of a send when it was posted. */
struct send_record {
    struct site site;
    uint64_t sum;
    bool has_sum;
    bool may_overtake; /* it changes memory behind READs that are open and have no fence after them */
    uint8_t inline_count;
    uint32_t reads_before, first_unfenced; /* `reads` and `fence` of struct fences at the time */
    struct ibv_data_buf inline_sources[4]; /* the first few */
};

/* The indices are the send queue's, and none is before `first_open`. */
struct fences {
    uint32_t reads;        /* READs and atomics ever posted */
    uint32_t first_open;   /* the program may know that all before it are complete */
    uint32_t fence;        /* the newest fenced request */
    uint32_t last_message; /* the newest SEND or WRITE */
    uint32_t ranges_end;   /* the open requests before it have their ranges in the trees */
    struct intervals read, keys, filled, filled_behind_fence;
    struct list unfenced, fenced; /* the ranges of the first three trees, and of the last; oldest first */
    uint32_t noticed_end;         /* of the responder's resources that a notice has been sent about */
};

struct read_depth {
    enum { PEER_DEPTH_UNKNOWN, PEER_DEPTH_KNOWN, PEER_DEPTH_UNTOLD } peer;
    uint32_t peer_limit;
    uint32_t most; /* that have been in flight */
    struct site most_site, own_site, dest_site;

    /* The responder's: the requests that came in one round, and where the rest of the last READ would start. */
    uint32_t arrived;
    uint64_t arrived_at, continuation;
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
    uint32_t claimed_end;      /* past the newest slot that has been written to */
    uint32_t signalled_end;    /* past the newest signalled send */
    struct last_write {
        uint64_t source, target, sum;
        uint32_t length, index;
        bool repeated;
    } last_write;
    struct fences fences;
    struct read_depth depth;

    /* The lock in queues.c covers the rest. */
    uint64_t receives_posted, receives_taken;
    struct list buffers; /* of posted receives, in the order in which they will be free */
    struct list uses;    /* of MRs */
};

static inline struct send_record *send_record_at(const struct checks *checks, uint32_t index)
{
    return &checks->sends[index & checks->dqp->engine->qp.sq.ring.mask];
}

static inline bool is_before(uint32_t index, uint32_t other)
{
    return (int32_t)(index - other) < 0;
}

/* All that follows needs the lock of the QP or SRQ. */

/* queues.c */

/* Notes that the send with this index is the queue's latest to use an MR. */
void note_send_use(struct checks *checks, uint32_t lkey, uint32_t index);
/* Where the queue's latest receive into a region was posted. */
bool find_receive_site(struct checks *checks, uint32_t lkey, struct site *site);
/* Where an element lies in the process, which its address does not say in a region with an IOVA; or 0. */
uintptr_t locate_sge(const struct checks *checks, const struct ibv_sge *sge);

/* sends.c */

/* Whether a send may still need its buffers, for all that the program can know. */
bool send_is_in_use(const struct checks *checks, uint32_t index);
void sends_note_reply(struct checks *checks);

/* stale.c */

void check_send_is_fresh(const struct checks *checks, const struct send_wqe *request, const struct site *site);
void check_receive_is_fresh(const struct checks *checks, const struct ibv_recv_wr *wr, const struct site *site);
void check_received(struct checks *queue, const struct receive_wqe *receive, const struct ibv_wc *wc);
void check_request_is_fresh(const struct checks *checks, const struct key_request *access);

/* fences.c */

/* The request at this index is being posted. Returns how many READs and atomics are open with it, if it is one. */
uint32_t check_order(struct checks *checks, uint32_t index);
void fences_note_reply(struct checks *checks);
void fences_reset(struct checks *checks);

enum hazard { HAZARD_OVERTAKES, HAZARD_INVALIDATES, HAZARD_SENDS, HAZARD_COPIES };
void report_missing_fence(const struct checks *checks, uint32_t index, uint32_t earlier, enum hazard hazard);

/* overtaking.c */

/* At the responder, whose current receive is completing. */
void check_landing(struct checks *checks, const struct checks *queue, const struct ibv_wc *wc);
/* At the responder, for a WRITE or atomic that it is about to serve. */
void check_remote_landing(struct checks *checks, const struct key_request *access, uint32_t psn);
/* At the requester, once a request that `may_overtake` has been delivered. */
void check_overtaking(const struct checks *checks, uint32_t index);

/* read_depth.c */

/* Returns whether check_ask_peer is to be called. */
bool check_read_depth(struct checks *checks, uint32_t open, const struct site *site);
void check_arriving_depth(struct checks *checks, const struct packet *request, uint64_t now);
