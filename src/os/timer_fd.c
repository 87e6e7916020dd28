#include "os/timer_fd.h"

#include <errno.h>
#include <sys/timerfd.h>

#include "os/clock.h"
#include "os/descriptor.h"
#include "os/sys.h"

static void timer_ready(struct watch *watch)
{
    struct timer_fd *timer = CONTAINER_OF(watch, struct timer_fd, watch);

    sys_read(watch->fd, &(uint64_t){0}, sizeof(uint64_t));
    timer->expired(timer);
}

int timer_fd_open(struct timer_fd *timer, void (*expired)(struct timer_fd *timer))
{
    int fd = descriptor_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));

    *timer = (struct timer_fd){{fd, timer_ready}, expired};
    int error = fd < 0 ? errno : watch_add(&timer->watch);
    if (error)
        watch_close(&timer->watch);
    return error;
}

void timer_fd_set(const struct timer_fd *timer, uint64_t time)
{
    timerfd_settime(timer->watch.fd, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value = clock_timespec(time)}, NULL);
}
