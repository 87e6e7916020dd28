/* exit and exec. An acknowledgement that is being held back must go first, or a delivered message fails at its sender.
 */
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "diag/message.h"
#include "os/descriptor.h"
#include "preload/device_name.h"
#include "preload/hook.h"
#include "verbs/verbs.h"

__attribute__((destructor)) static void flush(void)
{
    if (descriptor_next(0) < 0 || hook_in_borrowed_process())
        return;
    device_flush();
    device_drain();
    messages_flush_at_exit();
    device_summarize();
}

static int final_status(int status)
{
    if (hook_in_borrowed_process())
        return status;
    if (status & 0xff)
        device_name_explain_failure();
    return device_at_exit(status);
}

/* glibc lets a handler call exit again, and then goes on with the remaining handlers and the streams. */
static void review_status(int status, void *unused)
{
    int final = final_status(status);
    if (final != status)
        exit(final);
}

/* Registered first, so they run last: after the program's own handlers and all destructors. */
__attribute__((constructor)) static void register_handlers(void)
{
    at_quick_exit(flush);
    on_exit(review_status, NULL);
}

HOOK(void, quick_exit, int status)
{
    NEXT(quick_exit)(final_status(status));
}

HOOK(void, _exit, int status)
{
    flush();
    NEXT(_exit)(final_status(status));
}
EXPORT_ALIAS(_Exit, _exit);

HOOK(void, abort, void)
{
    messages_flush_at_exit();
    device_name_explain_failure();
    NEXT(abort)();
}

/* It calls libc's abort directly. */
HOOK(void, __assert_fail, const char *condition, const char *file, unsigned line, const char *function)
{
    messages_flush_at_exit();
    device_name_explain_failure();
    NEXT(__assert_fail)(condition, file, line, function);
}

HOOK(int, execve, const char *path, char *const argv[], char *const environment[])
{
    flush();
    return NEXT(execve)(path, argv, environment);
}

HOOK(int, execvpe, const char *file, char *const argv[], char *const environment[])
{
    flush();
    return NEXT(execvpe)(file, argv, environment);
}

HOOK(int, fexecve, int fd, char *const argv[], char *const environment[])
{
    flush();
    return NEXT(fexecve)(fd, argv, environment);
}

HOOK(int, execveat, int directory, const char *path, char *const argv[], char *const environment[], int flags)
{
    flush();
    return NEXT(execveat)(directory, path, argv, environment, flags);
}

HOOK(int, execv, const char *path, char *const argv[])
{
    flush();
    return NEXT(execv)(path, argv);
}

HOOK(int, execvp, const char *file, char *const argv[])
{
    flush();
    return NEXT(execvp)(file, argv);
}

enum list_form { FORM_EXECL, FORM_EXECLE, FORM_EXECLP };

static int exec_list(enum list_form form, const char *file, char *first, va_list rest)
{
    va_list counted;
    va_copy(counted, rest);
    size_t count = 0;
    for (const char *argument = first; argument; argument = va_arg(counted, char *))
        count++;
    va_end(counted);

    char *argv[count + 1];
    argv[0] = first;
    for (size_t i = 1; i <= count; i++)
        argv[i] = va_arg(rest, char *);
    if (form == FORM_EXECLE)
        return hook_execve(file, argv, va_arg(rest, char **));
    return form == FORM_EXECLP ? hook_execvp(file, argv) : hook_execv(file, argv);
}

#define EXPORT_LIST_FORM(name, form)                                                                                   \
    EXPORT(int, name, const char *file, char *first, ...)                                                              \
    {                                                                                                                  \
        va_list rest;                                                                                                  \
        va_start(rest, first);                                                                                         \
        int result = exec_list(form, file, first, rest);                                                               \
        va_end(rest);                                                                                                  \
        return result;                                                                                                 \
    }

EXPORT_LIST_FORM(execl, FORM_EXECL)
EXPORT_LIST_FORM(execle, FORM_EXECLE)
EXPORT_LIST_FORM(execlp, FORM_EXECLP)
