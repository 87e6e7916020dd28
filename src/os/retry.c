#include "os/retry.h"

#include <errno.h>

#include "os/alarm.h"
#include "os/clock.h"
#include "wire/util.h"

/* A failure may print a message, so the pause doubles for as long as the shortage lasts. */
#define FIRST_PAUSE MILLISECONDS(100)
#define LONGEST_PAUSE MILLISECONDS(3000)

static struct alarm timer = {.watch.fd = -1};
static struct list waiting;
static uint64_t pause_length = FIRST_PAUSE;

static void ring(void)
{
    struct list due = waiting;

    waiting = (struct list){0};
    pause_length = MIN(pause_length * 2, LONGEST_PAUSE);
    LIST_EACH (struct retry, retry, &due, node) {
        list_remove(&due, &retry->node);
        retry->again();
    }
    if (!waiting.first)
        pause_length = FIRST_PAUSE;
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
    alarm_open(&timer, ring);
}

void retry_if_short(struct retry *retry, int error)
{
    bool is_shortage = error == EMFILE || error == ENFILE || error == ETOOMANYREFS || error == ENOMEM ||
                       error == ENOBUFS || error == EAGAIN;

    if (!is_shortage || retry->node.linked)
        return;
    if (!waiting.first)
        alarm_set(&timer, clock_now() + pause_length);
    list_append(&waiting, &retry->node);
}
