/* --check: bugs that an adapter lets pass. A QP or SRQ has `checks` only while it is on. */
#pragma once

#include "diag/qp.h"

/* queues.c */

/* NULL if there is no memory. `users` counts the QPs of the SRQ, under the control lock. */
struct checks *checks_for_qp(struct diag_qp *dqp);
struct checks *checks_for_srq(struct key_table *keys, uint32_t pd, const uint32_t *users);
/* In a forked child, whose copy of the QP has no work posted. */
void checks_inherit(struct checks *checks);
/* Forgets the posted work of a locked QP that is being reset. */
void checks_reset(struct checks *checks);
void checks_free(struct checks *checks);

void checks_before_fork(void);
void checks_after_fork(void);

/* These run under the queue's lock. The receives from `first` up to `end` have been posted. */
void check_receives(struct checks *checks, const struct ibv_recv_wr *first, const struct ibv_recv_wr *end);
void check_receive_taken(struct checks *checks);

/* A receive of the locked QP completes. `queue` is the QP's `checks` again, its SRQ's, or NULL. */
void check_receive_completed(struct checks *checks, struct checks *queue, const struct ibv_wc *wc);

/* The MR is about to be deregistered. Needs the control lock. */
void check_deregistration(uint32_t lkey);

/* sends.c */

/* The send queue's slot for this index is about to be overwritten. Needs the QP's lock. */
void check_slot_claimed(struct checks *checks, uint32_t index);
/* This many requests have been filled in, and are about to be posted. Needs the QP's lock. Returns whether to ask. */
bool check_sends(struct checks *checks, uint32_t count);
/* The program is about to be given a send completion of the QP. Needs the QP's lock. */
void check_polled(struct checks *checks);

/* fences.c: this is about to be added to the inline data of a request that is being filled in. */
void check_inline_source(struct checks *checks, const struct send_wqe *request, const void *data, size_t length);

/* read_depth.c: asks the peer for its max_dest_rd_atomic, and waits. Neither the QP nor the worker may be locked. */
void check_ask_peer(struct checks *checks);

/* overtaking.c: as the handler of control_socket_handle_notices. It ignores other kinds of notice. */
void check_take_notice(const void *body, size_t size);
/* For a forked child. */
void check_forget_notices(void);

/* requests.c */

/* The attributes in `mask` have just been changed. Needs the QP's lock. */
void check_modified(struct checks *checks, int mask, uint32_t port_mtu);
/* A request is about to be delivered to the QP, which is not locked. */
void check_peer_request(struct checks *checks, const struct packet *request, uint64_t now);
