/*
 * Header prediction: the requester, responder and completer, specialised for short packets that come in order on a
 * lossless link. A function that returns false has changed nothing that matters, and the general one then does the work
 * and explains any failure. The two may take turns on one QP at any packet.
 *
 * The host calls these only for an RC QP with no extension. They use no window, round-trip sample or clock, and touch
 * nothing that other QPs share but keys and completion queues. So they need no serialising across QPs.
 */
#pragma once

#include "transport/qp.h"
#include "wire/short_packet.h"

static inline struct send_wqe *qp_next_request(const struct qp *qp)
{
    return send_queue_at(&qp->sq, qp->sq.cursor);
}

/*
 * Describes the next request, whose opcode this is, if it may go at once. Its payload may fault, and stays pinned by
 * `*key` unless that is NULL. The caller unpins it.
 */
bool qp_predict_request(struct qp *qp, const struct send_wqe *wqe, unsigned wr_opcode, struct short_packet *packet,
                        struct key **key);

/* That request has left. If no timer runs, the host must then call qp_defer_timers. */
void qp_sent_predicted(struct qp *qp, struct send_wqe *wqe, const struct short_packet *packet);

static inline bool qp_has_timers(const struct qp *qp)
{
    return qp->requester.probe_at != NEVER;
}

/* The timers start when qp_expire is called at `time`, if they are needed still. Most requests are done with by then.
 */
static inline void qp_defer_timers(struct qp *qp, uint64_t time)
{
    qp->requester.probe_at = time;
    qp->requester.timers_deferred = true;
}

/* Describes the ACK that the QP owes, if it owes nothing else. Once that has left, the host clears `acks_owed`. */
bool qp_predict_ack(const struct qp *qp, struct short_packet *packet);

/* Whether a packet that came by this path may be given to the three below. */
bool qp_admits_predicted(const struct qp *qp, const struct path *path);

/* Taking the same ACK again does no harm. */
bool qp_take_predicted_ack(struct qp *qp, const struct short_packet *packet);

/* The host records the ACK between these two, as transport_ops.record_ack would. */
bool qp_place_predicted(struct qp *qp, const struct short_packet *packet, uint64_t *wr_id);
void qp_complete_predicted(struct qp *qp, const struct short_packet *packet, uint64_t wr_id);
