#include "link/known_cause.h"

#include <stdarg.h>
#include <stdio.h>

#include "link/link.h"
#include "os/clock.h"

/* Returns whether the cause is new. It then takes the place of the one that was seen longest ago. */
static bool remember(struct known_causes *known, const struct gid *peer, const struct known_cause *cause)
{
    struct known_cause_entry *oldest = known->entries;

    for (struct known_cause_entry *entry = known->entries; entry < known->entries + MAX_KNOWN_CAUSES; entry++) {
        if (gid_equal(&entry->peer, peer) && strcmp(entry->cause.text, cause->text) == 0) {
            entry->seen_at = clock_now();
            return false;
        }
        if (entry->seen_at < oldest->seen_at)
            oldest = entry;
    }
    *oldest = (struct known_cause_entry){*peer, clock_now(), *cause};
    return true;
}

void known_cause_report(struct links *links, const struct gid *peer, const char *format, ...)
{
    struct known_causes *known = &links->known_causes;
    struct known_cause cause = {0};
    va_list arguments;

    if (!log_enabled(LOG_WARN))
        return;
    va_start(arguments, format);
    vsnprintf(cause.text, sizeof cause.text, format, arguments);
    va_end(arguments);
    if (!lock_try(&known->lock))
        return;
    bool is_new = remember(known, peer, &cause);
    lock_give(&known->lock);
    if (is_new && log_limit_allows(&known->limit))
        log_print(LOG_WARN, "%s.", cause.text);
}

void known_cause_affects(struct links *links, const struct gid *peer, uint32_t qp_number)
{
    struct known_causes *known = &links->known_causes;

    if (!lock_try(&known->lock))
        return;
    known->affected[qp_number % MAX_AFFECTED_QPS] = (struct affected_qp){qp_number, *peer};
    lock_give(&known->lock);
}

static const struct known_cause_entry *latest_for(const struct known_causes *known, const struct gid *peer,
                                                  uint64_t since)
{
    const struct known_cause_entry *latest = NULL;

    for (const struct known_cause_entry *entry = known->entries; entry < known->entries + MAX_KNOWN_CAUSES; entry++) {
        if (entry->seen_at > since && gid_equal(&entry->peer, peer)) {
            latest = entry;
            since = entry->seen_at;
        }
    }
    return latest;
}

bool known_cause_find(struct links *links, const struct gid *peer, uint32_t qp_number, uint64_t since,
                      struct known_cause *found)
{
    struct known_causes *known = &links->known_causes;

    if (!lock_try(&known->lock))
        return false;
    const struct affected_qp *affected = &known->affected[qp_number % MAX_AFFECTED_QPS];
    const struct known_cause_entry *entry = latest_for(known, peer, since);
    if (!entry && qp_number && affected->number == qp_number)
        entry = latest_for(known, &affected->peer, since);
    if (entry)
        *found = entry->cause;
    lock_give(&known->lock);
    return entry;
}
