/* The end that sends TID data. It keeps nothing but a queue of grants. */
#include "transport/tid/internal.h"

/* The WRITE that a grant is for, if it is still outstanding and holds the range. */
static const struct send_wqe *find_write(const struct qp *qp, const struct tid_grant *grant)
{
    for (uint32_t index = qp->sq.oldest; index != qp->sq.fresh; index++) {
        const struct send_wqe *wqe = send_queue_at(&qp->sq, index);
        if (!wqe_is_tid(wqe, IBV_WR_RDMA_WRITE))
            break;
        if ((wqe->first_psn & PSN_MASK) == grant->psn)
            return grant->length <= wqe->length && grant->offset <= wqe->length - grant->length ? wqe : NULL;
    }
    return NULL;
}

void source_add(struct qp *qp, enum direction direction, const struct job *job)
{
    struct source *source = &tid_of(qp)->sources[direction];

    /* The serial of a grant for an unknown WRITE must not make later, valid ones look old. */
    if (direction == TID_WRITE && !find_write(qp, &job->grant))
        return;
    /* A grant that was overtaken is ignored. The sink takes it for lost, and repeats it if it is still needed. */
    bool was_overtaken = source->knows_serial && (int32_t)(job->grant.serial - source->serial) <= 0;
    if (was_overtaken || source->next - source->oldest == MAX_JOBS)
        return;
    source->knows_serial = true;
    source->serial = job->grant.serial;
    if (job->grant.wanted)
        source->generation = job->grant.flow_psn >> SEQUENCE_BITS;
    struct job *added = &source->jobs[source->next++ % MAX_JOBS];
    *added = *job;
    added->grant.wanted &= job->grant.length ? all_packets(qp_packets(qp, job->grant.length)) : 0;
    if (added->grant.wanted) {
        uint64_t *seen = &source->seen[job->grant.token % MAX_SEGMENTS];
        uint64_t segment = (uint64_t)job->grant.psn << 32 | job->grant.offset | 1; /* never 0, which means unused */
        added->resends = *seen == segment;
        *seen = segment;
    }
    qp->extension.owes_data = true;
}

void source_resync(struct qp *qp)
{
    struct source *source = &tid_of(qp)->sources[TID_WRITE];
    struct packet resync;

    source->oldest = source->next;
    tid_start_packet(qp, &resync, OPCODE_TID_RESYNC, source->generation << SEQUENCE_BITS | SEQUENCE_RESYNC);
    resync.ack_request = true;
    qp_emit_bare(qp, &resync);
}

/* The next stretch of wanted packets, or an empty packet that only echoes the serial. */
static void describe_run(const struct qp *qp, enum direction direction, const struct tid_grant *grant,
                         struct packet *run)
{
    uint32_t first = grant->wanted ? (uint32_t)__builtin_ctzll(grant->wanted) : 0;
    uint64_t gaps = ~(grant->wanted >> first);
    uint32_t count = gaps ? (uint32_t)__builtin_ctzll(gaps) : MAX_SEGMENT_PACKETS;

    tid_start_packet(qp, run, direction == TID_READ ? OPCODE_TID_READ_RESPONSE : OPCODE_TID_WRITE_DATA,
                     (grant->flow_psn + first) & KDETH_PSN_MASK);
    run->dest_qp |= grant->flow_qp & 0xffff;
    run->length = MIN(count * qp->mtu, grant->length - first * qp->mtu);
    run->kdeth.token = grant->token;
    run->kdeth.offset = first * qp->mtu;
    run->kdeth.suppress_header = grant->wanted != all_packets(count) << first;
    run->kdeth.flow_psn = grant->serial;
    run->kdeth.verbs_psn = grant->psn;
    run->ack_request = direction == TID_WRITE && !run->kdeth.suppress_header;
}

/* An error in a later transfer is met again when its turn comes, and reported then. */
static void fail_job(struct qp *qp, enum direction direction, const struct tid_grant *grant, const struct send_wqe *wqe)
{
    if (direction == TID_WRITE) {
        if (wqe == oldest_wqe(qp))
            fail_send(qp, IBV_WC_LOC_PROT_ERR, NULL);
    } else if (!grant->behind) {
        responder_fail_read(qp, grant->psn, grant->repeated);
    }
}

enum outcome { JOB_GOES_ON, JOB_DONE, JOB_LINK_FULL };

static enum outcome send_run(struct qp *qp, enum direction direction, struct job *job, uint32_t *sent)
{
    struct tid_grant *grant = &job->grant;
    const struct send_wqe *wqe = direction == TID_WRITE ? find_write(qp, grant) : NULL;
    struct packet run;
    struct span payload;

    if (direction == TID_WRITE && !wqe)
        return JOB_DONE;
    describe_run(qp, direction, grant, &run);
    if (wqe && grant->offset + run.kdeth.offset + run.length == wqe->length)
        run.opcode = OPCODE_TID_WRITE_DATA_LAST;
    struct key_request request = {
        job->rkey, IBV_ACCESS_REMOTE_READ, qp->pd, qp->number, job->address + run.kdeth.offset, run.length, false};
    enum cause cause = wqe ? wqe_span(qp, wqe, grant->offset + run.kdeth.offset, run.length, &payload)
                           : span_of_key(&payload, qp->keys, &request, &qp->why);
    int taken = cause ? EMIT_FAULT : qp_emit(qp, &qp->path, &run, &payload);
    if (taken == EMIT_FAULT) {
        fail_job(qp, direction, grant, wqe);
        return JOB_DONE;
    }

    if (job->resends)
        qp->ops->count(qp, COUNTER_RESENT_PACKETS, (uint32_t)taken);
    grant->wanted &= ~(all_packets((uint32_t)taken) << (run.kdeth.offset / qp->mtu));
    *sent += (uint32_t)taken * qp_charge_unit(qp);
    if ((uint32_t)taken < packet_count(&run))
        return JOB_LINK_FULL;
    return grant->wanted ? JOB_GOES_ON : JOB_DONE;
}

static enum transmit_result serve(struct qp *qp, enum direction direction)
{
    struct source *source = &tid_of(qp)->sources[direction];

    for (uint32_t sent = 0; source->oldest != source->next;) {
        if (sent >= TURN_BYTES / 2)
            return TRANSMIT_TURN_OVER;
        enum outcome outcome = send_run(qp, direction, &source->jobs[source->oldest % MAX_JOBS], &sent);
        if (!tid_of(qp))
            break;
        if (outcome == JOB_LINK_FULL)
            return TRANSMIT_LINK_FULL;
        if (outcome == JOB_DONE)
            source->oldest++;
    }
    return TRANSMIT_IDLE;
}

enum transmit_result tid_send_data(struct qp *qp)
{
    enum transmit_result result = TRANSMIT_IDLE;

    for (enum direction direction = 0; tid_of(qp) && direction < DIRECTIONS; direction++) {
        enum transmit_result step = serve(qp, direction);
        result = MAX(result, step);
    }
    qp->extension.owes_data = tid_of(qp) && result != TRANSMIT_IDLE;
    return result;
}
