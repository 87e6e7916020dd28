#include "calls.h"

#include <pthread.h>
#include <sched.h>
#include <sys/ioctl.h>

#include "check.h"

atomic_uint counted_calls;

static atomic_int listener = -1;
static atomic_bool supervisor_runs;
static bool (*is_counted)(const struct seccomp_notif *call);

static void *supervise(void *unused)
{
    supervisor_runs = true;
    while (listener < 0)
        sched_yield();
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call))
            continue;
        /* A call that a signal has interrupted meanwhile no longer has its arguments. It comes again. */
        if ((!is_counted || is_counted(&call)) && ioctl(listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) == 0)
            counted_calls++;
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND,
              &(struct seccomp_notif_resp){.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE});
    }
    return NULL;
}

void count_calls(scmp_filter_ctx filter, bool (*counts)(const struct seccomp_notif *call))
{
    pthread_t thread;

    is_counted = counts;
    CHECK_OK(pthread_create(&thread, NULL, supervise, NULL));
    while (!supervisor_runs)
        sched_yield();
    CHECK_OK(seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1));
    CHECK_OK(seccomp_load(filter));
    listener = seccomp_notify_fd(filter);
    seccomp_release(filter);
}
