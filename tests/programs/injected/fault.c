#include "fault.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../support/check.h"

void fault(const char *format, ...)
{
    char command[400];
    va_list arguments;

    int used = snprintf(command, sizeof command, "exec >/dev/null; uroce fault %d ", getpid());
    va_start(arguments, format);
    vsnprintf(command + used, sizeof command - used, format, arguments);
    va_end(arguments);
    CHECK_OK(system(command)); /* NOLINT(cert-env33-c) */
}

void fail_next(const char *verb)
{
    fault("fail:verb=%s:nth=1:errno=%d", verb, INJECTED_ERRNO);
    puts(verb);
}
