#include "cli/trace/json.h"

#include <inttypes.h>
#include <stdlib.h>

#include "cli/trace/connection.h"
#include "wire/aeth.h"
#include "wire/describe.h"

static void put_number(json_t *object, const char *key, uint64_t value)
{
    json_object_set_new(object, key, json_integer((json_int_t)value));
}

/* NULL becomes null. */
static void put_text(json_t *object, const char *key, const char *text)
{
    json_object_set_new(object, key, text ? json_string(text) : json_null());
}

json_t *json_seconds(int64_t nanoseconds)
{
    return json_real((double)nanoseconds / NANOSECONDS);
}

static void put_time(json_t *object, const char *key, int64_t nanoseconds)
{
    json_object_set_new(object, key, json_seconds(nanoseconds));
}

static void put_tallies(json_t *object, const uint64_t tallies[TALLY_COUNT])
{
    for (size_t tally = 0; tally < TALLY_COUNT; tally++)
        put_number(object, tally_table[tally].key, tallies[tally]);
}

static void put_frame(json_t *object, struct frame_number frame)
{
    if (frame.file)
        put_number(object, "file", frame.file);
    put_number(object, "frame", frame.number);
}

static json_t *json_of_files(const struct merge *merge)
{
    json_t *array = json_array();

    for (unsigned file = 0; file < merge->count; file++) {
        const struct source *source = &merge->sources[file];
        json_t *object = json_object();
        int64_t offset;
        bool is_known = merge->clocks && clocks_typical_offset(merge->clocks, file, &offset);
        put_text(object, "file", source->name);
        put_text(object, "format", capture_format(source->capture));
        put_number(object, "frames", capture_count(source->capture));
        json_object_set_new(object, "clock_offset", is_known ? json_seconds(offset) : json_null());
        json_array_append_new(array, object);
    }
    return array;
}

static void put_pauses(json_t *summary, const struct pauses *pauses)
{
    json_t *array = json_array();

    put_number(summary, "pfc_pauses", pauses->pfc_pauses);
    put_number(summary, "pfc_resumes", pauses->pfc_resumes);
    put_number(summary, "link_pauses", pauses->link_pauses);
    put_number(summary, "link_resumes", pauses->link_resumes);
    for (const struct pauser *pauser = pauses->pausers; pauser < pauses->pausers + pauses->count; pauser++) {
        json_t *object = json_object();
        put_text(object, "source", pauser_name(pauser).text);
        json_object_set_new(object, "priority",
                            pauser->priority == WHOLE_LINK ? json_null() : json_integer(pauser->priority));
        put_number(object, "pauses", pauser->pauses);
        put_number(object, "resumes", pauser->resumes);
        put_number(object, "quanta", pauser->quanta);
        json_array_append_new(array, object);
    }
    json_object_set_new(summary, "flow_control", array);
}

json_t *json_of_summary(const struct report *report, const struct analysis *analysis)
{
    const struct totals *totals = &analysis->totals;
    json_t *object = json_object(), *events = json_object(), *warnings = json_array();

    put_text(object, "file", report->name);
    put_text(object, "format", report->format);
    json_object_set_new(object, "files", json_of_files(report->merge));
    put_time(object, "start", (int64_t)analysis->start);
    put_time(object, "duration", analysis->duration);
    put_number(object, "frames", totals->records);
    put_number(object, "other_frames", totals->other_records);
    put_number(object, "packets", totals->packets);
    put_number(object, "copies", totals->copies);
    put_number(object, "repeats", totals->repeats);
    put_number(object, "cut_packets", totals->cut);
    put_number(object, "good_icrcs", totals->good_icrcs);
    put_number(object, "unchecked_icrcs", totals->unchecked_icrcs);
    put_number(object, "connections", analysis->flows.connection_count);
    put_number(object, "messages", analysis->messages.count + analysis->messages.omitted);
    put_tallies(object, totals->tallies);
    put_pauses(object, &analysis->pauses);
    for (size_t kind = 0; kind < EVENT_KIND_COUNT; kind++)
        put_number(events, event_table[kind].key, analysis->events.totals[kind]);
    json_object_set_new(object, "events", events);
    put_number(object, "events_omitted", events_omitted(&analysis->events));
    put_number(object, "messages_omitted", analysis->messages.omitted);
    for (size_t i = 0; i < analysis->warning_count; i++)
        json_array_append_new(warnings, json_string(analysis->warnings[i]));
    json_object_set_new(object, "warnings", warnings);
    return object;
}

static void put_ends(json_t *object, const struct flow *flow)
{
    const struct flow_key *key = &flow->key;
    uint32_t source_qp = flow_source_qp(flow);

    put_text(object, "source", text_address(&key->source, key->source_lid).text);
    json_object_set_new(object, "source_qp", source_qp == QPN_UNKNOWN ? json_null() : json_integer(source_qp));
    put_text(object, "destination", text_address(&key->destination, key->destination_lid).text);
    put_number(object, "destination_qp", key->qp);
}

static json_t *json_of_flow(const struct connection *connection, const struct flow *flow)
{
    const struct message_queue *queue = &flow->queue;
    json_t *object = json_object(), *messages = json_object();

    put_ends(object, flow);
    put_number(object, "packets", flow->packets);
    put_number(object, "bytes", flow->bytes);
    json_object_set_new(object, "bytes_per_second", json_real(connection_throughput(connection, flow)));
    for (size_t kind = 0; kind < MESSAGE_KIND_COUNT; kind++)
        if (queue->counts[kind])
            put_number(messages, message_kind_names[kind], queue->counts[kind]);
    json_object_set_new(object, "messages", messages);
    put_number(object, "completed", queue->completed);
    if (queue->completed) {
        put_time(object, "mean_latency", (int64_t)(queue->total_latency / (double)queue->completed));
        put_time(object, "max_latency", queue->max_latency);
    }
    return object;
}

json_t *json_of_connection(const struct flow *leader)
{
    static const char *const pairings[] = {[PAIRING_CM] = "cm", [PAIRING_PSN] = "psn", [PAIRING_GUESS] = "guess"};
    struct connection connection = connection_of(leader);
    json_t *object = json_object(), *directions = json_array();

    put_number(object, "id", leader->connection);
    put_text(object, "service", connection.service);
    put_text(object, "link", leader->link);
    put_text(object, "paired_by", pairings[leader->pairing]);
    json_object_set_new(object, "mtu", leader->mtu ? json_integer(leader->mtu) : json_null());
    put_time(object, "start", connection.start);
    put_time(object, "duration", connection.duration);
    put_number(object, "packets", connection.packets);
    put_number(object, "bytes", connection.bytes);
    put_number(object, "troubles", connection.troubles);
    put_tallies(object, connection.tallies);
    put_time(object, "rnr_wait", connection.rnr_wait);
    put_time(object, "stall_time", connection.stall_time);
    for (size_t side = 0; side < 2 && connection.flows[side]; side++)
        json_array_append_new(directions, json_of_flow(&connection, connection.flows[side]));
    json_object_set_new(object, "directions", directions);
    return object;
}

json_t *json_of_event(const struct event *event)
{
    json_t *object = json_object();

    put_text(object, "kind", event_table[event->kind].key);
    json_object_set_new(object, "trouble", json_boolean(event_table[event->kind].is_trouble));
    put_frame(object, event->frame);
    put_time(object, "time", event->time);
    json_object_set_new(object, "connection", event->flow ? json_integer(event->flow->connection) : json_null());
    put_number(object, "psn", event->psn);
    put_number(object, "packets", event->packets);
    if (event->duration)
        put_time(object, "duration", event->duration);
    put_text(object, "text", event->text);
    return object;
}

json_t *json_of_message(const struct message *message)
{
    json_t *object = json_object();

    put_frame(object, message->frame);
    put_time(object, "time", message->time);
    put_number(object, "connection", message->flow->connection);
    put_ends(object, message->flow);
    put_text(object, "operation", message_kind_names[message->kind]);
    put_number(object, "length", message->length);
    put_number(object, "first_psn", message->first_psn);
    put_number(object, "last_psn", message->last_psn);
    put_text(object, "outcome", outcome_names[message->outcome]);
    if (message->outcome == OUTCOME_COMPLETED)
        put_time(object, "latency", message->latency);
    return object;
}

static void put_fields(json_t *object, const struct field *fields, size_t count)
{
    for (const struct field *field = fields; field < fields + count; field++) {
        if (field->style == FIELD_FLAG)
            json_object_set_new(object, field->name, json_boolean(field->value));
        else if (field->style == FIELD_WIDE) /* many readers would round a number this large */
            json_object_set_new(object, field->name, json_sprintf("0x%" PRIx64, field->value));
        else
            put_number(object, field->name, field->value);
    }
}

static json_t *json_of_cm(const struct cm_message *message)
{
    char text[TEXT_SIZE];
    const struct field fields[] = {
        {"transaction_id", message->transaction_id, FIELD_WIDE},
        {"local_id", message->local_id, FIELD_HEX},
        {"remote_id", message->remote_id, FIELD_HEX},
        {"service_id", message->service_id, FIELD_WIDE},
        {"qpn", message->qpn, FIELD_HEX},
        {"starting_psn", message->starting_psn, FIELD_DECIMAL},
        {"status", message->status, FIELD_DECIMAL},
    };
    json_t *object = json_object();

    put_text(object, "type", cm_type_name(message->type));
    put_fields(object, fields, ARRAY_SIZE(fields));
    put_text(object, "text", management_describe(text, message));
    return object;
}

static void put_headers(json_t *object, const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    struct field fields[MAX_FIELDS];
    struct cm_message message;

    put_number(object, "opcode", packet->opcode);
    put_text(object, "name", opcode_name(packet->opcode));
    put_fields(object, fields, bth_fields(fields, packet));
    if (sighting->decoded < DECODED_HEADERS)
        return;
    put_fields(object, fields, extension_fields(fields, packet));
    if (opcode_has(packet->opcode, HAS_AETH))
        put_text(object, "syndrome_name", syndrome_name(packet->syndrome));
    if (management_parse(&message, sighting))
        json_object_set_new(object, "cm", json_of_cm(&message));
}

static void put_path(json_t *object, const struct sighting *sighting)
{
    const struct path *path = &sighting->path;

    put_text(object, "link", sighting_link(sighting));
    put_text(object, "source", text_address(&path->source, path->source_lid).text);
    put_text(object, "destination", text_address(&path->destination, path->destination_lid).text);
    put_number(object, "traffic_class", path->traffic_class);
    if (sighting->envelope->vlan >= 0)
        put_number(object, "vlan", (uint64_t)sighting->envelope->vlan);
    if (sighting->carrier == CARRIER_UDP)
        put_number(object, "source_port", sighting->envelope->udp.source_port);
    if (path->format == LINK_ROCE)
        return;
    put_number(object, "slid", path->source_lid);
    put_number(object, "dlid", path->destination_lid);
    put_number(object, "sl", path->service_level);
    json_object_set_new(object, "grh", json_boolean(path->global));
}

json_t *json_of_packet(const struct sighting *sighting)
{
    static const char *const directions[] = {[DIRECTION_IN] = "in", [DIRECTION_OUT] = "out"};
    static const char *const icrcs[] = {[ICRC_UNCHECKED] = "unchecked", [ICRC_GOOD] = "good", [ICRC_BAD] = "bad"};
    json_t *object = json_object(), *marks = json_array();

    put_frame(object, sighting->frame);
    if (sighting->parts > 1)
        put_number(object, "part", sighting->part + 1);
    put_time(object, "time", sighting->time);
    if (sighting->envelope->direction)
        put_text(object, "direction", directions[sighting->envelope->direction]);
    put_path(object, sighting);
    if (sighting->decoded >= DECODED_BTH)
        put_headers(object, sighting);
    put_text(object, "icrc", icrcs[sighting->icrc]);
    for (unsigned bit = 0; bit < MARK_COUNT; bit++)
        if (sighting->marks >> bit & 1)
            json_array_append_new(marks, json_string(mark_names[bit]));
    json_object_set_new(object, "marks", marks);
    if (sighting->comment)
        put_text(object, "comment", sighting->comment);
    return object;
}

void json_write_item(FILE *out, uint64_t index, json_t *item)
{
    fputs(index ? ",\n" : "\n", out);
    json_dumpf(item, out, JSON_STYLE);
    json_decref(item);
}
