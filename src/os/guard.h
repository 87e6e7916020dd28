/* Our SIGSEGV and SIGBUS handler, which stays in front of the program's own. */
#pragma once

#include <signal.h>
#include <stdbool.h>

/*
 * `recover` is called first on a fault whose address `is_ours` or is unknown, and returns only if the fault is not
 * ours after all. Needs the control lock.
 */
void guard_install(bool (*is_ours)(const void *address), void (*recover)(void));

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

/* Stands in for sigaction on the two signals once the handler is installed, and returns whether it did. */
bool guard_sigaction(int signal, const struct sigaction *action, struct sigaction *old);

/* The same for a vfork child, which has its own handlers but its parent's memory. Its choice replaces our handler. */
bool guard_sigaction_in_child(int signal, const struct sigaction *action, struct sigaction *old);
