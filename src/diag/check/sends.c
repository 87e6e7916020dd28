/*
 * A send's buffer belongs to the device until the program has polled its completion, or a later one. Many correct
 * programs also take the peer's reply as proof of delivery, so any request from the peer settles the earlier sends.
 */
#include "diag/check/internal.h"
#include "os/guard.h"

static bool is_signalled(const struct qp *qp, const struct send_wqe *request)
{
    return qp->signal_all || request->flags & IBV_SEND_SIGNALED;
}

/* False if the request reads no buffer, or one that cannot be read. */
static bool checksum(const struct qp *qp, const struct send_wqe *request, uint64_t *sum)
{
    struct sge_request range = {request->sges, 0, request->length, qp->pd, 0};
    struct diagnosis why;
    struct span span;

    if (!request->sge_count || request->length > MAX_MESSAGE_SIZE || wr_table[request->opcode].traits & WR_SCATTERS ||
        span_of_sges(&span, qp->keys, &range, &why))
        return false;
    guard_thread();
    bool readable = span_checksum(&span, sum);
    span_release(&span);
    return readable;
}

static void verify(const struct qp *qp, const struct send_wqe *request, const struct send_record *record)
{
    struct finding finding = {.kind = FINDING_CHANGED_BUFFER, .places = {{"posted", &record->site}}};
    uint64_t sum;

    if (!record->has_sum || !checksum(qp, request, &sum) || sum == record->sum || !finding_is_new(&finding))
        return;
    struct text text = {0};
    text_add(&text, "QP 0x%x: the buffer of ", qp->number);
    text_add_request(&text, request);
    text_add(&text, " was changed before its completion was polled. An adapter may read it until then: wait, use "
                    "another buffer, or send inline.");
    finding_report(&finding, &text);
}

static void settle(struct checks *checks, uint32_t end)
{
    const struct qp *qp = &checks->dqp->engine->qp;

    for (; is_before(checks->settled, end); checks->settled++) {
        const struct send_record *record = send_record_at(checks, checks->settled);
        if (qp->state == IBV_QPS_ERR)
            continue;
        verify(qp, send_queue_at(&qp->sq, checks->settled), record);
        if (record->may_overtake)
            check_overtaking(checks, checks->settled);
    }
}

bool send_is_in_use(const struct checks *checks, uint32_t index)
{
    const struct qp *qp = &checks->dqp->engine->qp;
    if (index - qp->sq.released >= qp->sq.posted - qp->sq.released)
        return false;

    const struct send_wqe *request = send_queue_at(&qp->sq, index);
    bool finished = is_before(index, qp->sq.oldest);
    if (is_before(index, checks->settled))
        return !finished && wr_table[request->opcode].traits & WR_SCATTERS;
    return !finished || is_signalled(qp, request);
}

static void report_unsignalled(const struct qp *qp, const struct site *site)
{
    struct finding finding = {.kind = FINDING_UNSIGNALED, .places = {{"posted", site}}};
    struct text text = {0};

    if (!finding_is_new(&finding))
        return;
    text_add(&text,
             "QP 0x%x: all %u slots of the send queue hold unsignalled requests, so none will ever be freed. "
             "Set IBV_SEND_SIGNALED on at least one in %u, and poll it.",
             qp->number, qp->sq.ring.max_wr, qp->sq.ring.max_wr);
    finding_report(&finding, &text);
}

/*
 * Benchmarks write one buffer to one place again and again. The bytes of a WRITE do not matter if another replaces them
 * before it has completed, or if they are the same as those of such a WRITE.
 */
static void exempt_repeated_write(struct checks *checks, const struct send_wqe *request, uint32_t index)
{
    struct send_record *record = send_record_at(checks, index);
    struct last_write *last = &checks->last_write;

    if (request->opcode != IBV_WR_RDMA_WRITE || !record->has_sum)
        return;
    struct last_write fresh = {
        request->sges[0].addr, request->remote.address, record->sum, request->length, index, false};
    bool pending = last->index - checks->settled < index - checks->settled;
    bool replaces = fresh.source == last->source && fresh.target == last->target && fresh.length == last->length;
    fresh.repeated = replaces && (pending || last->repeated) && fresh.sum == last->sum;
    if (replaces && pending)
        send_record_at(checks, last->index)->has_sum = false;
    record->has_sum = !fresh.repeated;
    *last = fresh;
}

/* Another thread may have polled the slot free, and not yet have come to look at it. */
void check_slot_claimed(struct checks *checks, uint32_t index)
{
    uint32_t max_wr = checks->dqp->engine->qp.sq.ring.max_wr;

    checks->claimed_end = index + 1;
    if (is_before(checks->settled + max_wr, index + 1))
        checks->settled = index + 1 - max_wr;
}

bool check_sends(struct checks *checks, uint32_t count)
{
    const struct qp *qp = &checks->dqp->engine->qp;
    uint32_t end = qp->sq.posted + count;
    struct site site = site_here_cached(&checks->sites);
    bool asks_peer = false;

    for (uint32_t index = qp->sq.posted; index != end; index++) {
        const struct send_wqe *request = send_queue_at(&qp->sq, index);
        struct send_record *record = send_record_at(checks, index);
        record->site = site;
        record->has_sum = check_looks_for(FINDING_CHANGED_BUFFER) && checksum(qp, request, &record->sum);
        exempt_repeated_write(checks, request, index);
        check_send_is_fresh(checks, request, &site);
        asks_peer |= check_read_depth(checks, check_order(checks, index), &site);
        for (unsigned i = 0; i < request->sge_count; i++)
            if (request->sges[i].length)
                note_send_use(checks, request->sges[i].lkey, index);
        if (is_signalled(qp, request) || qp->state == IBV_QPS_ERR)
            checks->signalled_end = index + 1;
    }
    if (end - checks->signalled_end >= qp->sq.ring.max_wr)
        report_unsignalled(qp, &site);
    return asks_peer;
}

void check_polled(struct checks *checks)
{
    settle(checks, checks->dqp->engine->qp.sq.released);
}

void sends_note_reply(struct checks *checks)
{
    settle(checks, checks->dqp->engine->qp.sq.posted);
}
