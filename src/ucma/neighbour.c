#include "ucma/neighbour.h"

#include <errno.h>
#include <stdlib.h>

#include "os/clock.h"
#include "os/log.h"
#include "os/timer_fd.h"

/* With many waiters each is looked at less often, so that the background thread keeps its time for packets. */
enum { POLLS_PER_INTERVAL = 16 };

struct waiter {
    struct cm_id *id;
    struct neighbour_search search;
    uint64_t deadline;
    void (*done)(struct cm_id *id, int error);
    struct list_node node;
    struct table_node by_id;
};

static struct list waiters;
static struct table waiters_by_id;
static struct timer_fd timer = {.watch.fd = -1};

static void remove_waiter(struct waiter *waiter)
{
    list_remove(&waiters, &waiter->node);
    table_remove(&waiters_by_id, &waiter->by_id);
    free(waiter);
}

static void explain_timeout(const struct neighbour_search *search)
{
    static struct log_limit limit;

    if (log_enabled(LOG_WARN) && log_limit_allows(&limit))
        log_print(LOG_WARN, "cannot reach %s from %s: its next hop, %s, does not answer on the device's interface",
                  gid_text(&search->destination).text, gid_text(&search->source).text,
                  gid_text(&search->next_hop).text);
}

static void poll_waiters(struct timer_fd *expired)
{
    uint64_t now = clock_now();

    LIST_EACH (struct waiter, waiter, &waiters, node) {
        bool found = neighbour_search_poll(&waiter->search);
        if (!found && now < waiter->deadline)
            continue;
        if (!found)
            explain_timeout(&waiter->search);
        waiter->done(waiter->id, found ? 0 : ETIMEDOUT);
        remove_waiter(waiter);
    }
    uint64_t pause = DIV_ROUND_UP(waiters_by_id.count, POLLS_PER_INTERVAL) * NEIGHBOUR_POLL_INTERVAL;
    timer_fd_set(expired, waiters.first ? clock_now() + pause : NEVER);
}

/* The IDs are the parent's, and the timer has been closed. */
static void forget_waiters(void)
{
    LIST_EACH (struct waiter, waiter, &waiters, node)
        remove_waiter(waiter);
    timer.watch.fd = -1;
}

int neighbour_await(struct cm_id *id, const struct neighbour_search *search, uint64_t timeout,
                    void (*done)(struct cm_id *id, int error))
{
    static struct fork_handler fork_handler = {.child = forget_waiters};

    control_on_fork(&fork_handler);
    int error = timer.watch.fd < 0 ? timer_fd_open(&timer, poll_waiters) : 0;
    if (error)
        return error;
    struct waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return ENOMEM;
    *waiter = (struct waiter){.id = id, .search = *search, .deadline = clock_now() + timeout, .done = done};
    if (!waiters.first)
        timer_fd_set(&timer, clock_now() + NEIGHBOUR_POLL_INTERVAL);
    list_append(&waiters, &waiter->node);
    table_insert(&waiters_by_id, &waiter->by_id, id->handle);
    return 0;
}

bool neighbour_is_awaited(const struct cm_id *id)
{
    return table_find(&waiters_by_id, id->handle);
}

void neighbour_cancel(const struct cm_id *id)
{
    struct waiter *waiter = TABLE_FIND(&waiters_by_id, id->handle, struct waiter, by_id);
    if (waiter)
        remove_waiter(waiter);
}
