#include "cli/trace/events.h"

#include <stdarg.h>
#include <stdio.h>

#include "cli/trace/analysis.h"

const struct event_info event_table[EVENT_KIND_COUNT] = {
    [EVENT_RESEND] = {"resend", "resend", true},
    [EVENT_SEQUENCE_NAK] = {"sequence_nak", "NAK", true},
    [EVENT_RNR_NAK] = {"rnr_nak", "RNR NAK", true},
    [EVENT_FATAL_NAK] = {"fatal_nak", "fatal NAK", true},
    [EVENT_GAP] = {"gap", "gap", true},
    [EVENT_LATE] = {"late", "late", true},
    [EVENT_STALL] = {"stall", "stall", true},
    [EVENT_UNANSWERED] = {"unanswered", "unanswered", true},
    [EVENT_BAD_ICRC] = {"bad_icrc", "bad ICRC", true},
    [EVENT_MALFORMED] = {"malformed", "malformed", true},
    [EVENT_CONGESTION] = {"congestion", "congestion", true},
    [EVENT_PAUSE] = {"pause", "pause", true},
    [EVENT_FAULT] = {"fault", "injected", true},
    [EVENT_RESYNC] = {"resync", "RESYNC", true},
    [EVENT_CM_REFUSAL] = {"cm_refusal", "CM refusal", true},
    [EVENT_CM] = {"cm", "CM", false},
    [EVENT_OPFN] = {"opfn", "OPFN", false},
    [EVENT_COMMENT] = {"comment", "comment", false},
};

struct event *event_add(struct analysis *analysis, enum event_kind kind, struct flow *flow,
                        const struct sighting *sighting, const char *format, ...)
{
    struct events *events = &analysis->events;
    va_list arguments;

    if (flow && event_table[kind].is_trouble)
        flow->troubles++;
    if (++events->totals[kind] > MAX_EVENTS_OF_KIND)
        return &events->overflow;

    struct event *event = &events->kept[events->count++];
    *event = (struct event){.kind = kind,
                            .flow = flow,
                            .record = sighting->record,
                            .frame = sighting->frame,
                            .time = sighting->time,
                            .psn = sighting->packet.psn,
                            .packets = 1};
    va_start(arguments, format);
    text_format_list(event->text, format, arguments);
    va_end(arguments);
    return event;
}

uint64_t events_omitted(const struct events *events)
{
    uint64_t total = 0;
    for (size_t kind = 0; kind < EVENT_KIND_COUNT; kind++)
        total += events->totals[kind];
    return total - events->count;
}
