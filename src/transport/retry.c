/*
 * The requester's timers. Probes go out early, from the measured round trip, and cost
 * nothing. Only the QP's own timeout spends retry_cnt, and only if the peer has had something to answer.
 */
#include "transport/internal.h"

/* A peer that is merely descheduled does not respond, so all retries together take at least this long. */
#define MIN_TOTAL_TIMEOUT MILLISECONDS(500)
#define MAX_PROBE_INTERVAL MILLISECONDS(125)

/* The longest that traffic which the peer has caused is taken to hold an answer up. */
#define MAX_WAIT_BEHIND_PEER MILLISECONDS(1000)
/* The longest that a request outlives its retries, because an answer may still be in a queue. */
#define MAX_WAIT_AFTER_RETRIES MILLISECONDS(2000)

/*
 * After a loss the window stays large enough for the next gap to show, and for a READ's requests not to be tiny. On a
 * slower path that many packets may be what overflowed a queue.
 */
enum { PACKETS_AFTER_LOSS = 12, READ_PACKETS_AFTER_LOSS = 32 };
#define SHORT_ROUND_TRIP MILLISECONDS(1)

enum { RNR_RETRY_FOREVER = 7, PROBES_PER_TIMEOUT = 4, QUEUE_DELAYS_PER_RETRY = 4, PROMPT_ANSWER_DIVISOR = 32 };

static uint64_t timeout_of(const struct qp *qp)
{
    if (qp->attr.timeout == 0)
        return NEVER;
    uint64_t timeout = 4096ULL << qp->attr.timeout;
    return timeout * (qp->attr.retry_cnt + 1U) >= MIN_TOTAL_TIMEOUT ? timeout
                                                                    : MIN_TOTAL_TIMEOUT / (qp->attr.retry_cnt + 1U);
}

/* The first and the last attempt are given the time that answers have been taking, if that is longer. */
static uint64_t retry_period(const struct qp *qp)
{
    uint8_t retries = qp->requester.retries;
    bool is_outer = retries == 0 || retries == qp->attr.retry_cnt;

    if (retries > qp->attr.retry_cnt)
        return MIN(timeout_of(qp), MAX_PROBE_INTERVAL);
    return MAX(timeout_of(qp), is_outer ? rtt_probe_delay(&qp->congestion->rtt) : 0);
}

static void start_retry_timer(struct qp *qp, uint64_t now)
{
    qp->requester.retry_at = qp->attr.timeout ? now + retry_period(qp) : NEVER;
}

/* Probes back off, but at least one goes in each timeout. Several do where the round trip is known to be short. */
static uint64_t probe_interval(const struct qp *qp)
{
    const struct rtt *rtt = &qp->congestion->rtt;
    uint64_t delay = rtt_probe_delay(rtt), timeout = timeout_of(qp);

    if (!qp->requester.probes)
        return delay;
    uint64_t often = MIN(timeout / (rtt->is_measured ? PROBES_PER_TIMEOUT : 1), MAX_PROBE_INTERVAL);
    uint64_t interval = MIN(delay << MIN(qp->requester.probes, 16), MAX(MIN(delay, timeout), often));
    /* At a steady interval, every probe could meet a queue at the moment when it is full. */
    uint64_t state = qp->requester.probe_at;
    return interval - random_next(&state) % (interval / 4 + 1);
}

static void start_probe_timer(struct qp *qp, uint64_t now)
{
    qp->requester.probe_at = now + probe_interval(qp);
    qp->requester.probe_reserved = false;
}

static void restart_timers(struct qp *qp, uint64_t from)
{
    qp->requester.silent_since = from;
    qp->requester.probes = 0;
    start_retry_timer(qp, from);
    start_probe_timer(qp, from);
}

/* A run that the link has cut short has not asked for an ACK yet. */
static void start_timers(struct qp *qp, uint64_t now)
{
    qp->requester.timers_deferred = false;
    qp->requester.heard_at = now;
    qp->requester.attempted = qp->requester.next >= qp->requester.run_end;
    restart_timers(qp, now);
}

static void stop_timers(struct requester *requester)
{
    requester->retry_at = requester->probe_at = requester->rnr_at = NEVER;
    requester->probe_due = requester->silent = requester->timers_deferred = false;
}

void retry_stop(struct qp *qp)
{
    stop_timers(&qp->requester);
    charge_release(qp);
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

void retry_sent(struct qp *qp, uint64_t psn, uint64_t answered_psn, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (!requester->timed_at) {
        requester->timed_psn = answered_psn;
        requester->timed_at = now;
        requester->timed_flaws = answered_psn < requester->highest && !requester->one_packet ? SAMPLE_MAY_BE_SHORT : 0;
    }
    requester->highest = MAX(requester->highest, requester->next);
    if (requester->probe_at == NEVER) {
        start_timers(qp, now);
    } else if (psn == requester->unacknowledged) {
        /* A resend, which may have waited for the window. The retry timer goes on, or this could repeat for ever. */
        requester->heard_at = requester->silent_since = now;
        requester->attempted = true;
        start_probe_timer(qp, now);
    }
    charge_update(qp);
}

void retry_await_sign_of_life(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    assert(!has_packets_in_flight(requester));
    start_timers(qp, now);
    requester->timed_at = 0;
    requester->silent = requester->is_disturbed = true;
    requester->attempted = false;
    requester->probe_at = now;
}

static void back_off(struct qp *qp, uint64_t since, uint64_t now)
{
    rtt_back_off(&qp->congestion->rtt, now - MIN(now, since), now < qp->requester.prompt_until, now);
}

void retry_answered(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    requester->answered_at = now;
    if (!requester->silent || has_packets_in_flight(requester))
        return;
    /* The probes that were sent before this QP's are being answered too. */
    qp->congestion->rtt.answered_at = now;
    if (requester->timed_at && requester->timed_flaws & SAMPLE_MAY_BE_LONG)
        back_off(qp, requester->timed_at, now);
    retry_measure(qp, requester->timed_psn, now);
    stop_timers(requester);
    requester->retries = 0;
}

void retry_postpone_probe(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (requester->probe_at != NEVER && !requester->timers_deferred)
        start_probe_timer(qp, now);
}

void retry_measure(struct qp *qp, uint64_t psn, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (!requester->timed_at || psn < requester->timed_psn)
        return;
    congestion_measured(qp->congestion, requester->timed_at, requester->timed_flaws, qp_charge_unit(qp), now);
    requester->timed_at = 0;
}

static uint32_t window_after_loss(const struct qp *qp, unsigned packets)
{
    return rtt_smoothed(&qp->congestion->rtt) > SHORT_ROUND_TRIP ? 0 : packets * qp_charge_unit(qp);
}

/* Nothing else shows that the last packets were lost, as they are when a burst overflows a queue. */
static void note_answer_after_probe(struct qp *qp, uint64_t now)
{
    const struct requester *requester = &qp->requester;

    back_off(qp, requester->silent_since, now);
    if (requester->probed_read_tail)
        congestion_suspected_loss(qp->congestion, 0, now);
    else if (requester->was_overtaken)
        congestion_suspected_loss(qp->congestion, window_after_loss(qp, PACKETS_AFTER_LOSS), now);
}

void retry_progress(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    requester->answered_at = now;
    requester->retries = requester->rnr_retries = 0;
    requester->rewound = requester->one_packet = requester->saw_unmatched = false;
    requester->is_disturbed = requester->next < requester->highest || requester->probe_end > requester->unacknowledged;
    retry_measure(qp, requester->unacknowledged - 1, now);
    if (requester->probes && requester->probe_end)
        note_answer_after_probe(qp, now);
    stop_timers(requester);
    if (requester->unacknowledged < requester->highest)
        start_timers(qp, now);
    charge_update(qp);
}

static void go_back(struct qp *qp)
{
    struct requester *requester = &qp->requester;

    requester->next = requester->unacknowledged;
    requester->timed_at = requester->probe_end = requester->run_end = 0;
    requester->probe_due = requester->silent = false;
    requester->rewound = requester->is_disturbed = true;
    qp->sq.cursor = qp->sq.oldest;
    charge_update(qp);
}

static void note_loss(struct qp *qp, uint64_t now)
{
    unsigned packets = wqe_is_plain_read(oldest_wqe(qp)) ? READ_PACKETS_AFTER_LOSS : PACKETS_AFTER_LOSS;

    congestion_lost(qp->congestion, window_after_loss(qp, packets), now);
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
    if (requester->probes && requester->probe_end)
        note_answer_after_probe(qp, now);
    /* One packet has arrived, so QPs that wait for receives do not keep the window small. Nor may they fill a queue. */
    bool may_grow = !rtt_has_queue(&qp->congestion->rtt);
    congestion_acknowledged(qp->congestion, may_grow ? qp_charge_unit(qp) : 0, qp_charge_unit(qp), now);
    /* The NAK answers a run's first packet, where its last was timed. No other answer will show the queue. */
    if (requester->timed_psn > requester->unacknowledged)
        requester->timed_flaws |= SAMPLE_MAY_BE_SHORT;
    /* One that comes sooner than any answer before is for a probe that followed the last attempt. */
    if (requester->one_packet && now - requester->timed_at < qp->congestion->rtt.shortest)
        requester->timed_flaws |= SAMPLE_MAY_BE_SHORT;
    retry_measure(qp, requester->timed_psn, now);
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

/* A long queue that this process has met lately may be ahead of each attempt, and may have been too full for some. */
static bool waits_behind_queue(const struct qp *qp, uint64_t now)
{
    const struct requester *requester = &qp->requester;
    uint64_t delay = rtt_queue_delay(&qp->congestion->rtt, now);

    return now < requester->silent_since + (requester->retries + 1ULL) * QUEUE_DELAYS_PER_RETRY * delay;
}

/* The peer's own messages, or our responses to its READs, may be ahead of our request or of the answer. */
static bool waits_behind_peer(const struct qp *qp, uint64_t now)
{
    const struct requester *requester = &qp->requester;
    const struct rtt *rtt = &qp->congestion->rtt;

    return !rtt_has_overtaken(rtt, requester->heard_at) && rtt->busy_at > requester->retry_at - retry_period(qp) &&
           now < requester->silent_since + MAX_WAIT_BEHIND_PEER;
}

static bool has_spent_retries(const struct qp *qp)
{
    return qp->requester.retries > qp->attr.retry_cnt;
}

/* Probes go early, so as many as an adapter would send have mostly left long before the last timeout. */
static bool has_made_attempts(const struct qp *qp)
{
    return qp->requester.attempts > qp->attr.retry_cnt;
}

static void count_attempt(struct qp *qp, uint64_t now)
{
    if (qp->congestion->adapts)
        rtt_note_probe(&qp->congestion->rtt, now);
    if (has_made_attempts(qp))
        return;
    qp->requester.attempts++;
    qp->requester.attempt_at = now;
}

/* A response that brings no progress, such as a late duplicate, still shows that the path delivers. */
static void recount_attempts(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (has_spent_retries(qp) && now >= requester->exhausted_at + MAX_WAIT_AFTER_RETRIES / 2)
        return;
    if (requester->attempt_at < MAX(requester->silent_since, requester->answered_at))
        requester->attempts = 0;
}

/* Whether one of the first retry_cnt + 1 probes, or its answer, may be in a queue that has filled at once. */
static bool answer_may_be_queued(const struct qp *qp, uint64_t now)
{
    const struct requester *requester = &qp->requester;
    const struct rtt *rtt = &qp->congestion->rtt;

    if (!qp->congestion->adapts || requester->saw_unmatched || now >= requester->exhausted_at + MAX_WAIT_AFTER_RETRIES)
        return false;
    if (!has_made_attempts(qp))
        return true;
    return now < requester->attempt_at + rtt_with_unseen_queue(rtt, requester->silent_since) &&
           !rtt_has_overtaken(rtt, requester->attempt_at);
}

/* False if the QP has failed. */
static bool spend_retry(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (!has_spent_retries(qp)) {
        qp->ops->count(qp, COUNTER_TIMEOUTS, 1);
        requester->retries++;
        requester->exhausted_at = now;
    }
    if (has_spent_retries(qp)) {
        if (qp->attr.path_mig_state != IBV_MIG_ARMED) {
            if (answer_may_be_queued(qp, now))
                return true;
            give_up(qp, now);
            return false;
        }
        qp_migrate(qp);
        requester->retries = requester->attempts = 0;
        start_probe_timer(qp, now);
        requester->probe_at = now;
    }
    requester->attempted = false;
    return true;
}

/* Time behind our own traffic is no silence. Returns whether a timer is still due. */
static bool discount_own_traffic(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;
    bool has_asked = has_packets_in_flight(requester) || requester->timed_at;
    uint64_t since = has_asked ? rtt_silent_since(&qp->congestion->rtt, requester->heard_at) : 0;

    if (wqe_is_extended(oldest_wqe(qp)))
        since = MAX(since, qp->extension.ops->silent_since(qp, now));
    if (since > requester->silent_since) {
        requester->retries = 0;
        restart_timers(qp, since);
    }
    return now >= MIN(requester->probe_at, requester->retry_at);
}

/* The window is for the QPs that get answers. If this one has held a part in vain, so may those that wait for it. */
static void fall_silent(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (requester->charged)
        rtt_doubt(&qp->congestion->rtt, requester->silent_since, now);
    requester->silent = true;
    charge_release(qp);
}

/* However many QPs have lost their far ends, their probes must not fill the path. */
static void probe_in_turn(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;
    struct congestion *congestion = qp->congestion;

    if (!requester->probe_reserved && !requester->probe_due) {
        requester->probe_at = rtt_reserve_probe(&congestion->rtt, !requester->probes, requester_probe_data(qp),
                                                congestion_window(congestion), now);
        requester->probe_reserved = true;
    }
    if (now < requester->probe_at)
        return;
    /* Others get through a long queue and this QP does not, so they must make room. */
    requester->was_overtaken = rtt_has_overtaken(&congestion->rtt, requester->heard_at);
    if (requester->was_overtaken && rtt_has_queue(&congestion->rtt))
        congestion_suspected_loss(congestion, 0, now);
    if (requester->probes < UINT8_MAX)
        requester->probes++;
    /* The last attempt is given time for its answer, however long it has waited for its turn. */
    if (!requester->attempted && requester->retries >= qp->attr.retry_cnt && qp->attr.timeout)
        requester->retry_at = MAX(requester->retry_at, now + rtt_probe_delay(&congestion->rtt));
    if (!has_packets_in_flight(requester) && !requester->timed_at) {
        requester->heard_at = requester->timed_at = now;
        start_retry_timer(qp, now);
        requester->timed_flaws = requester->answered_at ? SAMPLE_MAY_BE_SHORT : 0;
    } else if (!has_packets_in_flight(requester)) {
        requester->timed_flaws |= SAMPLE_MAY_BE_LONG;
    }
    if (!requester->probe_due)
        count_attempt(qp, now);
    requester->probe_due = true;
    start_probe_timer(qp, now);
    requester->prompt_until = now + (requester->probe_at - now) / PROMPT_ANSWER_DIVISOR;
}

static void expire(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (requester->timers_deferred) {
        start_timers(qp, now);
        return;
    }
    requester->is_disturbed = true;
    /* Its turn to probe for a sign of life has come, and the doubt has passed. */
    if (!has_packets_in_flight(requester) && requester->silent && !requester->timed_at &&
        !qp->congestion->rtt.doubted_from) {
        stop_timers(requester);
        return;
    }
    /* It has gone back, and waits for the window. */
    if (!has_packets_in_flight(requester) && !requester->silent) {
        if (now >= requester->retry_at)
            start_retry_timer(qp, now);
        start_probe_timer(qp, now);
        return;
    }
    if (!discount_own_traffic(qp, now))
        return;
    recount_attempts(qp, now);
    enum silence_cause silence = qp->ops->explain_silence(qp);
    if (silence == SILENCE_UNREAD) {
        requester->timed_flaws |= SAMPLE_MAY_BE_LONG;
        requester->silent_since = now;
        requester->probes = MIN(requester->probes + 1, UINT8_MAX);
        start_retry_timer(qp, now);
        start_probe_timer(qp, now);
        return;
    }
    if (silence == SILENCE_OVERFLOW) {
        start_retry_timer(qp, now);
    } else if (now >= requester->retry_at) {
        if (requester->attempted && !waits_behind_queue(qp, now) && !waits_behind_peer(qp, now) &&
            !spend_retry(qp, now))
            return;
        start_retry_timer(qp, now);
    }
    if (now >= requester->silent_since + rtt_silence_limit(&qp->congestion->rtt))
        fall_silent(qp, now);
    if (has_spent_retries(qp) && has_made_attempts(qp))
        requester->probe_at = requester->retry_at;
    else if (now >= requester->probe_at)
        probe_in_turn(qp, now);
}

void qp_expire(struct qp *qp, uint64_t now)
{
    struct requester *requester = &qp->requester;

    if (qp->extension.ops && now >= qp->extension.deadline)
        qp->extension.ops->expire(qp, now);
    if (now >= requester->rnr_at)
        requester->rnr_at = NEVER;
    else if (now >= MIN(requester->probe_at, requester->retry_at))
        expire(qp, now);
    qp_assert_invariants(qp);
}
