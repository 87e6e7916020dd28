/* --check: bugs that an adapter lets pass. A QP or SRQ has `checks` only while it is on. */
#pragma once

#include "verbs/qp.h"

/* objects.c. These need the control lock, and do nothing without --check. */

void check_object_made(struct object *object);
/* The context is being closed, or with `at_exit` never was. */
void check_objects_left(struct context *context, bool at_exit);

/* report.c */

/* Reports what is left, and returns the status that the process should exit with. */
int check_at_exit(int status);

/* queues.c */

/* NULL without --check, or without memory. `vqp` is NULL for an SRQ, and `srq` for a QP. */
struct checks *checks_new(struct verbs_qp *vqp, struct srq *srq);
/* Forgets the posted work of a locked QP that is being reset. */
void checks_reset(struct checks *checks);
void checks_free(struct checks *checks);

void checks_before_fork(void);
void checks_after_fork(void);

/* These run under the queue's lock. The receives from `first` up to `end` have been posted. */
void check_receives(struct checks *checks, const struct ibv_recv_wr *first, const struct ibv_recv_wr *end);
void check_receive_taken(struct checks *checks);

/* The region is about to be deregistered. Needs the control lock. */
void check_deregistration(uint32_t lkey);

/* sends.c */

/* The send queue's slot for this index is about to be overwritten. Needs the QP's lock. */
void check_slot_claimed(struct checks *checks, uint32_t index);
/* As observe_posts. */
void check_sends(struct verbs_qp *vqp, uint32_t count);
/* The program is about to be given these completions. */
void check_polled(const struct ibv_wc *wc, uint32_t count);
/* A request is about to be delivered to this QP, which is not locked. */
void check_peer_spoke(struct verbs_qp *vqp);
