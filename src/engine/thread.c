#include "engine/thread.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "engine/timers.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/sys.h"
#include "os/thread.h"
#include "os/wait.h"

#define MIN_LEASE MICROSECONDS(125)
#define MAX_LEASE MILLISECONDS(1)
/* A program that polled this recently is taken to be in its polling loop still. */
#define RECENT_POLL MICROSECONDS(50)
/* After one-sided work for a program that makes no calls, waiting awake for more is cheaper than being woken. */
#define SPIN_TIME MICROSECONDS(50)
#define GATHER_TIME MICROSECONDS(4)
#define PASSIVE_AFTER MILLISECONDS(1)
/* The thread's own deferred ACK waits longer than a poller's, since the program has yet to get the core back. */
#define ACK_PATIENCE MICROSECONDS(60)
#define MIN_SLEEP MICROSECONDS(30)
#define MAX_LINK_WAIT MILLISECONDS(2)
#define CONTROL_INTERVAL MICROSECONDS(500)
#define CONTROL_RETRY MICROSECONDS(50)
#define CONTROL_PATIENCE MILLISECONDS(5)
#define BLIND_SLEEP MILLISECONDS(1)
#define BATCH_BAN MILLISECONDS(20)
#define SHORT_SLICE MICROSECONDS(100)

enum { MIN_WINS = 4, MAX_WINS = 64, MAX_SPIN_SKIPS = 64, MAX_CONTROL_MISSES = 1000 };

/* Hints that pass between threads. Where no order is given, a stale value costs only time. */
static struct {
    /* When the thread will next run unbidden; 0 while it is awake. It stores this and then looks for work, while others
     * leave work and then load this, all sequentially consistent, so that one always sees the other. */
    _Alignas(64) _Atomic uint64_t wakes_at;
    _Atomic bool standing_by; /* changes only under the engine's lock */
    _Atomic bool summoned;    /* there is work that no timer or packet will announce */
    _Atomic bool polled, posted;
    _Atomic unsigned wins; /* packets in a row that the program took, or was about to take, by polling */
    _Atomic unsigned wins_needed;
    _Atomic uint64_t batches_banned_until;
    int bell, control;

    _Alignas(64) _Atomic uint64_t last_poll;
    _Atomic bool hungry; /* the last poll found nothing */
} shared = {.bell = -1};

/* The thread's own. */
struct habits {
    uint64_t lease, leased_at, link_wait, program_seen_at, control_seen_at, spin_until;
    unsigned spin_skips, spin_penalty, control_misses;
};

#define PEEK(field) atomic_load_explicit(&shared.field, memory_order_relaxed)
#define POKE(field, value) atomic_store_explicit(&shared.field, value, memory_order_relaxed)

void background_wake(void)
{
    int saved_errno = errno;
    if (shared.bell >= 0)
        sys_write(shared.bell, &(uint64_t){1}, sizeof(uint64_t));
    errno = saved_errno;
}

void background_wake_by(uint64_t deadline)
{
    if (deadline == 0 && !shared.summoned)
        shared.summoned = true;
    if (deadline < shared.wakes_at && !shared.standing_by && atomic_exchange(&shared.wakes_at, 0))
        background_wake();
}

void background_listen(void)
{
    if (shared.wins)
        shared.wins = 0;
    if (shared.standing_by && atomic_exchange(&shared.wakes_at, 0))
        background_wake();
}

bool background_stands_by(void)
{
    return PEEK(standing_by);
}

bool background_covers_batches(uint64_t now)
{
    return shared.standing_by && now >= PEEK(batches_banned_until);
}

void background_note_poll(uint64_t now, const struct round *round, bool found)
{
    if (!PEEK(polled))
        POKE(polled, true);
    POKE(last_poll, round->packets > 4 || round->backlog ? clock_now() : now);
    POKE(hungry, !found);
    if (!PEEK(standing_by)) {
        if (round->packets && ++shared.wins == PEEK(wins_needed))
            background_wake_by(0);
        else if (round->backlog || round->again_at != NEVER)
            background_wake_by(0);
    }
}

void background_note_post(enum backlog_state state)
{
    if (!PEEK(posted))
        POKE(posted, true);
    if (state != BACKLOG_QUIET)
        background_wake_by(0);
}

static bool polled_recently(uint64_t now)
{
    return now < PEEK(last_poll) + RECENT_POLL;
}

/* Judges from one round whether the program would have done this work itself. */
static void learn(struct habits *habits, const struct round *round, uint64_t now)
{
    bool in_loop = polled_recently(now);

    if (!shared.standing_by) {
        /* An old poll that found nothing says neither: we may have taken the core from the program's loop. */
        if (round->packets && in_loop)
            shared.wins = PEEK(hungry) || !round->one_sided ? shared.wins + 1 : 0;
        else if (round->packets && !PEEK(hungry))
            shared.wins = 0;
    } else if (round->one_sided && !in_loop) {
        /* A request lay waiting while the program, it seems, watched its memory. */
        shared.wins = 0;
        shared.wins_needed = MIN(shared.wins_needed * 2, MAX_WINS);
    } else if (habits->lease == MAX_LEASE) {
        shared.wins_needed = MIN_WINS;
    }
}

static void choose_mode(struct habits *habits, uint64_t now)
{
    bool polled = atomic_exchange(&shared.polled, false), posted = atomic_exchange(&shared.posted, false);

    if (polled || posted)
        habits->program_seen_at = now;
    if (shared.standing_by && now >= MAX(PEEK(last_poll), habits->leased_at) + MIN_LEASE && !polled)
        shared.wins = 0;
    bool stand_by = shared.wins >= shared.wins_needed;
    habits->lease = stand_by && shared.standing_by ? MIN(habits->lease * 2, MAX_LEASE) : MIN_LEASE;
    shared.standing_by = stand_by;
}

/* Whether to go round again without sleeping. */
static bool stays_awake(struct habits *habits, const struct round *round, uint64_t now)
{
    if (shared.standing_by)
        return false;
    bool passive = now >= habits->program_seen_at + PASSIVE_AFTER;
    if (round->packets && habits->spin_until)
        habits->spin_penalty = 0;
    if (passive && (round->one_sided || round->backlog == BACKLOG_READY || (habits->spin_until && round->packets))) {
        habits->spin_until = habits->spin_skips ? 0 : clock_now() + SPIN_TIME;
        habits->spin_skips -= habits->spin_skips > 0;
    }
    if (round->backlog == BACKLOG_READY || now < habits->spin_until)
        return true;
    if (habits->spin_until) {
        habits->spin_skips = habits->spin_penalty;
        habits->spin_penalty = MIN(habits->spin_penalty * 2 + 1, MAX_SPIN_SKIPS);
        habits->spin_until = 0;
    }
    return false;
}

static uint64_t choose_deadline(struct habits *habits, const struct round *round, uint64_t now)
{
    /* The program may have had no core during the round, so its lease starts only now. */
    if (shared.standing_by) {
        habits->leased_at = clock_now();
        return habits->leased_at + habits->lease;
    }
    uint64_t deadline = MAX(round->again_at, now + MIN_SLEEP);
    habits->link_wait =
        round->backlog == BACKLOG_LINK_FULL && !round->packets ? MIN(habits->link_wait * 2, MAX_LINK_WAIT) : MIN_SLEEP;
    return round->backlog == BACKLOG_LINK_FULL ? MIN(deadline, now + habits->link_wait) : deadline;
}

/* A slow verb must not stop the data path, so we wait for the control lock seldom and briefly. Returns the misses. */
static unsigned serve_control(unsigned misses)
{
    if (!(misses == MAX_CONTROL_MISSES ? control_lock_within(CONTROL_PATIENCE) : control_try_lock()))
        return misses % MAX_CONTROL_MISSES + 1;
    watch_dispatch();
    control_unlock();
    return 0;
}

/* Linux refuses to poll more descriptors than the limit allows open. Then any of them may be ready after a pause. */
static void poll_or_guess(struct pollfd *fds, nfds_t count, struct timespec *timeout)
{
    if (sys_ppoll(fds, count, timeout) >= 0 || errno == EINTR)
        return;
    if (!timeout || timeout->tv_sec || timeout->tv_nsec)
        wait_idly(BLIND_SLEEP);
    for (nfds_t i = 0; i < count; i++)
        fds[i].revents = fds[i].fd >= 0 ? POLLIN : 0;
}

/* Called with the engine's lock, which it gives up while it waits. With a deadline of 0 it only looks. */
static void sleep_until(struct habits *habits, uint64_t deadline)
{
    struct pollfd fds[2 + LINK_MAX_DESCRIPTORS];
    bool listening = !shared.standing_by;

    fds[0] = (struct pollfd){.fd = shared.bell, .events = POLLIN};
    bool skips_control = habits->control_misses;
    fds[1] = (struct pollfd){.fd = skips_control ? -1 : shared.control, .events = POLLIN};
    if (skips_control)
        deadline = MIN(deadline, habits->control_seen_at + CONTROL_RETRY);
    shared.wakes_at = deadline;
    if (listening && timers_earliest() < deadline)
        shared.wakes_at = deadline = timers_earliest();
    bool overtaken = listening ? timers_earliest() < deadline || shared.summoned : shared.wins < shared.wins_needed;
    int count = link_prepare_sleep(fds + 2, listening && deadline, deadline);
    engine_release();

    uint64_t now = clock_now();
    struct timespec timeout = clock_timespec(deadline > now && count >= 0 && !overtaken ? deadline - now : 0);
    poll_or_guess(fds, 2 + (nfds_t)MAX(count, 0), deadline == NEVER && count >= 0 && !overtaken ? NULL : &timeout);
    shared.wakes_at = 0;
    /* The program has closed every descriptor behind our back. The thread stays, since last_thread.c counts on it. */
    if (fds[0].revents & POLLNVAL || fds[1].revents & POLLNVAL)
        wait_until(NEVER, NULL, 0);
    if (fds[0].revents)
        sys_read(shared.bell, &(uint64_t){0}, sizeof(uint64_t));
    habits->control_misses = fds[1].revents || skips_control ? serve_control(habits->control_misses) : 0;
    habits->control_seen_at = now = clock_now();
    engine_lock_last();
    link_wake(fds + 2, count, now);
}

/* A short slice lets a recent kernel run us at once on a core where the program spins. Others ignore it. */
static void ask_for_prompt_wakeups(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attr = {0};

    if (syscall(SYS_sched_getattr, 0, &attr, sizeof attr, 0) == 0 && attr.policy == SCHED_OTHER) {
        attr.runtime = SHORT_SLICE;
        syscall(SYS_sched_setattr, 0, &attr, 0);
    }
    prctl(PR_SET_TIMERSLACK, MICROSECONDS(10), 0L, 0L, 0L);
    prctl(PR_SET_NAME, "uroce", 0L, 0L, 0L);
}

/* Defined only in a program that has ThreadSanitizer, where it makes all of a thread's accesses invisible. */
__attribute__((weak, visibility("default"))) void AnnotateIgnoreReadsBegin(const char *file, int line);

/* Reading right behind a writer of small messages takes each cache line away from it, and costs an ACK for each. */
static void let_batch_gather(uint64_t now)
{
    while (clock_now() < now + GATHER_TIME)
        spin_pause();
}

static void *run(void *unused)
{
    struct habits habits = {.lease = MIN_LEASE, .link_wait = MIN_SLEEP};

    /* This thread is the adapter, whose copies are ordered by the peer and not by anything in this process. */
    if (AnnotateIgnoreReadsBegin)
        AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    engine_lock();
    ask_for_prompt_wakeups();
    for (;;) {
        uint64_t now = clock_now();
        bool stood_by = shared.standing_by;
        shared.summoned = false;
        /* Work taken from a polling thread is done no sooner, and we may lose the core while holding the lock. */
        struct round round = stood_by && polled_recently(now) && shared.wins ? (struct round){.again_at = NEVER}
                                                                             : engine_run(now, ACK_PATIENCE);
        learn(&habits, &round, now);
        choose_mode(&habits, now);
        /* After the mode has been set: a poster that has seen a stand-by has already added to its batch. */
        if (stood_by && link_flush_all(NULL) && now >= PEEK(last_poll) + MIN_LEASE)
            shared.batches_banned_until = now + BATCH_BAN;

        if (!stays_awake(&habits, &round, now) && (shared.standing_by || !stood_by)) {
            sleep_until(&habits, choose_deadline(&habits, &round, now));
        } else if (now >= habits.control_seen_at + CONTROL_INTERVAL) {
            sleep_until(&habits, 0);
        } else {
            engine_release();
            if (round.backlog != BACKLOG_READY && round.small_writes > 1)
                let_batch_gather(now);
            engine_lock_last();
        }
    }
    return NULL;
}

static int start_thread(void)
{
    /* The thread waits for this lock, so that it does nothing until it has its own policy. */
    engine_lock();
    int error = thread_start(run);
    engine_release();
    return error;
}

static int explain_start(const char *what, int error)
{
    static struct log_limit limit;
    const char *cure = "";

    if (error == EPERM || error == ENOSYS)
        cure = "; the sandbox's seccomp profile must allow it";
    else if (error == EAGAIN)
        cure = "; raise ulimit -u, or the container's limit on processes or memory";
    else if (error == EMFILE)
        cure = "; raise ulimit -n";
    if (error && log_limit_allows(&limit))
        log_print(LOG_ERROR, "cannot start the device: %s: %s%s", what, strerror(error), cure);
    return error;
}

int background_start(void)
{
    shared.wins_needed = MIN_WINS;
    shared.control = watch_descriptor();
    if (shared.control < 0)
        return explain_start("epoll_create1", errno);
    if (shared.bell < 0)
        shared.bell = descriptor_adopt((int)syscall(SYS_eventfd2, 0, EFD_NONBLOCK | EFD_CLOEXEC));
    return shared.bell < 0 ? explain_start("eventfd", errno) : explain_start("pthread_create", start_thread());
}

void background_after_fork(void)
{
    memset((void *)&shared, 0, sizeof shared);
    shared.bell = -1;
}
