/* The report as one HTML page: page.html, page.css and page.js, with the data as JSON between them. */
#include <stdlib.h>

#include "cli/trace/connection.h"
#include "cli/trace/json.h"
#include "wire/describe.h"

enum { PAGE_CONNECTIONS = 100, PAGE_EVENTS_OF_KIND = 200 };

#define EMBED(name, file)                                                                                              \
    __asm__(".pushsection .rodata\n" #name ": .incbin \"" TRACE_FOLDER "/" file "\"\n.byte 0\n.popsection");           \
    extern const char name[] __attribute__((visibility("hidden")))

EMBED(page_html, "page.html");
EMBED(page_css, "page.css");
EMBED(page_js, "page.js");

/* Without a '<', nothing in a string can end the script element that holds it. */
static int write_inert(const char *text, size_t size, void *out)
{
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '<')
            fputs("\\u003c", out);
        else
            fputc(text[i], out);
    }
    return 0;
}

/* Those with trouble come first, then the busiest. */
static int compare_interest(const void *one, const void *other)
{
    struct connection a = connection_of(*(const struct flow *const *)one),
                      b = connection_of(*(const struct flow *const *)other);

    if (!a.troubles != !b.troubles)
        return a.troubles ? -1 : 1;
    if (a.packets != b.packets)
        return a.packets > b.packets ? -1 : 1;
    return a.flows[0]->index < b.flows[0]->index ? -1 : 1;
}

static json_t *json_of_samples(const struct samples *samples, const struct flow *leader)
{
    json_t *array = json_array();

    for (const struct sample *sample = samples->kept; sample < samples->kept + samples->count; sample++)
        if (sample->flow->connection == leader->connection)
            json_array_append_new(array,
                                  json_pack("[IIoiiiiIis]", (json_int_t)sample->record, (json_int_t)sample->ordinal,
                                            json_seconds(sample->time), sample->flow != leader, sample->opcode,
                                            (int)sample->psn, sample->syndrome, (json_int_t)sample->length,
                                            sample->marks, text_frame(sample->frame).text));
    return array;
}

static json_t *json_of_connections(const struct analysis *analysis)
{
    const struct flows *flows = &analysis->flows;
    const struct flow **leaders = calloc(flows->count + 1, sizeof *leaders);
    size_t count = 0;

    if (!leaders)
        return NULL;
    for (size_t i = 0; i < flows->count; i++)
        if (flow_leads(flows->all[i]))
            leaders[count++] = flows->all[i];
    qsort(leaders, count, sizeof *leaders, compare_interest);

    json_t *array = json_array();
    for (size_t i = 0; i < MIN(count, PAGE_CONNECTIONS); i++) {
        json_t *connection = json_of_connection(leaders[i]);
        json_object_set_new(connection, "samples", json_of_samples(&analysis->samples, leaders[i]));
        json_array_append_new(array, connection);
    }
    free(leaders);
    return array;
}

static json_t *json_of_events(const struct events *events)
{
    size_t counts[EVENT_KIND_COUNT] = {0};
    json_t *array = json_array();

    for (const struct event *event = events->kept; event < events->kept + events->count; event++) {
        if (++counts[event->kind] > PAGE_EVENTS_OF_KIND)
            continue;
        json_t *object = json_of_event(event);
        json_object_set_new(object, "record", json_integer((json_int_t)event->record));
        json_object_set_new(object, "label", json_string(event_table[event->kind].label));
        json_array_append_new(array, object);
    }
    return array;
}

/* The script takes every name from here, so that it cannot disagree with the other reports. */
static json_t *json_of_names(void)
{
    json_t *opcodes = json_array(), *syndromes = json_array(), *marks = json_array();

    for (unsigned code = 0; code <= UINT8_MAX; code++) {
        json_array_append_new(opcodes, json_pack("{sssbsb}", "name", opcode_name(code), "response",
                                                 opcode_has(code, IS_RESPONSE), "aeth", opcode_has(code, HAS_AETH)));
        json_array_append_new(syndromes, json_string(syndrome_name(code)));
    }
    for (unsigned bit = 0; bit < MARK_COUNT; bit++)
        json_array_append_new(marks, json_string(mark_names[bit]));
    return json_pack("{sososo}", "opcodes", opcodes, "syndromes", syndromes, "verdicts", marks);
}

void page_write(FILE *out, const struct report *report, const struct analysis *analysis)
{
    json_t *data = json_pack("{sosososo}", "summary", json_of_summary(report, analysis), "names", json_of_names(),
                             "connections", json_of_connections(analysis), "events", json_of_events(&analysis->events));

    fprintf(out, "%s<style>\n%s</style>\n<script id=\"data\" type=\"application/json\">", page_html, page_css);
    json_dump_callback(data, write_inert, out, JSON_STYLE | JSON_COMPACT);
    fprintf(out, "</script>\n<script>\n%s</script>\n</body>\n</html>\n", page_js);
    json_decref(data);
}
