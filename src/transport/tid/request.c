/* The requester's side of TID RDMA: which WQEs it carries, their requests, and their completion. */
#include "transport/tid/internal.h"

#define MAX_GRANT_INTERVAL MILLISECONDS(250)

void tid_give_flow_back(struct qp *qp)
{
    if (tid_of(qp)->has_flow)
        peer_of(qp)->flows--;
    tid_of(qp)->has_flow = false;
}

/* Flows bound the memory and the probes of both ends. Threads that post at once may take a few too many. */
static bool take_flow(struct qp *qp, struct tid *tid)
{
    if (tid->has_flow)
        return true;
    if (peer_of(qp)->flows >= context_of(qp)->max_flows) {
        qp->ops->count(qp, COUNTER_TID_FLOWS_EXHAUSTED, 1);
        return false;
    }
    peer_of(qp)->flows++;
    tid->has_flow = true;
    return true;
}

/* A plain WRITE with a bad L_Key fails unseen by the peer. A TID WRITE would leave it waiting for data. */
static bool has_valid_source(struct qp *qp, const struct send_wqe *wqe)
{
    struct span span;

    if (wqe_span(qp, wqe, 0, wqe->length, &span))
        return false;
    span_release(&span);
    return true;
}

/* False if something is lacking. The request is then sent as a plain one. */
static bool reserve(struct qp *qp, const struct send_wqe *wqe)
{
    struct tid *tid = wqe_inspect(qp, wqe) == IBV_WC_SUCCESS ? tid_make(qp) : NULL;

    return tid && (wqe->opcode == IBV_WR_RDMA_READ || has_valid_source(qp, wqe)) && take_flow(qp, tid);
}

/* A sink has few segments under way, and a WRITE takes two round trips. Plain RC fills a long path better. */
static bool path_suits(const struct qp *qp, uint64_t now)
{
    const struct rtt *rtt = &qp->congestion->rtt;

    return !rtt_is_long(rtt) || rtt_loses_often(rtt, now) || rtt_loses_often(&peer_of(qp)->inbound.rtt, now);
}

static bool is_eligible(const struct qp *qp, const struct send_wqe *wqe, uint64_t now)
{
    if (wqe->opcode != IBV_WR_RDMA_WRITE && wqe->opcode != IBV_WR_RDMA_READ)
        return false;
    if (wqe->length < context_of(qp)->min_length || wqe->length > MAX_MESSAGE_SIZE || !path_suits(qp, now))
        return false;
    /* A peer whose QP number has no slot is another adapter, and is not worth an OPFN probe. */
    if (opfn_of(qp)->state == OPFN_PEER_UNKNOWN)
        return qpn_slot(qp->attr.dest_qp_num) != 0;
    return opfn_of(qp)->state != OPFN_NOT_OFFERED && opfn_of(qp)->state != OPFN_DECLINED;
}

/*
 * TID data travels outside the PSN sequence, so order needs waits. A TID request may follow plain SENDs and WRITEs, or
 * TID requests of its own kind. Nothing else may follow it.
 */
bool tid_admit(struct qp *qp, struct send_wqe *wqe, uint64_t now)
{
    const struct send_wqe *previous = send_queue_at(&qp->sq, qp->sq.fresh - 1);
    bool follows_tid = qp->sq.oldest != qp->sq.fresh && wqe_is_extended(previous);
    uint32_t outstanding = rd_atomics_outstanding(&qp->requester);

    if (wqe_is_extended(wqe) || !is_eligible(qp, wqe, now))
        return !follows_tid;
    if (opfn_of(qp)->state != OPFN_AGREED) {
        if (!has_outstanding_wqe(qp))
            opfn_start(qp, wqe->opcode);
        return false;
    }
    if (outstanding && !(follows_tid && previous->opcode == wqe->opcode))
        return false;
    if (outstanding >= (wqe->opcode == IBV_WR_RDMA_WRITE ? TID_MAX_WRITES : rd_atomic_limit(qp)))
        return false;
    if (!reserve(qp, wqe))
        return !follows_tid;
    if (!outstanding)
        tid_of(qp)->granted_at = 0;
    wqe->flags |= WQE_EXTENDED;
    return true;
}

void tid_note_progress(struct qp *qp, unsigned wr_opcode, uint32_t psn, bool finished, uint64_t now)
{
    struct requester *requester = &qp->requester;
    uint64_t named = requester->unacknowledged + ((psn - requester->unacknowledged) & PSN_MASK);

    if (named >= requester->highest)
        return;
    /* TID requests are the newest outstanding WQEs, with a PSN each. */
    uint64_t age = requester->assigned - named;
    if (age > qp->sq.fresh - qp->sq.oldest ||
        !wqe_is_tid(send_queue_at(&qp->sq, qp->sq.fresh - (uint32_t)age), wr_opcode))
        return;
    completer_acknowledge(qp, named);
    while (finished && qp->state != IBV_QPS_ERR && requester->unacknowledged <= named)
        completer_advance(qp, requester->unacknowledged + 1);
    if (qp->state == IBV_QPS_ERR)
        return;
    if (qp->sq.oldest == qp->sq.fresh)
        tid_give_flow_back(qp);
    /* A WRITE that waits for its turn has its probes answered, unless a queue drops them. So this was an outage. */
    if (requester->silent && !rtt_queue_delay(&qp->congestion->rtt, now))
        tid_of(qp)->granted_at = 0;
    requester->probe_end = 0;
    retry_progress(qp, now);
    qp_check_drained(qp);
}

static bool send_read_request(struct qp *qp, const struct send_wqe *wqe)
{
    struct sink *sink = &tid_of(qp)->sinks[TID_READ];
    uint32_t index = sink->oldest;

    while (index != sink->next && sink_transfer(sink, index)->wqe != wqe)
        index++;
    bool is_new = index == sink->next, owed_grants = qp->extension.owes_grants;
    if (is_new)
        sink_add(qp, sink,
                 &(struct transfer){.address = wqe->remote.address,
                                    .rkey = wqe->remote.rkey,
                                    .length = wqe->length,
                                    .psn = wqe->first_psn & PSN_MASK,
                                    .wqe = wqe});
    if (grant_probe(qp, sink, index))
        return true;
    /* Nothing may be granted for a request that has not left. */
    if (is_new) {
        sink->next--;
        sink->packets = sink_transfer(sink, sink->next)->first_packet;
        qp->extension.owes_grants = owed_grants;
    }
    return false;
}

static bool send_write_request(struct qp *qp, const struct send_wqe *wqe)
{
    struct packet request;

    /* Once for each timeout, or it could take the only room on a link that is nearly full. */
    if (wqe == oldest_wqe(qp) && qp->requester.retries && tid_of(qp)->resynced_for != qp->requester.retry_at) {
        tid_of(qp)->resynced_for = qp->requester.retry_at;
        source_resync(qp);
    }
    bool is_behind = rd_atomics_outstanding(&qp->requester) && oldest_rd_atomic_end(&qp->requester) <= wqe->first_psn;
    if (!rd_atomics_outstanding(&qp->requester))
        tid_of(qp)->sources[TID_WRITE].knows_serial = false;
    tid_start_packet(qp, &request, OPCODE_TID_WRITE_REQUEST, wqe->first_psn & PSN_MASK);
    request.ack_request = true;
    request.address = wqe->remote.address;
    request.rkey = wqe->remote.rkey;
    request.dma_length = wqe->length;
    request.kdeth.flow_psn = is_behind ? WRITE_IS_BEHIND : 0;
    return qp_emit_bare(qp, &request);
}

bool tid_send_request(struct qp *qp, const struct send_wqe *wqe)
{
    bool sent = wqe->opcode == IBV_WR_RDMA_READ ? send_read_request(qp, wqe) : send_write_request(qp, wqe);

    if (sent && wqe->first_psn < qp->requester.highest)
        qp->ops->count(qp, COUNTER_TID_PROBES, 1);
    return sent;
}

/* A READ waits for nothing while its sink has no room to grant. A WRITE waits for its turn at the peer's sink. */
uint64_t tid_silent_since(struct qp *qp, uint64_t now)
{
    struct tid *tid = tid_of(qp);
    const struct sink *sink = &tid->sinks[TID_READ];

    if (oldest_wqe(qp)->opcode == IBV_WR_RDMA_WRITE) {
        uint64_t turn = (uint64_t)SEGMENTS_PER_WINDOW * peer_of(qp)->grant_interval;
        bool has_data_to_send = tid->sources[TID_WRITE].oldest != tid->sources[TID_WRITE].next;
        return has_data_to_send ? now : MIN(now, qp->requester.heard_at + turn);
    }
    if (sink->stalled || sink_is_idle(sink) || sink_is_stuck(sink))
        return 0;
    /* The sink probes first. */
    const struct rtt *rtt = &peer_of(qp)->inbound.rtt;
    return sink_awaits_data(sink) ? MIN(now, rtt_silent_since(rtt, sink->heard_at) + rtt_probe_delay(rtt)) : now;
}

/* A request is refused only after the TID WRITEs before it, whose TID ACK may have been lost. */
void tid_before_fatal_nak(struct qp *qp, uint32_t psn, uint64_t now)
{
    tid_note_progress(qp, IBV_WR_RDMA_WRITE, psn - 1, true, now);
}

static void note_new_segment(struct qp *qp, uint64_t now)
{
    struct tid_peer *peer = peer_of(qp);
    uint64_t interval = tid_of(qp)->granted_at ? MIN(now - MIN(now, tid_of(qp)->granted_at), MAX_GRANT_INTERVAL) : 0;

    peer->grant_interval = MAX((uint32_t)interval, peer->grant_interval - peer->grant_interval / 16);
    tid_of(qp)->granted_at = qp->congestion->rtt.busy_at = now;
}

static void take_write_grant(struct qp *qp, const struct tid_grant *grant, uint64_t now)
{
    tid_note_progress(qp, IBV_WR_RDMA_WRITE, grant->finished_psn, true, now);
    if (!grant->stuck)
        tid_note_progress(qp, IBV_WR_RDMA_WRITE, grant->psn, false, now);
    if (!tid_of(qp))
        return;
    if (grant->repeated)
        rtt_note_loss(&qp->congestion->rtt, now);
    else if (grant->wanted)
        note_new_segment(qp, now);
    source_add(qp, TID_WRITE, &(struct job){.grant = *grant});
}

void tid_take_write_response(struct qp *qp, const struct packet *packet, uint64_t now)
{
    struct tid_grant grant;

    if (tid_grant_parse(&grant, packet)) {
        take_write_grant(qp, &grant, now);
    } else {
        /* A bare ACK names the newest request that is finished, and the newest that has been accepted. */
        tid_note_progress(qp, IBV_WR_RDMA_WRITE, packet->kdeth.verbs_psn, true, now);
        tid_note_progress(qp, IBV_WR_RDMA_WRITE, packet->kdeth.resync_psn, false, now);
    }
}
