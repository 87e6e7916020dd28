#include "diag/refuse.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "diag/text.h"
#include "os/log.h"

enum { LIMITS = 61 };
enum kind { MISTAKE, PROBE, HARMLESS };

/* Its lock is only ever tried: losing a message is better than waiting, after a fork or in a signal handler. */
static struct {
    pthread_mutex_t lock;
    _Atomic unsigned count; /* of different refusals since the last success */
    bool is_harmless;
    pid_t process;
    struct text text;
} held = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void hold(const struct text *text, bool is_harmless)
{
    if (pthread_mutex_trylock(&held.lock))
        return;
    if (held.count == 0 || strcmp(text->bytes, held.text.bytes) != 0)
        held.count++;
    held.is_harmless = is_harmless;
    held.process = getpid();
    held.text = *text;
    pthread_mutex_unlock(&held.lock);
}

/* Each message has a limit to itself, so that a flood of one does not hide another. */
static struct log_limit *limit_of(const char *format)
{
    static const char *_Atomic formats[LIMITS - 1];
    static struct log_limit limits[LIMITS];
    size_t index = 0;

    for (const char *owner = NULL; index < LIMITS - 1; index++, owner = NULL)
        if (atomic_compare_exchange_strong(&formats[index], &owner, format) || owner == format)
            break;
    return &limits[index];
}

__attribute__((format(printf, 4, 0))) static void explain(enum kind kind, int error, const char *verb,
                                                          const char *format, va_list arguments)
{
    bool waits = kind != MISTAKE && !log_enabled(LOG_INFO);
    char reason[400];
    struct text text = {0};

    if (!log_enabled(LOG_WARN) || (!waits && !log_limit_allows(limit_of(format))))
        return;
    vsnprintf(reason, sizeof reason, format, arguments);
    text_add(&text, "%s: %s", verb, reason);
    if (waits)
        hold(&text, kind == HARMLESS || error == EOPNOTSUPP || error == ENODATA);
    else
        log_print(LOG_WARN, "%s", text.bytes);
}

int refuse(int error, const char *verb, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    explain(error == EOPNOTSUPP ? PROBE : MISTAKE, error, verb, format, arguments);
    va_end(arguments);
    return errno = error;
}

int refuse_probe(int error, const char *verb, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    explain(PROBE, error, verb, format, arguments);
    va_end(arguments);
    return errno = error;
}

int refuse_harmless(int error, const char *verb, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    explain(HARMLESS, error, verb, format, arguments);
    va_end(arguments);
    return errno = error;
}

void refusal_forget(void)
{
    held.count = 0;
}

/* A program that ends well may have met something harmless, or searched for a limit; one try at a limit is neither. */
void refusal_at_exit(int status)
{
    if (!held.count || pthread_mutex_trylock(&held.lock))
        return;
    if (held.process == getpid() && (status || (held.count == 1 && !held.is_harmless)))
        log_print(LOG_WARN, "%s", held.text.bytes);
    held.count = 0;
    pthread_mutex_unlock(&held.lock);
}
