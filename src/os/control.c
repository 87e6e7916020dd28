#include "os/control.h"

#include <errno.h>
#include <pthread.h>

#include "os/clock.h"
#include "os/defer_signals.h"
#include "os/descriptor.h"

enum { DISPATCH_BUDGET = 64 };

/* Recursion is counted here: a recursive mutex knows its owner by a thread id, which fork changes. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local volatile unsigned depth;
static _Thread_local int outer_cancel_state;

static struct list fork_handlers;
static unsigned deferrals_at_fork;
static struct event_loop loop = {.fd = -1};

static struct fork_handler *handler_of(struct list_node *node)
{
    return CONTAINER_OF(node, struct fork_handler, node);
}

static void before_fork(void)
{
    control_lock();
    deferrals_at_fork = deferred_signals.depth;
    for (struct list_node *node = fork_handlers.last; node; node = node->previous)
        if (handler_of(node)->prepare)
            handler_of(node)->prepare();
}

static void after_fork_in_parent(void)
{
    LIST_EACH (struct fork_handler, handler, &fork_handlers, node)
        if (handler->parent)
            handler->parent();
    control_unlock();
}

static void after_fork_in_child(void)
{
    descriptor_close_all();
    loop.fd = -1;
    LIST_EACH (struct fork_handler, handler, &fork_handlers, node)
        if (handler->child)
            handler->child();
    /* The handlers have reset the locks that they took, and not given them. */
    defer_signals_after_fork(deferrals_at_fork);
    control_unlock();
}

static void take_part_in_fork(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void control_follow_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, take_part_in_fork);
}

void control_lock(void)
{
    defer_signals();
    if (depth++)
        return;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &outer_cancel_state);
    control_follow_forks();
    pthread_mutex_lock(&mutex);
}

static bool enter_if(bool locked)
{
    if (locked && depth++ == 0)
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &outer_cancel_state);
    if (!locked)
        resume_signals();
    return locked;
}

bool control_try_lock(void)
{
    defer_signals();
    return enter_if(depth || pthread_mutex_trylock(&mutex) == 0);
}

bool control_lock_within(uint64_t timeout)
{
    struct timespec limit = clock_timespec(clock_read(CLOCK_REALTIME) + timeout);

    defer_signals();
    return enter_if(depth || pthread_mutex_timedlock(&mutex, &limit) == 0);
}

void control_unlock(void)
{
    int cancel_state = outer_cancel_state;
    bool is_outermost = depth == 1;

    /* The count outlasts the lock, so that a signal handler which forks never waits for its own thread. */
    if (is_outermost)
        pthread_mutex_unlock(&mutex);
    depth--;
    if (is_outermost)
        pthread_setcancelstate(cancel_state, NULL);
    resume_signals();
}

void control_scope_end(const int *unused)
{
    int saved_errno = errno;
    control_unlock();
    errno = saved_errno;
}

void control_on_fork(struct fork_handler *handler)
{
    if (!handler->node.linked)
        list_append(&fork_handlers, &handler->node);
}

int watch_descriptor(void)
{
    event_loop_open(&loop);
    return loop.fd;
}

static int add(struct watch *watch, uint32_t events)
{
    int error = event_loop_open(&loop);
    return error ? error : event_loop_add(&loop, watch, events);
}

int watch_add(struct watch *watch)
{
    return add(watch, EPOLLIN);
}

int watch_add_arrivals(struct watch *watch)
{
    return add(watch, EPOLLIN | EPOLLET);
}

void watch_again(struct watch *watch)
{
    event_loop_modify(&loop, watch, EPOLLIN | EPOLLET);
}

void watch_remove(struct watch *watch)
{
    event_loop_remove(&loop, watch);
}

void watch_close(struct watch *watch)
{
    event_loop_close_watch(&loop, watch);
}

/* One event at a time, because a callback may free a watch that is further down a batch. */
void watch_dispatch(void)
{
    for (int i = 0; i < DISPATCH_BUDGET; i++)
        if (!event_loop_dispatch(&loop, 1))
            return;
}
