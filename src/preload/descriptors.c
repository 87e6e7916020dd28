/* close and dup2: the library's descriptors are spared. */
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/util.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/system_call.h"
#include "preload/hook.h"
#include "preload/memory.h"
#include "ucma/rdma_cm.h"

/* A vfork child has copies, which it may do with as it likes. */
static bool is_spared(int fd)
{
    return descriptor_is_ours(fd) && !hook_in_borrowed_process();
}

HOOK(int, close, int fd)
{
    if (is_spared(fd))
        return 0;
    if (rdma_cm_is_channel(fd) && !hook_in_borrowed_process())
        return rdma_cm_close(fd, NEXT(close));
    return NEXT(close)(fd);
}

HOOK(int, close_range, unsigned first, unsigned last, int flags)
{
    if (first > last || first > INT_MAX || (flags & ~CLOSE_RANGE_UNSHARE) || hook_in_borrowed_process())
        return NEXT(close_range)(first, last, flags);

    for (int ours; (ours = descriptor_next((int)first)) >= 0 && (unsigned)ours <= last; first = (unsigned)ours + 1)
        if ((unsigned)ours > first && NEXT(close_range)(first, (unsigned)ours - 1, flags) < 0)
            return -1;
    return first <= last ? NEXT(close_range)(first, last, flags) : 0;
}

/* One by one up to the last of ours, because closefrom must also work on kernels without close_range. */
HOOK(void, closefrom, int first)
{
    first = MAX(first, 0);
    for (; descriptor_next(first) >= 0; first++)
        hook_close(first);
    NEXT(closefrom)(first);
}

static int refuse_to_replace(int fd)
{
    static struct log_limit limit;
    if (log_limit_allows(&limit))
        log_print(LOG_WARN, "dup2 onto descriptor %d fails, because the device is using it; choose another number", fd);
    return hook_fail(EBUSY);
}

HOOK(int, dup2, int fd, int target)
{
    return is_spared(target) ? refuse_to_replace(target) : NEXT(dup2)(fd, target);
}

HOOK(int, dup3, int fd, int target, int flags)
{
    return is_spared(target) ? refuse_to_replace(target) : NEXT(dup3)(fd, target, flags);
}

static bool replaces_descriptor(long number)
{
#ifdef SYS_dup2
    if (number == SYS_dup2)
        return true;
#endif
    return number == SYS_dup3;
}

/* Unchecked, because it reads past its arguments and also runs on the borrowed stacks that start the broker. */
__attribute__((no_sanitize("address", "thread"), visibility("default"))) long hook_syscall(long number, ...);

/*
 * Programs older than libc's close_range call it this way. Until the constructors have run, the library's own system
 * calls also pass through here, so this must take no lock. Like libc, it reads six arguments however many there are.
 */
HOOK(long, syscall, long number, ...)
{
    long arguments[6];
    va_list list;

    va_start(list, number);
    for (unsigned i = 0; i < ARRAY_SIZE(arguments); i++)
        arguments[i] = va_arg(list, long);
    va_end(list);

    if (number == SYS_close && is_spared((int)arguments[0]))
        return 0;
    if (number == SYS_close_range)
        return hook_close_range((unsigned)arguments[0], (unsigned)arguments[1], (int)arguments[2]);
    if (replaces_descriptor(number) && is_spared((int)arguments[1]))
        return refuse_to_replace((int)arguments[1]);
    if (memory_is_followed() && memory_syscall_matters(number))
        return memory_follow_syscall(number, arguments, CALLER);
    return NEXT(syscall)(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}

static __typeof__(hook_syscall) own_hook __attribute__((alias("syscall")));

/* A hook that stands in front of ours still sees our calls. */
__attribute__((constructor)) static void bypass_hook_for_own_calls(void)
{
    if ((void *)system_call == (void *)own_hook)
        system_call = NEXT(syscall);
}
