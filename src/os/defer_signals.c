#include "os/defer_signals.h"

#include <errno.h>

#include "base/util.h"
#include "os/sys.h"

_Thread_local struct deferred_signals deferred_signals;

/* Forgets the signals that wait, and unblocks them. */
static void release(bool sends_them)
{
    int saved_errno = errno;
    sigset_t all, mask;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &mask);
    for (unsigned i = 0; i < MIN(deferred_signals.count, MAX_DEFERRED_SIGNALS); i++) {
        siginfo_t *info = &deferred_signals.waiting[i];
        /* A thread may send itself any siginfo, so the program still learns who the sender was. */
        if (sends_them && syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), info->si_signo, info))
            raise(info->si_signo);
        sigdelset(&mask, info->si_signo);
        info->si_signo = 0; /* a nested handler may look at an entry that is not filled in yet */
    }
    deferred_signals.count = 0;
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    errno = saved_errno;
}

void deliver_deferred_signals(void)
{
    release(true);
}

void defer_signals_after_fork(unsigned depth)
{
    deferred_signals.depth = depth;
    if (deferred_signals.count)
        release(false);
}

static bool is_waiting(int number)
{
    for (unsigned i = 0; i < MIN(deferred_signals.count, MAX_DEFERRED_SIGNALS); i++)
        if (deferred_signals.waiting[i].si_signo == number)
            return true;
    return false;
}

bool defer_this_signal(int number, const siginfo_t *info, ucontext_t *context)
{
    /* With a count but no depth, the thread is about to deliver those that wait. */
    if (!deferred_signals.depth && !deferred_signals.count)
        return false;
    /* As in the kernel, only real-time signals are counted. */
    if (number >= SIGRTMIN || !is_waiting(number)) {
        unsigned index = deferred_signals.count++;
        if (index >= MAX_DEFERRED_SIGNALS)
            return false;
        deferred_signals.waiting[index] = *info;
    }
    /* Further ones then wait in the kernel. valgrind ignores this, so the signal is not sent again from here. */
    sigaddset(&context->uc_sigmask, number);
    return true;
}
