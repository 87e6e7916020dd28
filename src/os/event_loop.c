#include "os/event_loop.h"

#include <assert.h>
#include <errno.h>

#include "os/descriptor.h"
#include "os/sys.h"

int event_loop_open(struct event_loop *loop)
{
    if (loop->fd < 0)
        loop->fd = descriptor_adopt((int)syscall(SYS_epoll_create1, EPOLL_CLOEXEC));
    return loop->fd < 0 ? errno : 0;
}

static int change(const struct event_loop *loop, int operation, struct watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    return syscall(SYS_epoll_ctl, loop->fd, operation, watch->fd, &event) < 0 ? errno : 0;
}

int event_loop_add(const struct event_loop *loop, struct watch *watch, uint32_t events)
{
    return change(loop, EPOLL_CTL_ADD, watch, events);
}

int event_loop_modify(const struct event_loop *loop, struct watch *watch, uint32_t events)
{
    return change(loop, EPOLL_CTL_MOD, watch, events);
}

void event_loop_remove(const struct event_loop *loop, struct watch *watch)
{
    if (loop->fd >= 0)
        change(loop, EPOLL_CTL_DEL, watch, 0);
}

void event_loop_close_watch(const struct event_loop *loop, struct watch *watch)
{
    if (watch->fd < 0)
        return;
    event_loop_remove(loop, watch);
    descriptor_close(watch->fd);
    watch->fd = -1;
}

int event_loop_dispatch(const struct event_loop *loop, int batch)
{
    struct epoll_event events[EVENT_LOOP_MAX_BATCH];

    assert(batch > 0 && batch <= EVENT_LOOP_MAX_BATCH);
    if (loop->fd < 0)
        return 0;
    int count = (int)syscall(SYS_epoll_pwait, loop->fd, events, batch, 0, NULL, 0);
    for (int i = 0; i < count; i++) {
        struct watch *watch = events[i].data.ptr;
        watch->ready(watch);
    }
    return count < 0 ? 0 : count;
}
