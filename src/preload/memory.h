/* Hooks for --check's stale registrations. Until it follows a region, each is a test and a jump. */
#pragma once

#include <sys/syscall.h>

#include "diag/check/pages.h"

#define CALLER __builtin_return_address(0)

static inline bool memory_is_followed(void)
{
    return __builtin_expect(atomic_load_explicit(&pages_are_followed, memory_order_relaxed), 0);
}

static inline bool memory_syscall_matters(long number)
{
    return number == SYS_munmap || number == SYS_mmap || number == SYS_mremap || number == SYS_madvise ||
           number == SYS_shmdt || number == SYS_shmat;
}

/* Makes such a call for the hook on syscall(), with its six arguments. */
long memory_follow_syscall(long number, const long *arguments, const void *caller);
