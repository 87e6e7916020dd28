/*
 * The program's signal handlers go behind ours. Those for SIGSEGV and SIGBUS go behind the one that guards access to
 * registered memory, and most others behind one that waits until the thread has left our locks.
 */
#include <signal.h>
#include <stddef.h>

#include "os/defer_signals.h"
#include "os/guard.h"
#include "preload/hook.h"

typedef void info_handler(int number, siginfo_t *info, void *context);

/* What the program has asked for. The kernel keeps the mask and the other flags. */
static struct wrapped {
    info_handler *_Atomic handler;
    _Atomic bool wants_info;
} wrapped[NSIG];

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old);

static bool may_be_deferred(int number)
{
    switch (number) {
    /* The thread cannot go on. */
    case SIGABRT:
    case SIGBUS:
    case SIGFPE:
    case SIGILL:
    case SIGSEGV:
    case SIGSYS:
    case SIGTRAP:
    /* A profiler wants the place at which the thread was. */
    case SIGPROF:
    case SIGVTALRM:
    /* Boehm's collector stops every thread with these, perhaps one in malloc, for which a lock's holder then waits. */
    case SIGPWR:
    case SIGXCPU:
    /* These have no handlers. */
    case SIGKILL:
    case SIGSTOP:
        return false;
    default:
        return number > 0 && number < NSIG;
    }
}

static void handle(int number, siginfo_t *info, void *context)
{
    struct sigaction action;

    /* As the kernel does, this gives every handler all three arguments. */
    if (!defer_this_signal(number, info, context)) {
        wrapped[number].handler(number, info, context);
        return;
    }
    /* The kernel has reset a handler that is for one use, but it has not been used yet. */
    if (real_sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL && action.sa_flags & SA_RESETHAND) {
        action.sa_sigaction = handle;
        action.sa_flags |= SA_SIGINFO;
        real_sigaction(number, &action, NULL);
    }
}

static bool needs_wrapping(const struct sigaction *action)
{
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN && action->sa_sigaction != handle &&
           !hook_in_borrowed_process();
}

/* As sigaction, for a signal that may be deferred. */
static int wrap_action(int number, const struct sigaction *action, struct sigaction *old)
{
    info_handler *old_handler = wrapped[number].handler;
    bool old_wants_info = wrapped[number].wants_info;
    struct sigaction ours;

    if (action && needs_wrapping(action)) {
        wrapped[number].handler = action->sa_sigaction;
        wrapped[number].wants_info = action->sa_flags & SA_SIGINFO;
        ours = *action;
        ours.sa_sigaction = handle;
        ours.sa_flags |= SA_SIGINFO;
        action = &ours;
    }
    int result = real_sigaction(number, action, old);
    if (result == 0 && old && old->sa_sigaction == handle) {
        old->sa_sigaction = old_handler;
        if (!old_wants_info)
            old->sa_flags &= ~SA_SIGINFO;
    }
    return result;
}

/* For after one of libc's older calls, which chooses the flags, has returned `old`. Returns the program's handler. */
static sighandler_t wrap_installed(int number, sighandler_t old)
{
    struct sigaction previous = {.sa_handler = old}, installed;

    if (old == SIG_ERR || !may_be_deferred(number))
        return old;
    if (previous.sa_sigaction == handle)
        previous.sa_sigaction = wrapped[number].handler;
    if (real_sigaction(number, NULL, &installed) == 0 && needs_wrapping(&installed))
        wrap_action(number, &installed, NULL);
    return previous.sa_handler;
}

static bool guard_action(int number, const struct sigaction *action, struct sigaction *old)
{
    return hook_in_borrowed_process() ? guard_sigaction_in_child(number, action, old)
                                      : guard_sigaction(number, action, old);
}

HOOK(int, sigaction, int number, const struct sigaction *action, struct sigaction *old)
{
    if (may_be_deferred(number))
        return wrap_action(number, action, old);
    return guard_action(number, action, old) ? 0 : real_sigaction(number, action, old);
}

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    return NEXT(sigaction)(number, action, old);
}

/* Returns whether the guard took the handler, and if so replaces it by the previous one. */
static bool guard_handler(int number, sighandler_t *handler, int flags)
{
    struct sigaction action = {.sa_handler = *handler, .sa_flags = flags}, old;
    if (*handler == SIG_ERR || !guard_action(number, &action, &old))
        return false;
    *handler = old.sa_handler;
    return true;
}

HOOK(sighandler_t, signal, int number, sighandler_t handler)
{
    if (guard_handler(number, &handler, SA_RESTART))
        return handler;
    return wrap_installed(number, NEXT(signal)(number, handler));
}
EXPORT_ALIAS(bsd_signal, signal);
EXPORT_ALIAS(ssignal, signal);

/* What `signal` means in a program compiled as strict ISO C. */
HOOK(sighandler_t, __sysv_signal, int number, sighandler_t handler)
{
    if (guard_handler(number, &handler, (int)(SA_RESETHAND | SA_NODEFER)))
        return handler;
    return wrap_installed(number, NEXT(__sysv_signal)(number, handler));
}
EXPORT_ALIAS(sysv_signal, __sysv_signal);

HOOK(int, sigignore, int number)
{
    return guard_handler(number, &(sighandler_t){SIG_IGN}, 0) ? 0 : NEXT(sigignore)(number);
}

HOOK(sighandler_t, sigset, int number, sighandler_t handler)
{
    if (handler == SIG_HOLD || !guard_handler(number, &handler, 0))
        return wrap_installed(number, NEXT(sigset)(number, handler));
    sigset_t just_this, blocked;
    sigemptyset(&just_this);
    sigaddset(&just_this, number);
    sigprocmask(SIG_UNBLOCK, &just_this, &blocked);
    return sigismember(&blocked, number) ? SIG_HOLD : handler;
}
