#include "cli/spec.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "cli/command.h"
#include "os/log.h"
#include "os/sys.h"

bool spec_check(const char *name, const char *text, struct fault_spec *spec)
{
    struct fault_error error;

    if (fault_spec_parse(spec, text, &error))
        return true;
    complain("%s: %s", name, error.text);
    /* The part around the mistake, with a mark under it. */
    size_t from = error.offset - MIN(error.offset, 60);
    fputs("  ", stderr);
    for (size_t at = from; text[at] && at < error.offset + 40; at++)
        fputc(isprint((unsigned char)text[at]) ? text[at] : '?', stderr);
    fprintf(stderr, "\n  %*s\n", (int)(error.offset - from + 1), "^");
    return false;
}

void spec_choose_seed(void)
{
    struct fault_spec spec;

    unsetenv(FAULT_SEED_VARIABLE);
    if (!settings()->fault || !spec_check("--fault", settings()->fault, &spec) || fault_spec_is_empty(&spec))
        return;
    char *seed = format_text("%u", (uint32_t)sys_random());
    setenv(FAULT_SEED_VARIABLE, seed, true);
    log_print(LOG_WARN, "injecting faults: %s%s%s", settings()->fault,
              spec.has_seed ? "" : ",seed=", spec.has_seed ? "" : seed);
    free(seed);
}
