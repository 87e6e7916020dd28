#include "diag/check/report.h"

#include <errno.h>
#include <stdatomic.h>
#include <sysexits.h>
#include <unistd.h>

#include "base/table.h"
#include "os/log.h"

enum { MAX_PRINTED = 100 };

static _Atomic uint64_t printed[MAX_PRINTED];
/* A forked child does not fail for its parent's findings. */
static _Atomic pid_t process_with_findings;

bool finding_is_new(const void *kind, const struct site *site)
{
    uint64_t key = (uintptr_t)kind;

    process_with_findings = getpid();
    for (unsigned i = 0; i < SITE_FRAMES; i++)
        key = table_key_add(key, (uintptr_t)site->frames[i]);
    for (unsigned i = 0; i < MAX_PRINTED; i++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&printed[i], &found, key))
            return log_enabled(LOG_ERROR);
        if (found == key)
            break;
    }
    return false;
}

void finding_print(const struct text *text, const char *label, const struct site *site, const char *second_label,
                   const struct site *second)
{
    struct text whole = *text;
    int saved_errno = errno;

    text_add(&whole, "\nuroce:   %s at ", label);
    site_describe(&whole, site);
    if (second) {
        text_add(&whole, "\nuroce:   %s at ", second_label);
        site_describe(&whole, second);
    }
    log_print(LOG_ERROR, "check: %s", whole.bytes);
    errno = saved_errno;
}

int findings_exit_status(void)
{
    if (settings()->check != CHECK_STRICT || process_with_findings != getpid())
        return 0;
    log_print(LOG_ERROR, "check: exiting with status %d, because of --check=strict", EX_SOFTWARE);
    return EX_SOFTWARE;
}
