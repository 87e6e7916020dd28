#include "os/defer_signals.h"

#include <errno.h>

#include "os/sys.h"

_Thread_local struct deferred_signals deferred_signals;

static uint64_t bit_of(int number)
{
    return 1ULL << (number - 1);
}

void deliver_deferred_signals(void)
{
    uint64_t blocked = atomic_exchange(&deferred_signals.blocked, 0);
    int saved_errno = errno;
    sigset_t waiting;

    sigemptyset(&waiting);
    for (int number = 1; number < NSIG; number++)
        if (blocked & bit_of(number))
            sigaddset(&waiting, number);
    pthread_sigmask(SIG_UNBLOCK, &waiting, NULL);
    errno = saved_errno;
}

bool defer_this_signal(int number, siginfo_t *info, ucontext_t *context)
{
    int saved_errno = errno;
    sigset_t just_this;

    if (!deferred_signals.depth)
        return false;
    /* Under SA_NODEFER it would come straight back. */
    sigemptyset(&just_this);
    sigaddset(&just_this, number);
    pthread_sigmask(SIG_BLOCK, &just_this, NULL);
    /* A thread may send itself any siginfo, so the program still learns who the sender was. */
    bool queued = syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, info) == 0;
    if (queued) {
        sigaddset(&context->uc_sigmask, number);
        deferred_signals.blocked |= bit_of(number);
    }
    errno = saved_errno;
    return queued;
}
