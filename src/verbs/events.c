#include "verbs/events.h"

#include <errno.h>
#include <fcntl.h>

#include "os/clock.h"
#include "os/defer_signals.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/sys.h"

/* Datagram sockets, so that closing wakes no thread that still waits on the descriptor. It would meet freed memory. */
int event_queue_open(struct event_queue *queue)
{
    *queue = (struct event_queue){.lock = PTHREAD_MUTEX_INITIALIZER, .acknowledged = PTHREAD_COND_INITIALIZER};
    return event_socket_open(&queue->socket, SOCK_DGRAM);
}

void event_queue_close(struct event_queue *queue)
{
    sys_close(queue->socket.program_fd);
    descriptor_close(queue->socket.own_fd);
}

/* The program may have closed the descriptor, and used its number for a file of its own. */
static bool program_has_socket(const struct event_queue *queue)
{
    return queue->socket.inode && event_socket_inode(queue->socket.program_fd) == queue->socket.inode;
}

static void withdraw(struct event_queue *queue, struct event_source *source)
{
    source->raised = source->delivered;
    list_remove(&queue->sources, &source->node);
}

void event_queue_renew(struct event_queue *queue)
{
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->acknowledged, NULL);
    LIST_EACH (struct event_source, source, &queue->sources, node)
        withdraw(queue, source);

    queue->unsent_notices = 0;

    int fd = queue->socket.program_fd;
    bool is_open = program_has_socket(queue);
    struct event_socket fresh;
    queue->socket = (struct event_socket){.program_fd = fd, .own_fd = -1};
    if (!is_open || event_socket_open(&fresh, SOCK_DGRAM))
        return;
    syscall(SYS_fcntl, fresh.program_fd, F_SETFL, syscall(SYS_fcntl, fd, F_GETFL) & O_NONBLOCK);
    syscall(SYS_dup3, fresh.program_fd, fd, O_CLOEXEC);
    sys_close(fresh.program_fd);
    queue->socket.own_fd = fresh.own_fd;
    queue->socket.inode = fresh.inode;
    if (queue->fails_when_empty)
        event_socket_notify(queue->socket.own_fd);
}

/* A signal handler may destroy a CQ or QP, which takes this lock too. */
static void lock_queue(struct event_queue *queue)
{
    defer_signals();
    pthread_mutex_lock(&queue->lock);
}

static void unlock_queue(struct event_queue *queue)
{
    pthread_mutex_unlock(&queue->lock);
    resume_signals();
}

/* If there is no room, the socket holds a notice, and whoever reads that comes here afterwards. Needs the lock. */
static void send_unsent_notice(struct event_queue *queue)
{
    if (queue->unsent_notices && event_socket_notify(queue->socket.own_fd))
        queue->unsent_notices--;
}

/* Takes a notice back and sends it again, so that edge-triggered epoll and O_ASYNC still hear of this event. */
static void notify_full_socket(struct event_queue *queue)
{
    lock_queue(queue);
    queue->unsent_notices++;
    if (program_has_socket(queue) && event_socket_take(queue->socket.program_fd))
        queue->unsent_notices++;
    send_unsent_notice(queue);
    unlock_queue(queue);
}

static void notify(struct event_queue *queue)
{
    if (!event_socket_notify(queue->socket.own_fd))
        notify_full_socket(queue);
}

bool event_queue_add(struct event_queue *queue, struct event_source *source, uint8_t type)
{
    lock_queue(queue);
    bool is_taken = !queue->ended;
    if (is_taken) {
        source->types[source->raised++ % sizeof source->types] = type;
        if (!source->node.linked)
            list_append(&queue->sources, &source->node);
    }
    unlock_queue(queue);
    return is_taken;
}

void event_raise(struct event_queue *queue, struct event_source *source, uint8_t type)
{
    /* Outside the lock, which the woken thread wants at once. */
    if (event_queue_add(queue, source, type))
        notify(queue);
}

bool event_is_queued(struct event_queue *queue)
{
    lock_queue(queue);
    bool is_queued = queue->sources.first;
    unlock_queue(queue);
    return is_queued;
}

void event_queue_end(struct event_queue *queue, bool fails_when_empty)
{
    lock_queue(queue);
    queue->ended = true;
    queue->fails_when_empty = fails_when_empty;
    unlock_queue(queue);
    if (fails_when_empty)
        notify(queue);
}

void *event_get(struct event_queue *queue, uint8_t *type)
{
    void *element = NULL;

    /* A notice may outlive its event, if that was withdrawn just as it was raised. */
    while (!element) {
        if (read(queue->socket.program_fd, &(char){0}, 1) != 1)
            return NULL;
        lock_queue(queue);
        /* Another reader may take the event that was found, and leave us its own to find. */
        for (bool may_find = queue->find_event; may_find && !queue->sources.first;) {
            unlock_queue(queue);
            may_find = queue->find_event(queue);
            lock_queue(queue);
        }
        send_unsent_notice(queue);
        struct event_source *source = LIST_FIRST_ITEM(&queue->sources, struct event_source, node);
        if (source) {
            element = source->element;
            *type = source->types[source->delivered++ % sizeof source->types];
            list_remove(&queue->sources, &source->node);
            if (source->delivered != source->raised)
                list_append(&queue->sources, &source->node);
        }
        bool fails = !source && queue->fails_when_empty;
        unlock_queue(queue);
        if (fails) {
            /* The end has a notice of its own, which each reader leaves for the next. */
            notify(queue);
            errno = EIO;
            return NULL;
        }
    }
    return element;
}

void event_acknowledge(struct event_queue *queue, struct event_source *source, unsigned count)
{
    lock_queue(queue);
    source->acknowledged += count;
    pthread_cond_broadcast(&queue->acknowledged);
    unlock_queue(queue);
}

static void unlock(void *lock)
{
    pthread_mutex_unlock(lock);
}

static void await_acknowledgements(struct event_queue *queue, const struct event_source *source)
{
    struct timespec limit = clock_real_time_after(MILLISECONDS(2000));
    bool warned = false;

    for (int32_t owed; (owed = (int32_t)(source->delivered - source->acknowledged)) > 0;) {
        if (warned) {
            pthread_cond_wait(&queue->acknowledged, &queue->lock);
        } else if (pthread_cond_timedwait(&queue->acknowledged, &queue->lock, &limit)) {
            warned = true;
            log_print(LOG_WARN,
                      "destroying a CQ, QP or SRQ is stuck, with %d of its events not acknowledged. Call "
                      "ibv_ack_cq_events or ibv_ack_async_event for each one taken.",
                      owed);
        }
    }
}

/* The unsent ones go first, so that none stays unsent behind an empty socket. Needs the lock. */
static void withdraw_notices(struct event_queue *queue, uint32_t count)
{
    uint32_t unsent = MIN(count, queue->unsent_notices);

    queue->unsent_notices -= unsent;
    count -= unsent;
    if (count == 0 || !program_has_socket(queue))
        return;
    while (count && event_socket_take(queue->socket.program_fd))
        count--;
}

void event_source_retire(struct event_queue *queue, struct event_source *source, bool wait)
{
    pthread_mutex_lock(&queue->lock);
    withdraw_notices(queue, source->raised - source->delivered);
    withdraw(queue, source);
    pthread_cleanup_push(unlock, &queue->lock);
    if (wait)
        await_acknowledgements(queue, source);
    pthread_cleanup_pop(true);
}
