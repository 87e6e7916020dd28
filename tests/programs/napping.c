/* An idle poller sleeps once its yields have proved slow. This program stands in for the scheduler. */
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/check.h"
#include "support/verbs.h"

static unsigned yields;

__attribute__((visibility("default"))) int sched_yield(void)
{
    if (gettid() != getpid())
        return 0;
    yields++;
    for (double end = now() + 0.002; now() < end;)
        continue;
    return 0;
}

static long sleeps(void)
{
    struct rusage usage;

    CHECK_OK(getrusage(RUSAGE_THREAD, &usage));
    return usage.ru_nvcsw;
}

int main(void)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, 4, NULL, NULL, 0));
    double limit = now() + TIMEOUT_SECONDS;

    while (yields < 2)
        CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) == 0 && now() < limit);
    for (long before = sleeps(); sleeps() == before;)
        CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) == 0 && now() < limit);
    return 0;
}
