#include "ucma/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "os/descriptor.h"
#include "os/event_socket.h"
#include "os/log.h"
#include "os/sys.h"
#include "ucma/manager.h"
#include "ucma/multicast.h"
#include "ucma/rdma_cm.h"
#include "verbs/faults.h"

/*
 * The program's end has this many seconds as its SO_SNDTIMEO, which means nothing since it never sends. The mark
 * follows it through dup and fork, and can be read without a lock. gVisor keeps few other options.
 */
enum { CHANNEL_MARK = 0x75726f63 };

static struct table channels;
static struct list all_channels;
static atomic_bool ever_opened;
static _Thread_local int injected_error;

bool channels_ever_opened(void)
{
    /* A thread that has a channel's descriptor has synchronised with the one that opened it. */
    return atomic_load_explicit(&ever_opened, memory_order_relaxed);
}

bool rdma_cm_is_channel(int fd)
{
    if (!channels_ever_opened())
        return false;
    struct timeval mark = {0};
    int saved_errno = errno;
    syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_SNDTIMEO, &mark, &(socklen_t){sizeof mark});
    errno = saved_errno;
    return mark.tv_sec == CHANNEL_MARK;
}

int channel_behind(int fd, struct cm_channel **channel)
{
    ino_t inode = rdma_cm_is_channel(fd) ? event_socket_inode(fd) : 0;
    if (!inode)
        return EBADF;
    *channel = TABLE_FIND(&channels, inode, struct cm_channel, by_inode);
    return *channel ? 0 : EACCES;
}

static void destroy_channel(struct cm_channel *channel)
{
    /* Listeners come before their requests, and take the unread ones with them. */
    for (struct cm_id *id; (id = LIST_FIRST_ITEM(&channel->ids, struct cm_id, of_channel));)
        id_destroy(id);
    watch_close(&channel->far_end);
    table_remove(&channels, &channel->by_inode);
    list_remove(&all_channels, &channel->node);
    free(channel);
}

static void far_end_ready(struct watch *watch)
{
    struct pollfd far_end = {.fd = watch->fd};

    /* With no events asked for, only a hang-up or an error is reported. */
    if (sys_ppoll(&far_end, 1, &(struct timespec){0}) > 0)
        destroy_channel(CONTAINER_OF(watch, struct cm_channel, far_end));
}

/* As on Linux, a child cannot use what it inherits. The memory is left alone, so that it stays shared. */
static void forget_everything(void)
{
    channels = (struct table){0};
    all_channels = (struct list){0};
    ids_forget();
    multicast_forget();
    manager_forget();
}

static int set_up_channel(struct cm_channel *channel, const struct event_socket *events, int flags)
{
    const struct timeval mark = {.tv_sec = CHANNEL_MARK};
    int fd = events->program_fd;

    channel->far_end = (struct watch){events->own_fd, far_end_ready};
    channel->inode = events->inode;
    if (syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_SNDTIMEO, &mark, sizeof mark) != 0)
        return errno;
    syscall(SYS_fcntl, fd, F_SETFL, flags & O_NONBLOCK);
    syscall(SYS_fcntl, fd, F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
    return watch_add_arrivals(&channel->far_end);
}

int rdma_cm_open(int flags)
{
    static struct fork_handler on_fork = {.child = forget_everything};
    CONTROL_SCOPE();
    struct event_socket events;

    control_on_fork(&on_fork);
    injected_error = ever_opened ? fault_on_device(VERB_CREATE_EVENT_CHANNEL, NULL, NULL) : 0;
    if (injected_error)
        return -1;
    struct cm_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return -1;
    errno = event_socket_open(&events, SOCK_SEQPACKET);
    if (errno) {
        free(channel);
        return -1;
    }
    int error = set_up_channel(channel, &events, flags);
    if (error) {
        descriptor_close(channel->far_end.fd);
        sys_close(events.program_fd);
        free(channel);
        errno = error;
        return -1;
    }
    table_insert(&channels, &channel->by_inode, channel->inode);
    list_append(&all_channels, &channel->node);
    channel->is_probe = !ever_opened;
    ever_opened = true;
    return events.program_fd;
}

int rdma_cm_take_injected_error(void)
{
    int error = injected_error;

    injected_error = 0;
    return error;
}

int rdma_cm_close(int fd, int (*close_function)(int))
{
    CONTROL_SCOPE();
    struct cm_channel *channel = NULL;
    channel_behind(fd, &channel);
    int result = close_function(fd), saved_errno = errno;
    if (channel)
        far_end_ready(&channel->far_end);
    errno = saved_errno;
    return result;
}

void channels_each_id(void (*visit)(struct cm_id *id, void *data), void *data)
{
    LIST_EACH (struct cm_channel, channel, &all_channels, node)
        LIST_EACH (struct cm_id, id, &channel->ids, of_channel)
            visit(id, data);
}

static void signal_channel(const struct cm_channel *channel)
{
    event_socket_notify(channel->far_end.fd);
}

void channel_settle(struct cm_channel *channel, int fd)
{
    while (event_socket_take(fd))
        continue;
    if (channel->events.first)
        signal_channel(channel);
}

static void enqueue(struct cm_channel *channel, struct event *event)
{
    if (!channel->events.first)
        signal_channel(channel);
    list_append(&channel->events, &event->of_channel);
}

enum { SPARE_EVENTS = 64 };

/* For when malloc fails, since a program would wait for ever for a lost event. An entry without an ID is free. */
static struct event spare_events[SPARE_EVENTS];

static struct event *allocate_event(void)
{
    struct event *event = calloc(1, sizeof *event);
    for (size_t i = 0; !event && i < SPARE_EVENTS; i++)
        if (!spare_events[i].id)
            event = &spare_events[i];
    return event;
}

struct event *event_post(struct cm_id *id, enum id_event type, int status)
{
    struct event *event = allocate_event();
    if (!event) {
        log_print(LOG_ERROR, "out of memory: a connection manager event is lost");
        return NULL;
    }
    event->response.uid = id->context;
    event->response.id = id->handle;
    event->response.event = type;
    event->response.status = (uint32_t)status;
    event->id = id;
    list_append(&id->events, &event->of_id);
    enqueue(id->channel, event);
    return event;
}

static void free_event(struct event *event)
{
    event->id->waiting_requests -= event->request != NULL;
    list_remove(&event->id->channel->events, &event->of_channel);
    list_remove(&event->id->events, &event->of_id);
    if ((uintptr_t)event - (uintptr_t)spare_events < sizeof spare_events)
        *event = (struct event){0};
    else
        free(event);
}

bool event_take(struct cm_channel *channel, struct rdma_ucm_event_resp *response)
{
    struct event *event = LIST_FIRST_ITEM(&channel->events, struct event, of_channel);
    if (!event)
        return false;
    *response = event->response;
    event->id->events_reported++;
    if (event->membership)
        event->membership->events_reported++;
    if (event->request)
        event->request->is_unread = false;
    free_event(event);
    return true;
}

void event_move(struct event *event, struct cm_channel *channel)
{
    list_remove(&event->id->channel->events, &event->of_channel);
    enqueue(channel, event);
}

struct cm_id *events_discard(struct cm_id *id, const struct membership *membership)
{
    LIST_EACH (struct event, event, &id->events, of_id) {
        struct cm_id *request = event->request;
        if (membership && event->membership != membership)
            continue;
        free_event(event);
        if (request)
            return request;
    }
    return NULL;
}
