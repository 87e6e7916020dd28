#include "link/fault/stage.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "link/fault/host.h"
#include "link/link.h"
#include "os/clock.h"
#include "os/log.h"
#include "os/sys.h"
#include "os/wait.h"
#include "wire/aeth.h"

/* Time that a capped link has left unused is kept this long, which covers a sender's sleep. */
#define RATE_CREDIT MILLISECONDS(4)
/* The timer lets packets that are due close together share a wake-up. */
#define TIMER_GAP MICROSECONDS(50)

#define SENDER_ACTIONS (FAULT_BIT(FAULT_PACKET_ACTIONS) - 1 - FAULT_BIT(FAULT_RNR))
#define RESPONDER_ACTIONS (FAULT_BIT(FAULT_RNR) | FAULT_BIT(FAULT_ACCESS))

static void forget_packets(struct stage *stage)
{
    stage->in_use = false;
    stage->delay = (struct delay){.earliest = NEVER};
    stage->timer.watch.fd = -1;
    stage->armed_for = NEVER;
}

void stage_init(struct stage *stage)
{
    memset(stage, 0, sizeof *stage);
    forget_packets(stage);
}

/* Faults in calls and send requests leave packets on their usual path. */
static bool wants_packets(struct links *links)
{
    const struct stage *stage = &links->stage;

    return stage_has(stage, ~(FAULT_BIT(FAULT_FAIL) | FAULT_BIT(FAULT_SEND_STATUS))) || stage->spec.rates.count ||
           recorder_is_on(links);
}

static void unlock(struct links *links, uint64_t now)
{
    struct stage *stage = &links->stage;
    uint64_t due = delay_earliest(&stage->delay);

    assert(lock_is_held(&stage->lock));
    if (due == NEVER && !wants_packets(links))
        stage->in_use = false;
    due = MAX(due, now + TIMER_GAP);
    if (due < stage->armed_for) {
        stage->armed_for = due;
        timer_fd_set(&stage->timer, due);
    }
    lock_give(&stage->lock);
}

static void release_due(struct timer_fd *timer)
{
    struct links *links = CONTAINER_OF(timer, struct links, stage.timer);
    struct stage *stage = &links->stage;

    lock_take(&stage->lock);
    uint64_t now = clock_now();
    stage->armed_for = NEVER;
    delay_release(&stage->delay, now, now);
    unlock(links, now);
    link_flush(links);
}

static int start_timer(struct stage *stage)
{
    return stage->timer.watch.fd >= 0 ? 0 : timer_fd_open(&stage->timer, release_due);
}

static bool set_faults(struct links *links, const char *text, uint64_t default_seed, struct fault_error *error)
{
    struct stage *stage = &links->stage;
    struct fault_spec fresh;

    if (!fault_spec_parse(&fresh, text, error) || !fault_spec_resolve(&fresh, error))
        return false;
    bool empty = fault_spec_is_empty(&fresh);
    errno = empty ? 0 : start_timer(stage);
    if (errno) {
        snprintf(error->text, sizeof error->text, "cannot make a timer: %m");
        return false;
    }
    snprintf(stage->spec_text, sizeof stage->spec_text, "%s", empty ? "" : text);
    if (!empty && !fresh.has_seed) {
        fresh.seed = default_seed;
        snprintf(stage->spec_text, sizeof stage->spec_text, "%s,seed=%llu", text, (unsigned long long)fresh.seed);
    }
    lock_take(&stage->lock);
    stage->spec = fresh;
    stage->counts = (struct fault_counts){0};
    stage->actions = fault_spec_actions(&fresh);
    stage->generation++;
    memset(stage->link_free_at, 0, sizeof stage->link_free_at);
    stage->in_use = true;
    unlock(links, clock_now());
    return true;
}

bool stage_set_faults(struct links *links, const char *text, struct fault_error *error)
{
    return set_faults(links, text, (uint32_t)sys_random(), error);
}

const char *stage_faults(const struct links *links)
{
    return links->stage.spec_text;
}

int stage_start(struct links *links)
{
    struct stage *stage = &links->stage;
    struct fault_error error;

    /* A forked child keeps its parent's faults. */
    if (!stage->configured && settings()->fault) {
        /* `uroce run` chooses and prints one seed for all its processes. */
        const char *seed = getenv(FAULT_SEED_VARIABLE);
        if (!set_faults(links, settings()->fault, seed ? strtoull(seed, NULL, 10) : (uint32_t)sys_random(), &error)) {
            log_print(LOG_ERROR, "UROCE_FAULT: %s", error.text);
            return EINVAL;
        }
        if (!seed && stage->spec_text[0])
            log_print(LOG_WARN, "injecting faults: %s", stage->spec_text);
    }
    stage->configured = true;
    recorder_start(links);
    stage->in_use = wants_packets(links);
    return stage->spec_text[0] ? start_timer(stage) : 0;
}

static struct fault_history *history_of(struct stage *stage, struct link_route *route, enum fault_stream stream)
{
    struct fault_draws *draws = route->qp_ordinal ? &route->draws : &stage->manager_draws;

    assert(lock_is_held(&stage->lock));
    if (draws->generation != stage->generation)
        *draws = (struct fault_draws){.generation = stage->generation};
    return &draws->streams[stream];
}

/* A run on its way through the stage. */
struct staged_run {
    struct stage *stage;
    struct link_route *route;
    const struct path *path;
    const struct packet *run;
    const struct span *payload;
    struct fault_subject subject;
    uint32_t done, end; /* in packets */
    uint64_t now;
};

static struct packet part_of(const struct staged_run *staged, uint32_t first, uint32_t count)
{
    struct packet part = *staged->run;

    packet_narrow(&part, first, count);
    /* Under a low cap, the end of the run may be further off than the QP's timeout. */
    if (first + count == staged->end)
        part.ack_request = staged->run->ack_request;
    return part;
}

static struct fault_match match_at(const struct staged_run *staged, uint32_t index)
{
    struct stage *stage = staged->stage;
    struct packet packet = part_of(staged, index, 1);
    return fault_match_packet(&stage->spec, &stage->counts, SENDER_ACTIONS, &staged->subject, &packet);
}

/* Packets that no fault strikes go on as a run, with no copy. */
static int send_intact(const struct staged_run *staged, uint32_t count)
{
    struct stage *stage = staged->stage;
    struct packet part = part_of(staged, staged->done, count);
    struct span rest;

    span_from(&rest, staged->payload, part.length ? staged->done * staged->run->mtu : 0);
    int taken = link_send_unstaged(staged->route, staged->path, &part, &rest);
    if (taken > 0)
        delay_note_passed(&stage->delay, staged->route->qp_number, staged->now);
    return taken;
}

static int send_copy(const struct staged_run *staged, const struct fault_match *match)
{
    struct stage *stage = staged->stage;
    struct delayed_packet *delayed = delay_allocate(&stage->delay);
    if (!delayed)
        return 0;
    struct packet *packet = &delayed->packet;

    *packet = part_of(staged, staged->done, 1);
    delayed->match = *match;
    delayed->path = link_wire_path(staged->path, packet);
    if (match_has(match, FAULT_ACCESS))
        packet->rkey = FAULT_BAD_RKEY;
    if (match_has(match, FAULT_ECN) && delayed->path.format == LINK_ROCE)
        delayed->path.traffic_class |= ECN_CONGESTED;
    else if (match_has(match, FAULT_ECN))
        packet->fecn = true;
    if (opcode_has(packet->opcode, HAS_AETH) && packet->syndrome & SYNDROME_KIND_MASK) {
        delayed->match.actions |= staged->route->forced;
        staged->route->forced = 0;
    }
    if (packet->dest_qp == QPN_GSI)
        packet->psn = recorder_tag(staged->route->links);

    bool readable = !packet->length ||
                    span_read(staged->payload, staged->done * staged->run->mtu, delayed->payload, packet->length, NULL);
    if (readable && delay_submit(&stage->delay, delayed, staged->route, staged->now))
        return 1;
    delay_free(&stage->delay, delayed);
    return readable ? 0 : EMIT_FAULT;
}

/* Sends the packets up to the next fault, or else the packet that it strikes. Only what the link takes is counted. */
static int advance(const struct staged_run *staged)
{
    struct stage *stage = staged->stage;
    struct fault_counts before = stage->counts;
    struct fault_match match = match_at(staged, staged->done);
    uint32_t count = 1, matched = 1;
    int taken;

    if (match.actions || recorder_is_on(staged->route->links)) {
        taken = send_copy(staged, &match);
    } else {
        uint32_t most = delay_is_reordering(&stage->delay, staged->route->qp_number) ? 1 : staged->end - staged->done;
        for (; count < most; count++) {
            matched++;
            if (match_at(staged, staged->done + count).actions)
                break;
        }
        taken = send_intact(staged, count);
    }
    /* Takes back the counts of packets that were matched but not sent. */
    if (taken != (int)matched) {
        stage->counts = before;
        for (int i = 0; i < taken; i++)
            match_at(staged, staged->done + (uint32_t)i);
    }
    return taken;
}

/* The time that a run's packets each take on a capped link, with their IP and UDP headers. */
static uint64_t packet_time(uint64_t bits_per_second, const struct path *path, const struct packet *run)
{
    struct packet packet = *run;
    unsigned headers = (gid_is_ipv4(&path->destination) ? IPV4_HEADER_SIZE : GRH_SIZE) + UDP_HEADER_SIZE;

    packet_narrow(&packet, 0, 1);
    return DIV_ROUND_UP((frame_measure(path, &packet).size + headers) * 8 * MILLISECONDS(1000), bits_per_second);
}

/* How many of a run's packets the cap lets go now. ACKs and CM messages use up the rate, but do not wait for it. */
static uint32_t within_rate(uint64_t *free_at, const struct packet *run, uint64_t cost, uint64_t now)
{
    *free_at = MAX(*free_at, now - MIN(now, RATE_CREDIT));
    if (run->dest_qp == QPN_GSI || (!run->length && opcode_has(run->opcode, IS_RESPONSE)))
        return 1;
    return *free_at > now ? 0 : (uint32_t)MIN(packet_count(run), (now - *free_at) / cost + 1);
}

/* The same under all the caps that are aimed at the run. Gives what a packet costs under each of those. */
static uint32_t within_rates(const struct staged_run *staged, uint64_t costs[MAX_FAULT_SETTINGS])
{
    struct stage *stage = staged->stage;
    uint32_t count = packet_count(staged->run);

    for (unsigned i = 0; i < stage->spec.rates.count; i++) {
        const struct fault_setting *rate = &stage->spec.rates.list[i];
        if (!fault_target_fits(&rate->target, &staged->subject))
            continue;
        costs[i] = packet_time(rate->value, staged->path, staged->run);
        count = MIN(count, within_rate(&stage->link_free_at[i], staged->run, costs[i], staged->now));
    }
    return count;
}

int stage_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload)
{
    struct links *links = route->links;
    struct stage *stage = &links->stage;
    int saved_errno = errno, taken = 1;

    lock_take(&stage->lock);
    struct staged_run staged = {
        .stage = stage,
        .route = route,
        .path = path,
        .run = run,
        .payload = payload,
        .subject = {route->qp_number, packet_qpn(run), route->qp_ordinal, .peer = &path->destination},
        .now = clock_now()};
    uint64_t costs[MAX_FAULT_SETTINGS] = {0};
    struct fault_history *history =
        history_of(stage, route, opcode_has(run->opcode, IS_RESPONSE) ? STREAM_RESPONSES : STREAM_REQUESTS);

    stage_set_device(&staged.subject, link_find_port(links, &path->source));
    staged.end = within_rates(&staged, costs);
    stage->counts.stream = *history;
    while (staged.done < staged.end) {
        taken = advance(&staged);
        if (taken <= 0)
            break;
        staged.done += (uint32_t)taken;
    }
    *history = stage->counts.stream;
    for (unsigned i = 0; i < stage->spec.rates.count; i++)
        stage->link_free_at[i] += staged.done * costs[i];
    if (staged.now >= delay_earliest(&stage->delay))
        delay_release(&stage->delay, staged.now, staged.now);
    unlock(links, staged.now);
    errno = saved_errno;
    return taken == EMIT_FAULT ? EMIT_FAULT : (int)staged.done;
}

bool stage_has_request_faults(const struct links *links)
{
    return stage_has(&links->stage, RESPONDER_ACTIONS);
}

void stage_set_device(struct fault_subject *subject, const struct port *port)
{
    if (!port)
        return;
    subject->device = port->name;
    subject->interface = settings()->netdevs[port->index];
}

int stage_match_call(struct links *links, const struct fault_call *call, struct link_route *route)
{
    struct stage *stage = &links->stage;
    bool receives = call->verb == VERB_POST_RECV || call->verb == VERB_POST_SRQ_RECV;
    uint32_t *draws = NULL;
    int outcome = 0;

    lock_take(&stage->lock);
    if (route) {
        struct fault_history *history = history_of(stage, route, receives ? STREAM_ARRIVALS : STREAM_REQUESTS);
        draws = call->action == FAULT_FAIL ? &history->call_draws : &history->status_draws;
    }
    const struct fault_rule *rule = fault_match_call(&stage->spec, &stage->counts, call, draws);
    if (rule)
        outcome = call->action == FAULT_FAIL ? rule->error ?: verb_table[call->verb].error : rule->status;
    lock_give(&stage->lock);
    return outcome;
}

unsigned stage_match_arrival(struct link_route *route, const struct fault_subject *subject,
                             const struct packet *request)
{
    if (!route->links)
        return 0;
    struct stage *stage = &route->links->stage;

    lock_take(&stage->lock);
    struct fault_history *history = history_of(stage, route, STREAM_ARRIVALS);
    stage->counts.stream = *history;
    struct fault_match match = fault_match_packet(&stage->spec, &stage->counts, RESPONDER_ACTIONS, subject, request);
    *history = stage->counts.stream;
    route->forced |= (uint8_t)match.actions;
    lock_give(&stage->lock);
    return match.actions;
}

void stage_release(struct links *links, uint64_t now)
{
    struct stage *stage = &links->stage;

    if (now < delay_earliest(&stage->delay))
        return;
    int saved_errno = errno;
    lock_take(&stage->lock);
    delay_release(&stage->delay, now, now);
    unlock(links, now);
    errno = saved_errno;
}

void stage_drain(struct links *links, const struct timespec *limit)
{
    struct stage *stage = &links->stage;
    uint64_t give_up_at = (uint64_t)limit->tv_sec * MILLISECONDS(1000) + (uint64_t)limit->tv_nsec;

    if (!stage_is_on(links) || delay_earliest(&stage->delay) == NEVER || !lock_take_until(&stage->lock, limit))
        return;
    for (;;) {
        delay_release(&stage->delay, clock_now(), NEVER);
        link_flush_all(links, limit);
        if (delay_earliest(&stage->delay) == NEVER || clock_read(CLOCK_REALTIME) >= give_up_at)
            break;
        wait_idly(TIMER_GAP);
    }
    unlock(links, clock_now());
}

void stage_before_fork(struct links *links)
{
    lock_take(&links->stage.lock);
}

/* The parent still sends the packets that were delayed. */
void stage_after_fork(struct links *links, bool in_child)
{
    if (!in_child) {
        lock_give(&links->stage.lock);
        return;
    }
    forget_packets(&links->stage);
    recorder_forget(links);
    lock_reset(&links->stage.lock);
}
