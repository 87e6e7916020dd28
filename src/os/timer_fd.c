#include "os/timer_fd.h"

#include <errno.h>
#include <sys/timerfd.h>

#include "os/clock.h"
#include "os/descriptor.h"
#include "os/sys.h"

static void timer_ready(struct watch *watch)
{
    sys_read(watch->fd, &(uint64_t){0}, sizeof(uint64_t));
    CONTAINER_OF(watch, struct alarm, watch)->ring();
}

int alarm_open(struct alarm *alarm, void (*ring)(void))
{
    int fd = descriptor_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));

    *alarm = (struct alarm){{fd, timer_ready}, ring};
    int error = fd < 0 ? errno : watch_add(&alarm->watch);
    if (error)
        watch_close(&alarm->watch);
    return error;
}

void alarm_set(const struct alarm *alarm, uint64_t time)
{
    timerfd_settime(alarm->watch.fd, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value = clock_timespec(time)}, NULL);
}
