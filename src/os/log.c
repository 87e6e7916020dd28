#include "os/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/util.h"
#include "os/block_signals.h"
#include "os/clock.h"
#include "os/sys.h"
#include "wire/describe.h"

enum { LOG_BURST = 5 };
#define LOG_INTERVAL MILLISECONDS(3000)

void log_print(enum log_level level, const char *format, ...)
{
    int saved_errno = errno;
    if (log_enabled(level)) {
        char line[1024] = "uroce: ";
        size_t length = strlen(line);
        va_list arguments;
        va_start(arguments, format);
        errno = saved_errno; /* for %m */
        vsnprintf(line + length, sizeof line - length, format, arguments);
        va_end(arguments);
        length = strlen(line);
        line[length++] = '\n';
        BLOCK_SIGNALS_SCOPE();
        sys_write(STDERR_FILENO, line, length);
    }
    errno = saved_errno;
}

/* Each message moves `next` on by one interval, and it may run a burst ahead of the clock. */
bool log_limit_allows(struct log_limit *limit)
{
    uint64_t now = clock_now();
    uint64_t next = atomic_load_explicit(&limit->next, memory_order_relaxed);
    if (next > now + (LOG_BURST - 1) * LOG_INTERVAL)
        return false;
    return atomic_compare_exchange_strong(&limit->next, &next, MAX(next, now) + LOG_INTERVAL);
}

struct gid_text gid_text(const struct gid *gid)
{
    struct gid_text out;
    describe_gid(out.text, gid);
    return out;
}
