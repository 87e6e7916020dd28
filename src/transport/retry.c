/*
 * The requester's timers and its share of the window. Probes go out early, from the measured round trip, and cost
 * nothing. Only the QP's own timeout spends retry_cnt.
 */
#include "transport/internal.h"

/* A peer that is merely descheduled does not respond, so all retries together take at least this long. */
#define MIN_TOTAL_TIMEOUT MILLISECONDS(500)
#define MAX_PROBE_INTERVAL MILLISECONDS(125)

/* A QP that gets no responses gives back its share of the window after this long, for the other QPs. */
#define CHARGE_LIFETIME MILLISECONDS(20)

enum { RNR_RETRY_FOREVER = 7, PROBES_PER_TIMEOUT = 4 };

static uint64_t timeout_of(const struct qp *qp)
{
    if (qp->attr.timeout == 0)
        return NEVER;
    uint64_t timeout = 4096ULL << qp->attr.timeout;
    return timeout * (qp->attr.retry_cnt + 1U) >= MIN_TOTAL_TIMEOUT ? timeout
                                                                    : MIN_TOTAL_TIMEOUT / (qp->attr.retry_cnt + 1U);
}

static void start_retry_timer(struct qp *qp, uint64_t now)
{
    uint64_t timeout = timeout_of(qp);
    qp->requester.retry_at = timeout == NEVER ? NEVER : now + timeout;
}

static void start_probe_timer(struct qp *qp, uint64_t now)
{
    uint64_t delay = congestion_probe_delay(qp->congestion);
    if (qp->requester.probes) {
        uint64_t ceiling = MAX(delay, MIN(timeout_of(qp) / PROBES_PER_TIMEOUT, MAX_PROBE_INTERVAL));
        delay = MIN(delay << MIN(qp->requester.probes, 16), ceiling);
    }
    qp->requester.probe_at = now + delay;
}

static void start_timers(struct qp *qp, uint64_t now)
{
    qp->requester.heard_at = now;
    qp->requester.probes = 0;
    start_retry_timer(qp, now);
    start_probe_timer(qp, now);
}

static void stop_timers(struct requester *requester)
{
    requester->retry_at = requester->probe_at = requester->rnr_at = NEVER;
    requester->probe_due = false;
}

static void set_charge(struct qp *qp, int64_t charge)
{
    if (qp->congestion)
        congestion_charge(qp->congestion, charge - qp->requester.charged);
    qp->requester.charged = charge;
}

/* The messages in flight, whose ACKs will take room in our socket. Shared memory, whose window is fixed, has none. */
static uint32_t acks_to_charge(const struct qp *qp)
{
    if (!qp->congestion || !qp->congestion->adapts)
        return 0;
    uint32_t messages = qp->sq.cursor - qp->sq.oldest;
    return qp->sq.internal && !internal_wqe_is_next(qp) ? messages + 1 : messages;
}

static void recharge(struct qp *qp)
{
    struct requester *requester = &qp->requester;
    requester->charged_from = MIN(MAX(requester->charged_from, requester->unacknowledged), requester->next);

    uint64_t packets = requester->next - requester->charged_from;
    set_charge(qp, (int64_t)(packets * qp_charge_unit(qp) + MIN(acks_to_charge(qp), packets) * ACK_CHARGE));
}

void qp_set_congestion(struct qp *qp, struct congestion *congestion)
{
    int64_t charge = qp->requester.charged;
    set_charge(qp, 0);
    qp->congestion = congestion;
    set_charge(qp, charge);
}

void retry_stop(struct qp *qp)
{
    stop_timers(&qp->requester);
    set_charge(qp, 0);
    if (qp->extension.ops)
        qp->extension.ops->reset(qp);
    qp->extension.deadline = NEVER;
    qp->extension.owes_data = qp->extension.owes_grants = false;
}

void retry_reset(struct qp *qp, uint32_t first_psn)
{
    /* Starting at 2^24 keeps the PSNs of stale responses, which lie behind, from going below 0. */
    uint64_t psn = PSN_MASK + 1ULL + (first_psn & PSN_MASK);
    qp->requester = (struct requester){.unacknowledged = psn, .next = psn, .highest = psn, .assigned = psn};
    stop_timers(&qp->requester);
}

void retry_sent(struct qp *qp, uint64_t end, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (end > requester->highest) {
        if (!requester->timed_at) {
            requester->timed_psn = end - 1;
            requester->timed_at = now;
        }
        requester->highest = end;
    }
    if (requester->probe_at == NEVER)
        start_timers(qp, now);
    recharge(qp);
}

void retry_progress(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    requester->retries = requester->rnr_retries = 0;
    requester->rewound = requester->one_packet = requester->saw_unmatched = false;
    if (requester->timed_at && requester->unacknowledged > requester->timed_psn) {
        congestion_measured(qp->congestion, now > requester->timed_at ? now - requester->timed_at : 0, now);
        requester->timed_at = 0;
    }
    stop_timers(requester);
    if (requester->unacknowledged < requester->highest)
        start_timers(qp, now);
    recharge(qp);
}

static void go_back(struct qp *qp)
{
    struct requester *requester = &qp->requester;

    requester->next = requester->unacknowledged;
    requester->timed_at = requester->probe_end = requester->run_end = 0;
    requester->rewound = true;
    qp->sq.cursor = qp->sq.oldest;
    recharge(qp);
}

static void note_loss(struct qp *qp, uint64_t now)
{
    bool reads = wqe_is_plain_read(oldest_wqe(qp));

    congestion_lost(qp->congestion, (reads ? READ_PACKETS_AFTER_LOSS : PACKETS_AFTER_LOSS) * qp_charge_unit(qp), now);
    if (qp->requester.probe_at != NEVER)
        start_probe_timer(qp, now);
}

void retry_rewind(struct qp *qp, uint64_t now)
{
    go_back(qp);
    note_loss(qp, now);
}

void retry_repair(struct qp *qp, uint64_t now)
{
    qp->requester.repair_end = requester_repeat_oldest(qp);
    note_loss(qp, now);
}

/* False if none is left. */
static bool spend_rnr_retry(struct qp *qp)
{
    /* An extended WQE needs no receive: the peer's extension lacks a resource, which the program cannot help. */
    if (qp->attr.rnr_retry == RNR_RETRY_FOREVER || wqe_is_extended(oldest_wqe(qp)))
        return true;
    return qp->requester.rnr_retries++ < qp->attr.rnr_retry;
}

void retry_after_rnr(struct qp *qp, const struct packet *nak, uint64_t now)
{
    struct requester *requester = &qp->requester;
    unsigned code = nak->syndrome & SYNDROME_CODE_MASK;

    if (requester->rnr_at != NEVER)
        return;
    qp->ops->count(qp, COUNTER_RNR_NAKS_RECEIVED, 1);
    if (!spend_rnr_retry(qp)) {
        qp->ops->count(qp, COUNTER_RNR_RETRIES_EXCEEDED, 1);
        diagnose(&qp->why, CAUSE_RNR_RETRIES, code, qp->attr.rnr_retry);
        fail_send(qp, IBV_WC_RNR_RETRY_EXC_ERR, nak);
        return;
    }
    go_back(qp);
    stop_timers(requester);
    requester->retries = 0;
    requester->rnr_at = now + rnr_timer_decode(code);
    /* The receive may still be missing, and everything behind it would be sent for nothing. */
    requester->one_packet = true;
}

static void give_up(struct qp *qp, uint64_t now)
{
    const struct requester *requester = &qp->requester;

    qp->ops->count(qp, COUNTER_RETRIES_EXCEEDED, 1);
    if (requester->saw_unmatched)
        diagnose(&qp->why, CAUSE_PEER_PSN, requester->unmatched_psn, requester->unacknowledged & PSN_MASK);
    else
        diagnose(&qp->why, CAUSE_NO_ANSWER, now - requester->heard_at, qp->attr.retry_cnt);
    fail_send(qp, IBV_WC_RETRY_EXC_ERR, NULL);
}

/* False if the QP has failed. */
static bool spend_retry(struct qp *qp, uint64_t now)
{
    qp->ops->count(qp, COUNTER_TIMEOUTS, 1);
    if (qp->requester.retries++ >= qp->attr.retry_cnt) {
        if (qp->attr.path_mig_state != IBV_MIG_ARMED) {
            give_up(qp, now);
            return false;
        }
        qp_migrate(qp);
        qp->requester.retries = 0;
    }
    start_retry_timer(qp, now);
    return true;
}

void qp_expire(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (qp->extension.ops && now >= qp->extension.deadline)
        qp->extension.ops->expire(qp, now);
    if (now < qp_deadline(qp))
        return;
    if (now >= requester->rnr_at) {
        requester->rnr_at = NEVER;
        return;
    }

    if (requester->probes < UINT8_MAX)
        requester->probes++;
    enum silence_cause silence = qp->ops->explain_silence(qp);
    if (silence == SILENCE_UNREAD) {
        start_retry_timer(qp, now);
        start_probe_timer(qp, now);
        return;
    }
    if (silence == SILENCE_OVERFLOW)
        start_retry_timer(qp, now);
    else if (now >= requester->retry_at && !spend_retry(qp, now))
        return;
    if (now >= requester->heard_at + CHARGE_LIFETIME) {
        requester->charged_from = requester->next;
        recharge(qp);
    }
    requester->probe_due = true;
    start_probe_timer(qp, now);
    qp_assert_invariants(qp);
}
