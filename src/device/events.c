#include "device/events.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "os/clock.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/sys.h"

/* An eventfd never raises its F_SETSIG signal, so that serves as a mark. */
static int make_semaphore(int flags)
{
    int fd = (int)syscall(SYS_eventfd2, 0, EFD_SEMAPHORE | EFD_CLOEXEC | flags);
    if (fd >= 0)
        syscall(SYS_fcntl, fd, F_SETSIG, SIGWINCH);
    return fd;
}

static int keep_copy(int fd)
{
    return descriptor_adopt((int)syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, 0));
}

int event_queue_open(struct event_queue *queue)
{
    *queue = (struct event_queue){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .fd = make_semaphore(0)};
    if (queue->fd < 0)
        return errno;
    queue->own_fd = keep_copy(queue->fd);
    if (queue->own_fd >= 0)
        return 0;
    int error = errno;
    sys_close(queue->fd);
    return error;
}

void event_queue_close(struct event_queue *queue)
{
    sys_close(queue->fd);
    descriptor_close(queue->own_fd);
}

static void withdraw(struct event_queue *queue, struct event_source *source)
{
    source->raised = source->delivered;
    list_remove(&queue->sources, &source->node);
}

/* Every eventfd, epoll and timerfd has the same inode, so the mark must agree too. */
static bool are_alike(int a, int b)
{
    struct stat first, second;
    return syscall(SYS_fstat, a, &first) == 0 && syscall(SYS_fstat, b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino && syscall(SYS_fcntl, a, F_GETSIG) == syscall(SYS_fcntl, b, F_GETSIG);
}

void event_queue_renew(struct event_queue *queue)
{
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->acknowledged, NULL);
    LIST_EACH (struct event_source, source, &queue->sources, node)
        withdraw(queue, source);

    long flags = syscall(SYS_fcntl, queue->fd, F_GETFL);
    queue->own_fd = flags < 0 ? -1 : descriptor_adopt(make_semaphore(flags & O_NONBLOCK ? EFD_NONBLOCK : 0));
    /* The program may have closed the descriptor, and used its number for a file of its own. */
    if (queue->own_fd >= 0 && are_alike(queue->own_fd, queue->fd))
        syscall(SYS_dup3, queue->own_fd, queue->fd, O_CLOEXEC);
}

void event_raise(struct event_queue *queue, struct event_source *source, uint8_t type)
{
    pthread_mutex_lock(&queue->lock);
    source->types[source->raised++ % sizeof source->types] = type;
    if (!source->node.linked)
        list_append(&queue->sources, &source->node);
    pthread_mutex_unlock(&queue->lock);
    /* Outside the lock, which the woken thread wants at once. */
    sys_write(queue->own_fd, &(uint64_t){1}, sizeof(uint64_t));
}

void *event_get(struct event_queue *queue, uint8_t *type)
{
    void *element = NULL;

    /* A count may outlive its event, if that was withdrawn just as it was raised. */
    while (!element) {
        uint64_t count;
        if (read(queue->fd, &count, sizeof count) != sizeof count)
            return NULL;
        pthread_mutex_lock(&queue->lock);
        struct event_source *source = LIST_FIRST_ITEM(&queue->sources, struct event_source, node);
        if (source) {
            element = source->element;
            *type = source->types[source->delivered++ % sizeof source->types];
            list_remove(&queue->sources, &source->node);
            if (source->delivered != source->raised)
                list_append(&queue->sources, &source->node);
        }
        pthread_mutex_unlock(&queue->lock);
    }
    return element;
}

void event_acknowledge(struct event_queue *queue, struct event_source *source, unsigned count)
{
    pthread_mutex_lock(&queue->lock);
    source->acknowledged += count;
    pthread_cond_broadcast(&queue->acknowledged);
    pthread_mutex_unlock(&queue->lock);
}

static void unlock(void *lock)
{
    pthread_mutex_unlock(lock);
}

static void await_acknowledgements(struct event_queue *queue, const struct event_source *source)
{
    struct timespec limit = clock_timespec(clock_read(CLOCK_REALTIME) + MILLISECONDS(2000));
    bool told = false;

    for (int32_t owed; (owed = (int32_t)(source->delivered - source->acknowledged)) > 0;) {
        if (told)
            pthread_cond_wait(&queue->acknowledged, &queue->lock);
        else if ((told = pthread_cond_timedwait(&queue->acknowledged, &queue->lock, &limit)))
            log_print(LOG_WARN,
                      "destroying a CQ, QP or SRQ is stuck, with %d of its events not acknowledged. Call "
                      "ibv_ack_cq_events or ibv_ack_async_event for each one taken.",
                      owed);
    }
}

void event_source_retire(struct event_queue *queue, struct event_source *source, bool wait)
{
    uint64_t count;

    pthread_mutex_lock(&queue->lock);
    for (uint32_t i = source->delivered; i != source->raised; i++)
        syscall(SYS_preadv2, queue->own_fd, &(struct iovec){&count, sizeof count}, 1, -1L, -1L, RWF_NOWAIT);
    withdraw(queue, source);
    pthread_cleanup_push(unlock, &queue->lock);
    if (wait)
        await_acknowledgements(queue, source);
    pthread_cleanup_pop(true);
}
