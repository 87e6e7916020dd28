#include "diag/message.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "os/clock.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/lock.h"
#include "os/log.h"
#include "os/sys.h"

#define EXIT_TIMEOUT MILLISECONDS(500)

static struct messages {
    struct lock print_lock; /* keeps them in order; the data path never takes it */
    struct lock lock;       /* a leaf, which covers the queue */
    struct list queue;
    _Atomic unsigned unprinted; /* also counts the one that is being printed */
    struct watch eventfd;
} self = {.eventfd.fd = -1};

static void print(struct message *message)
{
    static struct log_limit limits[CAUSE_FORCED + 1];

    if (message->finish && !message->finish(message))
        return;
    if (log_enabled(LOG_DEBUG) || log_limit_allows(&limits[message->cause]))
        log_print(message->level, "%s.", message->text.bytes);
}

void message_post(struct message *message, size_t size)
{
    if (!log_enabled(message->level))
        return;
    int saved_errno = errno;
    struct message *copy = malloc(size);

    if (copy) {
        memcpy(copy, message, size);
        lock_take(&self.lock);
        list_append(&self.queue, &copy->node);
        bool is_first = self.queue.first == &copy->node;
        self.unprinted++;
        lock_give(&self.lock);
        if (is_first && self.eventfd.fd >= 0)
            sys_write(self.eventfd.fd, &(uint64_t){1}, sizeof(uint64_t));
    } else {
        print(message); /* a delay is better than an error without its reason */
    }
    errno = saved_errno;
}

static struct message *take_first(const struct timespec *limit)
{
    if (!lock_take_until(&self.lock, limit))
        return NULL;
    struct message *message = LIST_FIRST_ITEM(&self.queue, struct message, node);
    if (message)
        list_remove(&self.queue, &message->node);
    lock_give(&self.lock);
    return message;
}

static void flush_until(const struct timespec *limit)
{
    int saved_errno = errno;

    if (self.unprinted && lock_take_until(&self.print_lock, limit)) {
        for (struct message *message; (message = take_first(limit)); self.unprinted--) {
            print(message);
            free(message);
        }
        lock_give(&self.print_lock);
    }
    errno = saved_errno;
}

void messages_flush(void)
{
    flush_until(NULL);
}

void messages_flush_at_exit(void)
{
    struct timespec limit = clock_real_time_after(EXIT_TIMEOUT);
    flush_until(&limit);
}

static void eventfd_ready(struct watch *watch)
{
    sys_read(watch->fd, &(uint64_t){0}, sizeof(uint64_t));
    messages_flush();
}

/* The parent prints what is queued. */
static void forget_messages(void)
{
    self = (struct messages){.eventfd.fd = -1};
}

/* Without the eventfd, messages wait for an error or for the exit. */
void messages_start(void)
{
    static struct fork_handler on_fork = {.child = forget_messages};

    control_on_fork(&on_fork);
    self.eventfd.ready = eventfd_ready;
    self.eventfd.fd = descriptor_adopt((int)syscall(SYS_eventfd2, 0, EFD_NONBLOCK | EFD_CLOEXEC));
    if (self.eventfd.fd >= 0 && watch_add(&self.eventfd))
        watch_close(&self.eventfd);
}
