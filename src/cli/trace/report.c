#include "cli/trace/report.h"

#include "cli/trace/json.h"

static void write_packet(void *context, struct sighting *sighting)
{
    struct report *report = context;

    if (report->is_json)
        json_write_item(report->out, report->packets_written++, json_of_packet(sighting));
    else
        text_write_packet(report->out, sighting);
}

static void name_captures(struct report *report)
{
    const struct merge *merge = report->merge;

    if (merge->count == 1)
        snprintf(report->name, sizeof report->name, "%s", merge->sources->name);
    else
        snprintf(report->name, sizeof report->name, "%s and %s", merge->sources->name,
                 text_count(merge->count - 1, "more file").text);
    report->format = capture_format(merge->sources->capture);
    for (unsigned i = 1; i < merge->count; i++)
        if (strcmp(capture_format(merge->sources[i].capture), report->format) != 0)
            report->format = "mixed";
}

struct analysis *report_read(struct report *report, struct analysis_options options)
{
    options.clocks = report->merge->clocks;
    options.on_packet = report->lists_packets ? write_packet : NULL;
    options.context = report;
    struct analysis *analysis = analysis_new(&options);
    if (!analysis)
        return NULL;
    if (!merge_start(report->merge)) {
        analysis_free(analysis);
        return NULL;
    }

    name_captures(report);
    if (report->is_json)
        fputs(report->lists_packets ? "{\n\"packets\": [" : "{", report->out);
    for (const struct record *record; !ferror(report->out) && (record = merge_next(report->merge));)
        analysis_add(analysis, record);
    merge_end(report->merge);
    if (report->is_json && report->lists_packets)
        fputs("\n],", report->out);
    return analysis;
}

/* One item is built at a time, because a tree of the whole report would take many times its size. */
static void write_json(const struct report *report, const struct analysis *analysis)
{
    FILE *out = report->out;

    fputs("\n\"summary\":", out);
    json_write_item(out, 0, json_of_summary(report, analysis));
    fputs(",\n\"connections\": [", out);
    for (size_t i = 0; i < analysis->flows.count; i++)
        if (flow_leads(analysis->flows.all[i]))
            json_write_item(out, i, json_of_connection(analysis->flows.all[i]));
    fputs("\n],\n\"events\": [", out);
    for (size_t i = 0; i < analysis->events.count; i++)
        json_write_item(out, i, json_of_event(&analysis->events.kept[i]));
    if (report->lists_messages) {
        fputs("\n],\n\"messages\": [", out);
        for (size_t i = 0; i < analysis->messages.count; i++)
            json_write_item(out, i, json_of_message(&analysis->messages.listed[i]));
    }
    fputs("\n]\n}\n", out);
}

void report_write(const struct report *report, const struct analysis *analysis)
{
    if (report->is_json)
        write_json(report, analysis);
    else
        text_write_report(report, analysis);
}
