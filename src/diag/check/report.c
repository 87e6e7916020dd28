#include "diag/check/report.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sysexits.h>
#include <unistd.h>

#include "base/table.h"
#include "diag/check/output.h"
#include "diag/check/suppress.h"
#include "os/log.h"

/* Findings that differ only beyond the first few frames of their sites are reported as one. */
enum { MAX_PRINTED = 100, DISTINCT_FRAMES = 4 };

/* A set of hashes that needs no lock. Once it is nearly full, it takes no more. */
enum { SET_SIZE = 4096, MAX_PROBES = 32 };
struct hash_set {
    _Atomic uint64_t hashes[SET_SIZE];
};

static uint32_t skipped;
static struct suppressions suppressions;
static struct hash_set suppressed, counted, reported;
/* A forked child does not fail for its parent's findings. */
static _Atomic pid_t process_with_findings;

/* The command has checked both, unless the variables were set behind its back. */
static void read_filters(void)
{
    struct text problem = {0};
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (settings()->check_skip && !finding_kinds_parse(settings()->check_skip, &skipped, &problem))
        log_print(LOG_ERROR, "UROCE_CHECK_SKIP: %s", problem.bytes);
    problem = (struct text){0};
    if (settings()->check_suppress && !suppressions_read(&suppressions, settings()->check_suppress, &problem))
        log_print(LOG_ERROR, "UROCE_CHECK_SUPPRESS: %s; nothing is suppressed", problem.bytes);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

bool check_looks_for(enum finding_kind kind)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (!settings()->check)
        return false;
    pthread_once(&once, read_filters);
    return !(skipped >> kind & 1);
}

static bool set_has(const struct hash_set *set, uint64_t hash)
{
    for (unsigned i = 0; i < MAX_PROBES && set->hashes[(hash + i) % SET_SIZE]; i++)
        if (set->hashes[(hash + i) % SET_SIZE] == hash)
            return true;
    return false;
}

/* False if it was there already, or there is no room. */
static bool set_add(struct hash_set *set, uint64_t hash)
{
    for (unsigned i = 0; i < MAX_PROBES; i++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&set->hashes[(hash + i) % SET_SIZE], &found, hash))
            return true;
        if (found == hash)
            break;
    }
    return false;
}

static uint64_t hash_of(const struct finding *finding, unsigned frames, pid_t process)
{
    uint64_t hash = table_key_add(table_key_add(finding->kind, (uintptr_t)finding->variant), (uint64_t)process);

    for (const struct place *place = finding->places; place < finding->places + MAX_PLACES && place->site; place++)
        for (unsigned i = 0; i < frames; i++)
            hash = table_key_add(hash, (uintptr_t)place->site->frames[i]);
    return table_key_add(hash, 0);
}

static bool frame_is_suppressed(const struct frame *frame, void *kind)
{
    return suppressions_match(&suppressions, *(enum finding_kind *)kind, frame);
}

static bool is_suppressed(const struct finding *finding)
{
    enum finding_kind kind = finding->kind;
    int saved_errno = errno, cancel_state;
    bool found = false;

    /* libbacktrace opens files, and our caller may hold a queue's lock. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (unsigned i = 0; suppressions.count && !found && i < MAX_PLACES && finding->places[i].site; i++)
        found = site_each_frame(finding->places[i].site, frame_is_suppressed, &kind);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return found;
}

bool finding_is_new(const struct finding *finding)
{
    if (!check_looks_for(finding->kind))
        return false;
    pid_t process = getpid();
    uint64_t hash = hash_of(finding, SITE_FRAMES, process);
    if (set_has(&suppressed, hash) || set_has(&counted, hash))
        return false;
    if (is_suppressed(finding)) {
        set_add(&suppressed, hash);
        return false;
    }
    process_with_findings = process;
    set_add(&counted, hash);
    return set_add(&reported, hash_of(finding, DISTINCT_FRAMES, process));
}

void finding_report(const struct finding *finding, const struct text *text)
{
    static _Atomic unsigned printed;
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (settings()->check_report)
        finding_append_json(finding, text, settings()->check_report);
    if (log_enabled(LOG_ERROR) && printed++ < MAX_PRINTED)
        finding_print(finding, text);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

int findings_exit_status(void)
{
    if (settings()->check != CHECK_STRICT || process_with_findings != getpid())
        return 0;
    log_print(LOG_ERROR, "check: exiting with status %d, because of --check=strict", EX_SOFTWARE);
    return EX_SOFTWARE;
}
