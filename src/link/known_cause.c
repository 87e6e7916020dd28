#include "link/known_cause.h"

#include <stdarg.h>
#include <stdio.h>

#include "os/clock.h"
#include "os/lock.h"
#include "os/log.h"

enum { MAX_CAUSES = 16, MAX_AFFECTED_QPS = 256 };

struct entry {
    struct gid peer;
    uint64_t seen_at; /* 0 in a free entry */
    struct known_cause cause;
};

struct affected_qp {
    uint32_t number;
    struct gid peer;
};

/* Its lock is only ever tried, so that the data path never waits for it. */
static struct {
    struct lock lock;
    struct log_limit limit;
    struct entry entries[MAX_CAUSES];
    struct affected_qp affected[MAX_AFFECTED_QPS];
} known;

/* Returns whether the cause is new. It then takes the place of the one that was seen longest ago. */
static bool remember(const struct gid *peer, const struct known_cause *cause)
{
    struct entry *oldest = known.entries;

    for (struct entry *entry = known.entries; entry < known.entries + MAX_CAUSES; entry++) {
        if (gid_equal(&entry->peer, peer) && strcmp(entry->cause.text, cause->text) == 0) {
            entry->seen_at = clock_now();
            return false;
        }
        if (entry->seen_at < oldest->seen_at)
            oldest = entry;
    }
    *oldest = (struct entry){*peer, clock_now(), *cause};
    return true;
}

void known_cause_report(const struct gid *peer, const char *format, ...)
{
    struct known_cause cause = {0};
    va_list arguments;

    if (!log_enabled(LOG_WARN))
        return;
    va_start(arguments, format);
    vsnprintf(cause.text, sizeof cause.text, format, arguments);
    va_end(arguments);
    if (!lock_try(&known.lock))
        return;
    bool is_new = remember(peer, &cause);
    lock_give(&known.lock);
    if (is_new && log_limit_allows(&known.limit))
        log_print(LOG_WARN, "%s.", cause.text);
}

void known_cause_affects(const struct gid *peer, uint32_t qp_number)
{
    if (!lock_try(&known.lock))
        return;
    known.affected[qp_number % MAX_AFFECTED_QPS] = (struct affected_qp){qp_number, *peer};
    lock_give(&known.lock);
}

static const struct entry *latest_for(const struct gid *peer, uint64_t since)
{
    const struct entry *latest = NULL;

    for (const struct entry *entry = known.entries; entry < known.entries + MAX_CAUSES; entry++) {
        if (entry->seen_at > since && gid_equal(&entry->peer, peer)) {
            latest = entry;
            since = entry->seen_at;
        }
    }
    return latest;
}

bool known_cause_find(const struct gid *peer, uint32_t qp_number, uint64_t since, struct known_cause *found)
{
    if (!lock_try(&known.lock))
        return false;
    const struct affected_qp *affected = &known.affected[qp_number % MAX_AFFECTED_QPS];
    const struct entry *entry = latest_for(peer, since);
    if (!entry && qp_number && affected->number == qp_number)
        entry = latest_for(&affected->peer, since);
    if (entry)
        *found = entry->cause;
    lock_give(&known.lock);
    return entry;
}
