#include "os/retry.h"

#include <errno.h>

#include "base/util.h"
#include "os/clock.h"
#include "os/timer_fd.h"

/* Well within the second that a new broker waits for the clients of its predecessor. */
#define PAUSE MILLISECONDS(250)

static struct timer_fd timer = {.watch.fd = -1};
static struct list waiting;

static void run_retries(struct timer_fd *expired)
{
    struct list due = waiting;

    waiting = (struct list){0};
    LIST_EACH (struct retry, retry, &due, node) {
        list_remove(&due, &retry->node);
        retry->again();
    }
}

static void forget_retries(void)
{
    timer.watch.fd = -1;
    LIST_EACH (struct retry, retry, &waiting, node)
        list_remove(&waiting, &retry->node);
}

void retry_prepare(void)
{
    static struct fork_handler on_fork = {.child = forget_retries};

    control_on_fork(&on_fork);
    timer_fd_open(&timer, run_retries);
}

void retry_later(struct retry *retry)
{
    if (retry->node.linked)
        return;
    if (!waiting.first)
        timer_fd_set(&timer, clock_now() + PAUSE);
    list_append(&waiting, &retry->node);
}

bool is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ETOOMANYREFS || error == ENOMEM || error == ENOBUFS ||
           error == EAGAIN;
}

void retry_if_short(struct retry *retry, int error)
{
    if (is_shortage(error))
        retry_later(retry);
}
