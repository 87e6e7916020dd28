/* The program's SIGSEGV and SIGBUS handlers go behind the one that guards access to registered memory. */
#include <signal.h>
#include <stddef.h>

#include "os/guard.h"
#include "preload/hook.h"

static bool guard_action(int number, const struct sigaction *action, struct sigaction *old)
{
    return hook_in_borrowed_process() ? guard_sigaction_in_child(number, action, old)
                                      : guard_sigaction(number, action, old);
}

HOOK(int, sigaction, int number, const struct sigaction *action, struct sigaction *old)
{
    return guard_action(number, action, old) ? 0 : NEXT(sigaction)(number, action, old);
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
    return guard_handler(number, &handler, SA_RESTART) ? handler : NEXT(signal)(number, handler);
}
EXPORT_ALIAS(bsd_signal, signal);
EXPORT_ALIAS(ssignal, signal);

/* What `signal` means in a program compiled as strict ISO C. */
HOOK(sighandler_t, __sysv_signal, int number, sighandler_t handler)
{
    return guard_handler(number, &handler, (int)(SA_RESETHAND | SA_NODEFER)) ? handler
                                                                             : NEXT(__sysv_signal)(number, handler);
}
EXPORT_ALIAS(sysv_signal, __sysv_signal);

HOOK(int, sigignore, int number)
{
    return guard_handler(number, &(sighandler_t){SIG_IGN}, 0) ? 0 : NEXT(sigignore)(number);
}

HOOK(sighandler_t, sigset, int number, sighandler_t handler)
{
    if (handler == SIG_HOLD || !guard_handler(number, &handler, 0))
        return NEXT(sigset)(number, handler);
    sigset_t just_this, blocked;
    sigemptyset(&just_this);
    sigaddset(&just_this, number);
    sigprocmask(SIG_UNBLOCK, &just_this, &blocked);
    return sigismember(&blocked, number) ? SIG_HOLD : handler;
}
