/* The report as plain text. */
#include <inttypes.h>

#include "cli/trace/connection.h"
#include "cli/trace/report.h"
#include "wire/describe.h"

enum { SHOWN_CONNECTIONS = 20, SHOWN_PAUSERS = 20, SHOWN_EVENTS_OF_KIND = 12 };

static double seconds(int64_t nanoseconds)
{
    return (double)nanoseconds / NANOSECONDS;
}

void text_write_packet(FILE *out, const struct sighting *sighting)
{
    static const char *const directions[] = {"", " in", " out"};
    char text[DESCRIPTION_SIZE];
    struct cm_message message;

    fprintf(out, "%6s", text_frame(sighting->frame).text);
    if (sighting->parts > 1)
        fprintf(out, ".%u", sighting->part + 1);
    fprintf(out, " %11.6f%s %s", seconds(sighting->time), directions[sighting->envelope->direction],
            describe_path(text, sizeof text, &sighting->path));
    if (sighting->envelope->vlan >= 0)
        fprintf(out, " vlan=%d", sighting->envelope->vlan);
    if (sighting->decoded >= DECODED_BTH)
        fprintf(
            out, " %s",
            (sighting->decoded == DECODED_BTH ? describe_bth : describe_packet)(text, sizeof text, &sighting->packet));
    if (management_parse(&message, sighting))
        fprintf(out, " CM %s", management_describe(text, &message));
    for (unsigned bit = 0; bit < MARK_COUNT; bit++)
        if ((sighting->marks & ~(MARK_NAK | MARK_RNR | MARK_FAULT)) >> bit & 1) /* those show already */
            fprintf(out, " [%s]", mark_names[bit]);
    if (sighting->comment)
        fprintf(out, " # %s", sighting->comment);
    fputc('\n', out);
}

static void write_ends(FILE *out, const struct flow *flow, const char *arrow)
{
    const struct flow_key *key = &flow->key;

    fputs(text_address(&key->source, key->source_lid).text, out);
    if (flow_source_qp(flow) != QPN_UNKNOWN)
        fprintf(out, " QP 0x%x", flow_source_qp(flow));
    fprintf(out, " %s %s QP 0x%x", arrow, text_address(&key->destination, key->destination_lid).text, key->qp);
}

/* Writes `lead` and the counts that are not 0, and returns whether there were any. */
static bool write_tallies(FILE *out, const char *lead, const uint64_t tallies[TALLY_COUNT])
{
    bool any = false;

    for (size_t tally = 0; tally < TALLY_COUNT; tally++) {
        if (tallies[tally])
            fprintf(out, "%s%s", any ? ", " : lead, text_count(tallies[tally], tally_table[tally].noun).text);
        any |= tallies[tally] > 0;
    }
    return any;
}

static void write_flow(FILE *out, const struct connection *connection, const struct flow *flow, const char *arrow)
{
    const struct message_queue *queue = &flow->queue;
    const char *separator = "; ";

    fprintf(out, "  %s %s, %s", arrow, text_count(flow->packets, "packet").text, text_bytes((double)flow->bytes).text);
    if (connection_throughput(connection, flow) > 0)
        fprintf(out, " at %s/s", text_bytes(connection_throughput(connection, flow)).text);
    for (size_t kind = 0; kind < MESSAGE_KIND_COUNT; kind++) {
        if (!queue->counts[kind])
            continue;
        fprintf(out, "%s%" PRIu64 " %s", separator, queue->counts[kind], message_kind_names[kind]);
        separator = ", ";
    }
    if (queue->completed)
        fprintf(out, "; answered in %s on average, %s at most",
                text_duration((int64_t)(queue->total_latency / (double)queue->completed)).text,
                text_duration(queue->max_latency).text);
    fputc('\n', out);
}

static void write_connection(FILE *out, const struct connection *connection)
{
    const struct flow *leader = connection->flows[0];

    fprintf(out, "\nConnection %u: %s, ", leader->connection, connection->service);
    write_ends(out, leader, leader->peer ? "<->" : "->");
    fprintf(out, ", %s", leader->link);
    if (leader->mtu)
        fprintf(out, ", MTU %u", leader->mtu);
    fprintf(out, ", %s%s\n", text_duration(connection->duration).text,
            leader->pairing == PAIRING_GUESS ? " (the pairing is a guess)" : "");
    write_flow(out, connection, leader, "->");
    if (connection->flows[1])
        write_flow(out, connection, connection->flows[1], "<-");
    if (!write_tallies(out, "  !  ", connection->tallies))
        return;
    if (connection->rnr_wait)
        fprintf(out, "; RNR waits took %s", text_duration(connection->rnr_wait).text);
    if (connection->stall_time)
        fprintf(out, "; stalls took %s", text_duration(connection->stall_time).text);
    fputc('\n', out);
}

/* Connections with trouble and those without each have their own allowance. */
static void write_connections(FILE *out, const struct flows *flows)
{
    size_t counts[2] = {0}, omitted = 0;

    for (size_t i = 0; i < flows->count; i++) {
        if (!flow_leads(flows->all[i]))
            continue;
        struct connection connection = connection_of(flows->all[i]);
        if (++counts[connection.troubles > 0] > SHOWN_CONNECTIONS)
            omitted++;
        else
            write_connection(out, &connection);
    }
    if (omitted)
        fprintf(out, "\n%s; --json lists them all.\n", text_count(omitted, "more connection").text);
}

static void write_messages(FILE *out, const struct messages *messages)
{
    fputs("\n Frame    Time (s)  Conn  Message\n", out);
    for (const struct message *message = messages->listed; message < messages->listed + messages->count; message++) {
        fprintf(out, "%6s %11.6f %5u  ", text_frame(message->frame).text, seconds(message->time),
                message->flow->connection);
        write_ends(out, message->flow, "->");
        fprintf(out, ": %s of %s, PSN %u", message_kind_names[message->kind], text_count(message->length, "byte").text,
                message->first_psn);
        if (message->last_psn != message->first_psn)
            fprintf(out, " to %u", message->last_psn);
        fprintf(out, ", %s", outcome_names[message->outcome]);
        if (message->outcome == OUTCOME_COMPLETED)
            fprintf(out, " in %s", text_duration(message->latency).text);
        fputc('\n', out);
    }
    if (messages->omitted)
        fprintf(out, "%s not listed.\n", text_count(messages->omitted, "more message").text);
}

static void write_events(FILE *out, const struct events *events)
{
    size_t counts[EVENT_KIND_COUNT] = {0};
    uint64_t omitted = events_omitted(events);

    if (events->count)
        fputs("\n Frame    Time (s)  Conn  Event\n", out);
    for (const struct event *event = events->kept; event < events->kept + events->count; event++) {
        if (++counts[event->kind] > SHOWN_EVENTS_OF_KIND) {
            omitted++;
            continue;
        }
        /* A precision of 0 prints nothing for connection 0. */
        fprintf(out, "%6s %11.6f %5.0u  %-10s  %s", text_frame(event->frame).text, seconds(event->time),
                event->flow ? event->flow->connection : 0, event_table[event->kind].label, event->text);
        if (event->packets > 1)
            fprintf(out, " (%" PRIu64 " packets)", event->packets);
        fputc('\n', out);
    }
    if (omitted)
        fprintf(out, "%s; --json lists up to %u of each kind.\n", text_count(omitted, "more event").text,
                MAX_EVENTS_OF_KIND);
}

static void write_conclusion(FILE *out, const struct analysis *analysis)
{
    const uint64_t *events = analysis->events.totals;
    bool any = write_tallies(out, "Trouble: ", analysis->totals.tallies);
    const struct {
        uint64_t count;
        const char *noun;
    } others[] = {{events[EVENT_UNANSWERED], "unanswered request"},
                  {events[EVENT_CM_REFUSAL], "CM refusal"},
                  {events[EVENT_RESYNC], "RESYNC"},
                  {analysis->pauses.pfc_pauses, "PFC pause"},
                  {analysis->pauses.link_pauses, "link pause"}};

    for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
        if (others[i].count)
            fprintf(out, "%s%s", any ? ", " : "Trouble: ", text_count(others[i].count, others[i].noun).text);
        any |= others[i].count > 0;
    }
    if (any)
        fputs(".\n", out);
    else
        fputs(analysis->totals.packets ? "No trouble found.\n" : "No RoCE or InfiniBand packets found.\n", out);
}

static void write_pauses(FILE *out, const struct pauses *pauses)
{
    if (pauses->count)
        fputs("\nPauses\n", out);
    for (const struct pauser *pauser = pauses->pausers; pauser < pauses->pausers + MIN(pauses->count, SHOWN_PAUSERS);
         pauser++)
        fprintf(out, "  from %s, of %s: %s for %" PRIu64 " quanta, %s\n", pauser_name(pauser).text,
                pauser_scope(pauser).text, text_count(pauser->pauses, "pause").text, pauser->quanta,
                text_count(pauser->resumes, "resume").text);
    if (pauses->count > SHOWN_PAUSERS)
        fprintf(out, "%s; --json lists them.\n", text_count(pauses->count - SHOWN_PAUSERS, "more sender").text);
}

static void write_files(FILE *out, const struct merge *merge)
{
    for (unsigned file = 0; merge->clocks && file < merge->count; file++) {
        int64_t offset;
        fprintf(out, "  %u: %s, %s", file + 1, merge->sources[file].name,
                text_count(capture_count(merge->sources[file].capture), "frame").text);
        if (!clocks_typical_offset(merge->clocks, file, &offset))
            fputs("; it shares no packet, so its clock is taken as it is", out);
        else if (offset)
            fprintf(out, "; its clock is %s %s", text_duration(offset < 0 ? -offset : offset).text,
                    offset < 0 ? "behind" : "ahead");
        fputc('\n', out);
    }
}

void text_write_report(const struct report *report, const struct analysis *analysis)
{
    const struct totals *totals = &analysis->totals;
    FILE *out = report->out;

    fprintf(out, "%s%s: %s, %s over %s: %s in %s", report->lists_packets && totals->packets ? "\n" : "", report->name,
            report->format, text_count(totals->records, "frame").text, text_duration(analysis->duration).text,
            text_count(totals->packets, "RDMA packet").text,
            text_count(analysis->flows.connection_count, "connection").text);
    if (totals->other_records)
        fprintf(out, ", %s", text_count(totals->other_records, "other frame").text);
    fputc('\n', out);
    write_files(out, report->merge);
    if (totals->repeats)
        fprintf(out, "%s seen again in another file, and counted once.\n", text_count(totals->repeats, "packet").text);
    if (totals->copies)
        fprintf(out, "%s seen again at another interface or direction, and counted once.\n",
                text_count(totals->copies, "packet").text);
    if (totals->cut)
        fprintf(out, "%s cut short by the capture, so with the ICRC unchecked.\n",
                text_count(totals->cut, "packet").text);
    write_conclusion(out, analysis);
    write_connections(out, &analysis->flows);
    write_pauses(out, &analysis->pauses);
    if (report->lists_messages)
        write_messages(out, &analysis->messages);
    write_events(out, &analysis->events);
}
