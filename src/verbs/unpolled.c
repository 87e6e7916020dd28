#include "verbs/unpolled.h"

#include <stdlib.h>
#include <unistd.h>

#include "diag/check/report.h"
#include "diag/check/waits.h"
#include "os/clock.h"
#include "os/timer_fd.h"

/* A thread that does the CQ's polling itself is caught soon. Where it may have told another, that one gets longer. */
#define TICK MILLISECONDS(20)
enum { OWN_TICKS = 2, OTHERS_TICKS = 50 };

struct unpolled {
    struct cq *cq;
    struct list_node node; /* the control lock covers it, and the CQ's lock the rest */
    uint64_t uses;         /* arms and polls */
    uint64_t ticks;        /* since the last of those */
    pid_t armer;
    const void *armer_identity, *poller_identity;
    bool has_several_pollers, is_reported;
    atomic_bool has_had_event;
    struct site site;
    struct site_cache sites;
};

/* The thread that last entered ibv_get_cq_event, while it is there. */
struct sleeper {
    struct lock lock; /* only ever tried, so a fork need not reset it */
    const void *_Atomic identity;
    struct site site;
    struct site_cache sites;
};

static struct list followed;
static struct timer_fd timer = {.watch.fd = -1};
static atomic_bool is_ticking;

/* Its address stands for the thread. */
static _Thread_local char identity;

static bool is_at_risk(const struct cq *cq)
{
    return cq->armed == ARMED_ANY && cq->count && !cq->unpolled->is_reported;
}

static void start_ticking(void)
{
    if (timer.watch.fd >= 0 && !atomic_exchange(&is_ticking, true))
        timer_fd_set(&timer, clock_now() + TICK);
}

static void report(struct sleeper *sleeper, uint32_t count, const struct site *armed)
{
    struct finding finding = {.kind = FINDING_UNPOLLED_CQ, .places = {{"armed", armed}}};
    struct text text = {0};
    struct site asleep;

    if (sleeper && lock_try(&sleeper->lock)) {
        asleep = sleeper->site;
        if (sleeper->identity)
            finding.places[1] = (struct place){"asleep", &asleep};
        lock_give(&sleeper->lock);
    }
    if (!finding_is_new(&finding))
        return;
    text_add(&text, "a thread sleeps on the channel of an armed CQ that holds ");
    text_add_count(&text, count, "completion");
    text_add(&text, ". Only a completion that comes after ibv_req_notify_cq raises an event: arm the CQ, then poll it "
                    "until it is empty, then sleep.");
    finding_report(&finding, &text);
}

static bool armer_polls_alone(const struct unpolled *state)
{
    if (!state->poller_identity)
        return !state->has_had_event;
    return state->poller_identity == state->armer_identity && !state->has_several_pollers;
}

/* Returns whether the CQ needs another look. */
static bool look_at(struct unpolled *state)
{
    struct cq *cq = state->cq;
    int fd = cq->ibv.channel->fd;

    cq_lock(cq);
    bool at_risk = is_at_risk(cq), is_alone = at_risk && armer_polls_alone(state);
    uint64_t uses = state->uses, ticks = ++state->ticks;
    pid_t armer = state->armer;
    lock_give(&cq->lock);
    if (!at_risk)
        return false;
    bool sleeps = ticks % OTHERS_TICKS == 0 ? thread_that_waits_for(fd)
                                            : is_alone && ticks >= OWN_TICKS && thread_waits_for(armer, fd);
    if (!sleeps)
        return true;

    cq_lock(cq);
    bool is_stuck = is_at_risk(cq) && state->uses == uses;
    state->is_reported |= is_stuck;
    struct site site = state->site;
    uint32_t count = cq->count;
    lock_give(&cq->lock);
    if (is_stuck)
        report(channel_of(cq->ibv.channel)->sleeper, count, &site);
    return !is_stuck;
}

static void tick(struct timer_fd *expired)
{
    is_ticking = false;
    LIST_EACH (struct unpolled, state, &followed, node)
        if (look_at(state))
            start_ticking();
}

static void forget_timer(void)
{
    timer.watch.fd = -1;
    is_ticking = false;
}

void unpolled_follow(struct cq *cq)
{
    static struct fork_handler on_fork = {.child = forget_timer};

    if (!cq->ibv.channel || !check_looks_for(FINDING_UNPOLLED_CQ))
        return;
    control_on_fork(&on_fork);
    if (timer.watch.fd < 0)
        timer_fd_open(&timer, tick);
    cq->unpolled = calloc(1, sizeof *cq->unpolled);
    if (!cq->unpolled)
        return;
    cq->unpolled->cq = cq;
    list_append(&followed, &cq->unpolled->node);
}

void unpolled_forget(struct cq *cq)
{
    if (cq->unpolled)
        list_remove(&followed, &cq->unpolled->node);
    free(cq->unpolled);
}

static void note_use(struct unpolled *state)
{
    state->uses++;
    state->ticks = 0;
}

/* Any new completion disarms the CQ, so this is the only way for one to be armed and not empty. */
void unpolled_note_arm(struct cq *cq)
{
    struct unpolled *state = cq->unpolled;

    note_use(state);
    state->is_reported = false;
    if (!is_at_risk(cq))
        return;
    state->armer = gettid();
    state->armer_identity = &identity;
    state->site = site_here_cached(&state->sites);
    start_ticking();
}

void unpolled_note_poll(struct cq *cq)
{
    struct unpolled *state = cq->unpolled;

    note_use(state);
    state->has_several_pollers |= state->poller_identity && state->poller_identity != &identity;
    state->poller_identity = &identity;
}

struct sleeper *unpolled_new_sleeper(void)
{
    return check_looks_for(FINDING_UNPOLLED_CQ) ? calloc(1, sizeof(struct sleeper)) : NULL;
}

void unpolled_note_sleep(struct sleeper *sleeper)
{
    if (!lock_try(&sleeper->lock))
        return;
    sleeper->identity = &identity;
    sleeper->site = site_here_cached(&sleeper->sites);
    lock_give(&sleeper->lock);
}

void unpolled_note_wake(struct sleeper *sleeper, struct ibv_cq *cq)
{
    atomic_compare_exchange_strong(&sleeper->identity, &(const void *){&identity}, NULL);
    if (cq && cq_of(cq)->unpolled)
        cq_of(cq)->unpolled->has_had_event = true;
}
