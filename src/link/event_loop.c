#include "link/event_loop.h"

#include <sys/epoll.h>

#include "os/descriptor.h"
#include "os/sys.h"

enum { DISPATCH_BATCH = 64 };

void event_loop_open(struct event_loop *loop)
{
    loop->fd = descriptor_adopt((int)syscall(SYS_epoll_create1, EPOLL_CLOEXEC));
}

bool event_loop_add(struct event_loop *loop, struct link_watch *watch)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};
    return watch->fd >= 0 && syscall(SYS_epoll_ctl, loop->fd, EPOLL_CTL_ADD, watch->fd, &event) == 0;
}

void event_loop_close_watch(struct event_loop *loop, struct link_watch *watch)
{
    if (watch->fd < 0)
        return;
    syscall(SYS_epoll_ctl, loop->fd, EPOLL_CTL_DEL, watch->fd, &(struct epoll_event){0});
    descriptor_close(watch->fd);
    watch->fd = -1;
}

bool event_loop_dispatch(struct event_loop *loop)
{
    struct epoll_event events[DISPATCH_BATCH];
    long count = loop->fd < 0 ? 0 : syscall(SYS_epoll_pwait, loop->fd, events, DISPATCH_BATCH, 0, NULL, 0);
    for (long i = 0; i < count; i++) {
        struct link_watch *watch = events[i].data.ptr;
        watch->ready(watch);
    }
    return count > 0;
}
