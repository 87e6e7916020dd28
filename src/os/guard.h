/* Our SIGSEGV and SIGBUS handler, which stays in front of the program's own. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

/*
 * `recover` is called on a fault that `is_ours`, and does not return. `address` points to the fault's, or is NULL if
 * that is unknown. But first, on x86, `resume_at` may name where the faulting instruction's thread goes on. Needs the
 * control lock.
 */
void guard_install(bool (*is_ours)(void *const *address), void (*recover)(void),
                   uintptr_t (*resume_at)(uintptr_t instruction));

extern _Thread_local bool guard_covers_thread;
void guard_cover_thread(void);

/*
 * A fault that is blocked kills the process, and worker threads often block every signal. This unblocks the two in the
 * calling thread, the first time that it is called there.
 */
static inline void guard_thread(void)
{
    if (!guard_covers_thread)
        guard_cover_thread();
}

/* The first returns those of the two signals that were blocked, and the second blocks them again. */
sigset_t guard_scope_begin(void);
void guard_scope_end(const sigset_t *blocked);

/* For calls off the data path that may touch registered memory: unblocks the two until the enclosing block ends. */
#define GUARD_SCOPE()                                                                                                  \
    __attribute__((cleanup(guard_scope_end), unused)) const sigset_t guard_blocked = guard_scope_begin()

/* Stands in for sigaction on the two signals once the handler is installed, and returns whether it did. */
bool guard_sigaction(int signal, const struct sigaction *action, struct sigaction *old);

/* The same for a vfork child, which has its own handlers but its parent's memory. Its choice replaces our handler. */
bool guard_sigaction_in_child(int signal, const struct sigaction *action, struct sigaction *old);
