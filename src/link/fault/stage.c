#include "link/fault/stage.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "link/capture/recorder.h"
#include "link/fault/delay.h"
#include "link/udp/udp.h"
#include "os/control.h"
#include "os/log.h"
#include "os/timer_fd.h"
#include "os/wait.h"
#include "wire/aeth.h"

/* Time that a capped link has left unused is kept this long, which covers a sender's sleep. */
#define RATE_CREDIT MILLISECONDS(4)
/* The timer lets packets that are due close together share a wake-up. */
#define TIMER_GAP MICROSECONDS(50)

#define SENDER_ACTIONS (FAULT_BIT(FAULT_ACTIONS) - 1 - FAULT_BIT(FAULT_RNR))
#define RESPONDER_ACTIONS (FAULT_BIT(FAULT_RNR) | FAULT_BIT(FAULT_ACCESS))

_Atomic bool stage_in_use;

static _Atomic bool judges_requests;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct fault_spec spec;
static struct fault_tally tally;
static uint32_t generation; /* of the spec */
static struct fault_draws manager_draws;
static uint64_t link_free_at; /* under a rate cap */
static uint64_t armed_for = NEVER;

/* The control lock covers these. */
static struct timer_fd timer = {.watch.fd = -1};
static char spec_text[MAX_FAULT_TEXT + sizeof ",seed=18446744073709551615"];
static bool configured;

static void unlock(uint64_t now)
{
    uint64_t due = hold_earliest();

    if (due == NEVER && fault_spec_is_empty(&spec) && !recorder_is_on())
        stage_in_use = false;
    if (due < armed_for && (due = MAX(due, now + TIMER_GAP)) < armed_for) {
        armed_for = due;
        timer_fd_set(&timer, due);
    }
    pthread_mutex_unlock(&lock);
}

static void release_due(void)
{
    pthread_mutex_lock(&lock);
    uint64_t now = clock_now();
    armed_for = NEVER;
    hold_release(now, now);
    unlock(now);
    link_flush();
}

static int start_timer(void)
{
    return timer.watch.fd >= 0 ? 0 : timer_fd_open(&timer, release_due);
}

static bool set_faults(const char *text, uint64_t default_seed, struct fault_error *error)
{
    struct fault_spec fresh;

    if (!fault_spec_parse(&fresh, text, error))
        return false;
    bool empty = fault_spec_is_empty(&fresh);
    if (!empty && (errno = start_timer())) {
        snprintf(error->text, sizeof error->text, "cannot make a timer: %m");
        return false;
    }
    snprintf(spec_text, sizeof spec_text, "%s", empty ? "" : text);
    if (!empty && !fresh.has_seed) {
        fresh.seed = default_seed;
        snprintf(spec_text, sizeof spec_text, "%s,seed=%llu", text, (unsigned long long)fresh.seed);
    }
    pthread_mutex_lock(&lock);
    spec = fresh;
    tally = (struct fault_tally){0};
    judges_requests = false;
    for (unsigned i = 0; i < spec.rule_count; i++)
        if (FAULT_BIT(spec.rules[i].action) & RESPONDER_ACTIONS)
            judges_requests = true;
    generation++;
    link_free_at = 0;
    stage_in_use = true;
    unlock(clock_now());
    return true;
}

bool stage_set_faults(const char *text, struct fault_error *error)
{
    return set_faults(text, (uint32_t)sys_random(), error);
}

const char *stage_faults(void)
{
    return spec_text;
}

int stage_start(void)
{
    struct fault_error error;

    /* A forked child keeps its parent's faults. */
    if (!configured && settings()->fault) {
        /* `uroce run` chooses and prints one seed for all its processes. */
        const char *seed = getenv(FAULT_SEED_VARIABLE);
        if (!set_faults(settings()->fault, seed ? strtoull(seed, NULL, 10) : (uint32_t)sys_random(), &error)) {
            log_print(LOG_ERROR, "UROCE_FAULT: %s", error.text);
            return EINVAL;
        }
        if (!seed && spec_text[0])
            log_print(LOG_WARN, "injecting faults: %s", spec_text);
    }
    configured = true;
    recorder_start();
    stage_in_use = spec_text[0] || recorder_is_on();
    return spec_text[0] ? start_timer() : 0;
}

static struct fault_history *history_of(struct link_route *route, enum fault_stream stream)
{
    struct fault_draws *draws = route->qp_ordinal ? &route->draws : &manager_draws;

    if (draws->generation != generation)
        *draws = (struct fault_draws){.generation = generation};
    return &draws->streams[stream];
}

/* A run on its way through the stage. */
struct passage {
    struct link_route *route;
    const struct path *path;
    const struct packet *run;
    const struct span *payload;
    struct fault_subject subject;
    uint32_t done, end; /* in packets */
    uint64_t now;
};

static struct packet part_of(const struct passage *passage, uint32_t first, uint32_t count)
{
    struct packet part = *passage->run;

    packet_narrow(&part, first, count);
    /* Under a low cap, the end of the run may be further off than the QP's timeout. */
    if (first + count == passage->end)
        part.ack_request = passage->run->ack_request;
    return part;
}

static struct verdict judge(const struct passage *passage, uint32_t index)
{
    struct packet packet = part_of(passage, index, 1);
    return fault_judge(&spec, &tally, SENDER_ACTIONS, &passage->subject, &packet);
}

/* Unharmed packets go on as a run, with no copy. */
static int send_stretch(const struct passage *passage, uint32_t count)
{
    struct packet part = part_of(passage, passage->done, count);
    struct span rest;

    span_from(&rest, passage->payload, part.length ? passage->done * passage->run->mtu : 0);
    int taken = link_send_unstaged(passage->route, passage->path, &part, &rest);
    if (taken > 0)
        hold_note_passed(passage->route->qp_number, passage->now);
    return taken;
}

static int send_parcel(const struct passage *passage, const struct verdict *verdict)
{
    struct parcel *parcel = parcel_new();
    if (!parcel)
        return 0;
    struct packet *packet = &parcel->packet;

    *packet = part_of(passage, passage->done, 1);
    parcel->verdict = *verdict;
    parcel->path = udp_path(passage->path, packet);
    if (verdict_has(verdict, FAULT_ACCESS))
        packet->rkey = SPOILT_KEY;
    if (verdict_has(verdict, FAULT_ECN) && parcel->path.format == LINK_ROCE)
        parcel->path.traffic_class |= ECN_CONGESTED;
    else if (verdict_has(verdict, FAULT_ECN))
        packet->fecn = true;
    if (opcode_has(packet->opcode, HAS_AETH) && packet->syndrome & SYNDROME_KIND_MASK) {
        parcel->verdict.actions |= passage->route->forced;
        passage->route->forced = 0;
    }
    if (packet->dest_qp == QPN_GSI)
        packet->psn = recorder_tag();

    bool readable = !packet->length || span_read(passage->payload, passage->done * passage->run->mtu, parcel->payload,
                                                 packet->length, NULL);
    if (readable && hold_submit(parcel, passage->route, passage->now))
        return 1;
    parcel_free(parcel);
    return readable ? 0 : EMIT_FAULT;
}

/* Sends the next unharmed stretch, or else the next packet. Only what the link takes is counted. */
static int advance(const struct passage *passage)
{
    struct fault_tally before = tally;
    struct verdict verdict = judge(passage, passage->done);
    uint32_t count = 1, judged = 1;
    int taken;

    if (verdict.actions || recorder_is_on()) {
        taken = send_parcel(passage, &verdict);
    } else {
        uint32_t most = hold_awaits_overtaking(passage->route->qp_number) ? 1 : passage->end - passage->done;
        while (count < most && (judged++, !judge(passage, passage->done + count).actions))
            count++;
        taken = send_stretch(passage, count);
    }
    if (taken != (int)judged) {
        tally = before;
        for (int i = 0; i < taken; i++)
            judge(passage, passage->done + (uint32_t)i);
    }
    return taken;
}

/* The time that a run's packets each take on a capped link, with their IP and UDP headers. */
static uint64_t packet_time(const struct path *path, const struct packet *run)
{
    struct packet packet = *run;
    unsigned envelope = (gid_is_ipv4(&path->destination) ? IPV4_HEADER_SIZE : GRH_SIZE) + UDP_HEADER_SIZE;

    packet_narrow(&packet, 0, 1);
    return DIV_ROUND_UP((frame_measure(path, &packet).size + envelope) * 8 * MILLISECONDS(1000), spec.bits_per_second);
}

/* How many of a run's packets the cap lets go now. ACKs and CM messages use up the rate, but do not wait for it. */
static uint32_t within_rate(const struct packet *run, uint64_t cost, uint64_t now)
{
    link_free_at = MAX(link_free_at, now - MIN(now, RATE_CREDIT));
    if (run->dest_qp == QPN_GSI || (!run->length && opcode_has(run->opcode, IS_RESPONSE)))
        return 1;
    return link_free_at > now ? 0 : (uint32_t)MIN(packet_count(run), (now - link_free_at) / cost + 1);
}

int stage_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload)
{
    int saved_errno = errno, taken = 1;

    pthread_mutex_lock(&lock);
    struct passage passage = {.route = route,
                              .path = path,
                              .run = run,
                              .payload = payload,
                              .subject = {route->qp_number, packet_qpn(run), route->qp_ordinal},
                              .now = clock_now()};
    uint64_t cost = spec.bits_per_second ? packet_time(path, run) : 0;
    struct fault_history *history =
        history_of(route, opcode_has(run->opcode, IS_RESPONSE) ? STREAM_RESPONSES : STREAM_REQUESTS);

    passage.end = cost ? within_rate(run, cost, passage.now) : packet_count(run);
    tally.stream = *history;
    while (passage.done < passage.end && (taken = advance(&passage)) > 0)
        passage.done += (uint32_t)taken;
    *history = tally.stream;
    link_free_at += passage.done * cost;
    if (passage.now >= hold_earliest())
        hold_release(passage.now, passage.now);
    unlock(passage.now);
    errno = saved_errno;
    return taken == EMIT_FAULT ? EMIT_FAULT : (int)passage.done;
}

bool stage_judges_requests(void)
{
    return judges_requests;
}

struct verdict stage_judge_request(struct link_route *route, uint32_t peer_number, const struct packet *request)
{
    struct fault_subject subject = {route->qp_number, peer_number, route->qp_ordinal};

    pthread_mutex_lock(&lock);
    struct fault_history *history = history_of(route, STREAM_ARRIVALS);
    tally.stream = *history;
    struct verdict verdict = fault_judge(&spec, &tally, RESPONDER_ACTIONS, &subject, request);
    *history = tally.stream;
    route->forced |= (uint8_t)verdict.actions;
    pthread_mutex_unlock(&lock);
    return verdict;
}

void stage_release(uint64_t now)
{
    if (now < hold_earliest())
        return;
    int saved_errno = errno;
    pthread_mutex_lock(&lock);
    hold_release(now, now);
    unlock(now);
    errno = saved_errno;
}

void stage_drain(const struct timespec *limit)
{
    uint64_t give_up_at = (uint64_t)limit->tv_sec * MILLISECONDS(1000) + (uint64_t)limit->tv_nsec;

    if (hold_earliest() == NEVER || pthread_mutex_timedlock(&lock, limit))
        return;
    for (;;) {
        hold_release(clock_now(), NEVER);
        link_flush_all(limit);
        if (hold_earliest() == NEVER || clock_read(CLOCK_REALTIME) >= give_up_at)
            break;
        wait_idly(TIMER_GAP);
    }
    unlock(clock_now());
}

void stage_before_fork(void)
{
    pthread_mutex_lock(&lock);
}

void stage_after_fork(bool in_child)
{
    if (in_child) {
        hold_forget();
        recorder_forget();
        timer.watch.fd = -1;
        armed_for = NEVER;
        stage_in_use = false;
    }
    pthread_mutex_unlock(&lock);
}
