#include "engine/thread.h"

#include <errno.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "engine/background.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/sys.h"
#include "os/thread.h"
#include "os/wait.h"

/* A thread that does not sleep looks at its descriptors this often. */
#define CONTROL_INTERVAL MICROSECONDS(500)

/* A slow verb must not stop the data path, so the control lock is mostly only tried, and seldom waited for. */
#define CONTROL_RETRY MICROSECONDS(50)
#define CONTROL_TIMEOUT MILLISECONDS(5)
enum { MAX_CONTROL_MISSES = 1000 };

#define BLIND_SLEEP MILLISECONDS(1)
#define SHORT_SLICE MICROSECONDS(100)
#define TIMER_SLACK MICROSECONDS(10)

enum { EVENTFD, CONTROL, FIRST_LINK };

uint64_t worker_thread_now(struct worker *worker)
{
    return clock_now();
}

uint64_t worker_thread_recent(struct worker *worker)
{
    return clock_recent();
}

void worker_thread_wake(struct worker *worker)
{
    const struct worker_thread *thread = CONTAINER_OF(worker, struct worker_thread, worker);
    int saved_errno = errno;

    if (thread->eventfd >= 0)
        sys_write(thread->eventfd, &(uint64_t){1}, sizeof(uint64_t));
    errno = saved_errno;
}

void worker_thread_yield(struct worker *worker)
{
    thread_yield();
}

void worker_thread_nap(struct worker *worker, uint64_t length)
{
    struct timespec timeout = clock_timespec(length);
    int saved_errno = errno;

    sys_futex_wait(&worker->background.someone_naps, true, &timeout);
    errno = saved_errno;
}

static void serve_control(struct worker_thread *thread)
{
    bool waits = thread->control_misses == MAX_CONTROL_MISSES;

    if (!(waits ? control_lock_within(CONTROL_TIMEOUT) : control_try_lock())) {
        thread->control_misses = waits ? 1 : thread->control_misses + 1;
        return;
    }
    watch_dispatch();
    control_unlock();
    thread->control_misses = 0;
}

/* Linux refuses to poll more descriptors than the limit allows open. Then any of them may be ready after a pause. */
static void poll_or_guess(struct pollfd *fds, nfds_t count, uint64_t until)
{
    uint64_t now = clock_now();
    struct timespec timeout = clock_timespec(until - MIN(now, until));

    if (sys_ppoll(fds, count, until == NEVER ? NULL : &timeout) >= 0 || errno == EINTR)
        return;
    if (until > now)
        wait_idly(BLIND_SLEEP);
    for (nfds_t i = 0; i < count; i++)
        fds[i].revents = fds[i].fd >= 0 ? POLLIN : 0;
}

/* Called with the worker's lock, which it gives up while it waits. With a time of 0 it only looks. */
static void sleep_until(struct worker_thread *thread, uint64_t wanted)
{
    struct worker *worker = &thread->worker;
    struct pollfd fds[FIRST_LINK + LINK_MAX_DESCRIPTORS];
    bool control_is_owed = thread->control_misses;

    fds[EVENTFD] = (struct pollfd){.fd = thread->eventfd, .events = POLLIN};
    fds[CONTROL] = (struct pollfd){.fd = control_is_owed ? -1 : thread->control_fd, .events = POLLIN};
    if (control_is_owed)
        wanted = MIN(wanted, thread->control_seen_at + CONTROL_RETRY);
    uint64_t until = background_begin_sleep(worker, wanted);
    int count = link_prepare_sleep(&worker->links, fds + FIRST_LINK, until && !background_stands_by(worker), until);
    worker_release(worker);

    poll_or_guess(fds, FIRST_LINK + (nfds_t)MAX(count, 0), count < 0 ? 0 : until);
    background_end_sleep(worker);
    /* The program has closed every descriptor behind our back. The thread stays, since last_thread.c counts on it. */
    if ((fds[EVENTFD].revents | fds[CONTROL].revents) & POLLNVAL)
        wait_until(NEVER, NULL, 0);
    if (fds[EVENTFD].revents)
        sys_read(thread->eventfd, &(uint64_t){0}, sizeof(uint64_t));
    if (fds[CONTROL].revents || control_is_owed)
        serve_control(thread);
    thread->control_seen_at = clock_now();
    worker_lock_last(worker);
    link_wake(&worker->links, fds + FIRST_LINK, count, thread->control_seen_at);
}

/* Lets whoever waits for the worker's lock have it. */
static void spin_until(struct worker *worker, uint64_t until)
{
    worker_release(worker);
    while (until && clock_now() < until)
        spin_pause();
    worker_lock_last(worker);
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
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK, 0L, 0L, 0L);
}

/* Defined only in a program that has ThreadSanitizer, where it makes all of a thread's accesses invisible. */
__attribute__((weak, visibility("default"))) void AnnotateIgnoreReadsBegin(const char *file, int line);

static void *run(void *argument)
{
    struct worker_thread *thread = argument;
    struct worker *worker = &thread->worker;

    /* This thread is the adapter, whose copies are ordered by the peer and not by anything in this process. */
    if (AnnotateIgnoreReadsBegin)
        AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    worker_lock(worker);
    ask_for_prompt_wakeups();
    prctl(PR_SET_NAME, "uroce", 0L, 0L, 0L);
    for (;;) {
        struct idle_decision decision = background_run(worker);
        if (decision.action == IDLE_SLEEP)
            sleep_until(thread, decision.until);
        else if (clock_recent() >= thread->control_seen_at + CONTROL_INTERVAL)
            sleep_until(thread, 0);
        else
            spin_until(worker, decision.until);
    }
    return NULL;
}

int worker_thread_start(struct worker_thread *thread, const char **failed_call)
{
    *failed_call = "epoll_create1";
    thread->control_misses = 0;
    thread->control_fd = watch_descriptor();
    if (thread->control_fd < 0)
        return errno;

    *failed_call = "eventfd";
    if (thread->eventfd < 0)
        thread->eventfd = descriptor_adopt((int)syscall(SYS_eventfd2, 0, EFD_NONBLOCK | EFD_CLOEXEC));
    if (thread->eventfd < 0)
        return errno;

    /* The thread waits for this lock, so that it does nothing until it has its own scheduling policy. */
    *failed_call = "pthread_create";
    worker_lock(&thread->worker);
    int error = thread_start(run, thread);
    worker_release(&thread->worker);
    return error;
}
