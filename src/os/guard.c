#include "os/guard.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

/* glibc's own name for sigaction, which no preloaded library hooks. */
int libc_sigaction(int signal, const struct sigaction *action, struct sigaction *old) __asm__("__sigaction");

static bool (*is_ours_hook)(void *const *address);
static uintptr_t (*resume_at_hook)(uintptr_t instruction);
static void (*_Atomic recover_hook)(void);
_Thread_local bool guard_covers_thread;

/* What the program has asked for. A change is written to the spare copy, so a handler never reads half of one. */
static struct wish {
    struct sigaction copies[2];
    _Atomic unsigned current;
} wishes[2];

static struct wish *wish_for(int signal)
{
    return signal == SIGSEGV ? &wishes[0] : signal == SIGBUS ? &wishes[1] : NULL;
}

/* Does what the kernel would have done without us. */
static void pass_on(int signal, siginfo_t *info, void *context)
{
    static const struct sigaction fatal = {.sa_handler = SIG_DFL};
    struct wish *wish = wish_for(signal);
    struct sigaction action = wish->copies[wish->current];
    bool is_fault = info->si_code > 0;

    if (action.sa_handler == SIG_IGN && !is_fault)
        return;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
        /* A fault happens again on return, and the core dump then shows the right place. */
        libc_sigaction(signal, &fatal, NULL);
        if (!is_fault || info->si_code == SI_KERNEL)
            raise(signal);
        return;
    }
    if (action.sa_flags & SA_RESETHAND)
        guard_sigaction(signal, &fatal, NULL);
    if (!(action.sa_flags & SA_NODEFER))
        sigaddset(&action.sa_mask, signal);
    pthread_sigmask(SIG_BLOCK, &action.sa_mask, NULL);
    if (action.sa_flags & SA_SIGINFO)
        action.sa_sigaction(signal, info, context);
    else
        action.sa_handler(signal);
}

#ifdef __x86_64__
/* Steps past the red zone and aligns the stack. valgrind would not notice if the handler did that. */
__attribute__((naked)) static void call_first_argument(void)
{
    __asm__("sub $128, %rsp; and $-16, %rsp; call *%rdi; ud2");
}
#endif

/*
 * On x86 the thread calls `recover` after the handler has returned. Jumping out of it would lose what only returning
 * restores there: floating-point modes, rights to protection keys, and an alternate stack that disarms itself.
 */
static void resume_in(mcontext_t *registers, void (*recover)(void))
{
#ifdef __x86_64__
    registers->gregs[REG_RDI] = (greg_t)recover;
    registers->gregs[REG_RIP] = (greg_t)call_first_argument;
#else
    recover();
#endif
}

static bool resume_elsewhere(mcontext_t *registers)
{
#ifdef __x86_64__
    uintptr_t next = resume_at_hook((uintptr_t)registers->gregs[REG_RIP]);
    if (next)
        registers->gregs[REG_RIP] = (greg_t)next;
    return next;
#else
    return false;
#endif
}

static void handle(int signal, siginfo_t *info, void *context)
{
    if (info->si_code > 0 && resume_elsewhere(&((ucontext_t *)context)->uc_mcontext))
        return;
    /* x86 gives no address for one that is not canonical. */
    if (info->si_code > 0 && is_ours_hook(info->si_code == SI_KERNEL ? NULL : &info->si_addr))
        resume_in(&((ucontext_t *)context)->uc_mcontext, recover_hook);
    else
        pass_on(signal, info, context);
}

/* The program's choice of stack and of restarting is the kernel's to carry out, so ours copies it. */
static void stand_in_front(int signal, const struct sigaction *wished)
{
    struct sigaction ours = {.sa_sigaction = handle,
                             .sa_flags = SA_SIGINFO | SA_NODEFER | (wished->sa_flags & (SA_ONSTACK | SA_RESTART))};
    libc_sigaction(signal, &ours, NULL);
}

void guard_install(bool (*is_ours)(void *const *address), void (*recover)(void),
                   uintptr_t (*resume_at)(uintptr_t instruction))
{
    static const int signals[] = {SIGSEGV, SIGBUS};

    if (recover_hook)
        return;
    for (size_t i = 0; i < 2; i++)
        libc_sigaction(signals[i], NULL, &wish_for(signals[i])->copies[0]);
    is_ours_hook = is_ours;
    resume_at_hook = resume_at;
    recover_hook = recover;
    for (size_t i = 0; i < 2; i++)
        stand_in_front(signals[i], &wish_for(signals[i])->copies[0]);
}

sigset_t guard_scope_begin(void)
{
    sigset_t faults, before;

    sigemptyset(&faults);
    sigaddset(&faults, SIGSEGV);
    sigaddset(&faults, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &faults, &before);
    sigandset(&faults, &faults, &before);
    return faults;
}

void guard_scope_end(const sigset_t *blocked)
{
    if (sigismember(blocked, SIGSEGV) || sigismember(blocked, SIGBUS))
        pthread_sigmask(SIG_BLOCK, blocked, NULL);
}

void guard_cover_thread(void)
{
    guard_scope_begin();
    guard_covers_thread = true;
}

bool guard_sigaction(int signal, const struct sigaction *action, struct sigaction *old)
{
    struct wish *wish = wish_for(signal);
    if (!wish || !recover_hook)
        return false;

    struct sigaction previous = wish->copies[wish->current];
    if (action) {
        wish->copies[!wish->current] = *action;
        wish->current = !wish->current;
        stand_in_front(signal, action);
    }
    if (old)
        *old = previous;
    return true;
}

bool guard_sigaction_in_child(int signal, const struct sigaction *action, struct sigaction *old)
{
    struct wish *wish = wish_for(signal);
    if (!wish || !recover_hook || libc_sigaction(signal, action, old))
        return false;
    if (old && old->sa_sigaction == handle)
        *old = wish->copies[wish->current];
    return true;
}
