#include <locale.h>
#include <stdlib.h>
#include <time.h>

#include "cli/command.h"
#include "cli/monitor/rows.h"
#include "cli/trace/json.h"
#include "cli/trace/text.h"
#include "os/clock.h"
#include "wire/describe.h"

/* Rates are measured over this time. */
#define SAMPLE_TIME MILLISECONDS(200)

extern const struct command stat_command;

static void print_table(const struct survey *survey)
{
    if (survey->count)
        puts(row_of_headings(true).text);
    for (const struct surveyed_process *process = survey->processes; process < survey->processes + survey->count;
         process++) {
        puts(row_of_process(process).text);
        for (size_t i = 0; i < process->qp_count; i++)
            puts(row_of_qp(&process->qps[i], true).text);
        if (process->status == PROCESS_ANSWERED && process->qp_count != 1)
            puts(row_of_totals(process, true).text);
    }
    if (row_of_unlisted(survey).text[0])
        puts(row_of_unlisted(survey).text);
}

static json_t *json_of_text(const char *text)
{
    static char escaped[4 * sizeof(struct process_report)];
    return json_string(text_escape(escaped, sizeof escaped, text, strlen(text)));
}

static json_t *json_of_counters(const uint64_t counters[COUNTER_COUNT])
{
    json_t *object = json_object();

    for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
        json_object_set_new(object, counter_names[counter], json_integer((json_int_t)counters[counter]));
    return object;
}

static json_t *json_of_rates(const struct rates *rates)
{
    return json_pack("{sI sI}", "sent", (json_int_t)rates->sent, "received", (json_int_t)rates->received);
}

static json_t *json_of_peer(const struct surveyed_qp *qp)
{
    char address[GID_TEXT_SIZE];

    if (!qp->report.connected)
        return NULL;
    return json_pack("{si ss so? ss}", "qp", qp->report.peer_number, "address",
                     describe_gid(address, &qp->report.peer_address), "pid",
                     qp->peer_pid ? json_integer(qp->peer_pid) : NULL, "link", qp_report_link(&qp->report));
}

static json_t *json_of_queue(uint32_t used, uint32_t size)
{
    return json_pack("{si si}", "used", used, "size", size);
}

static json_t *json_of_qp(const struct surveyed_process *process, const struct surveyed_qp *qp)
{
    const struct qp_report *report = &qp->report;

    return json_pack("{si si so ss ss si so? so so? so so}", "qp", report->number, "ordinal", report->ordinal, "device",
                     json_of_text(process->report.devices[report->device % MAX_DEVICES].name), "type",
                     qp_report_type(report), "state", qp_report_state(report), "mtu", report->mtu, "peer",
                     json_of_peer(qp), "send_queue", json_of_queue(report->sends, report->max_sends), "receive_queue",
                     report->has_receive_queue ? json_of_queue(report->receives, report->max_receives) : NULL,
                     "bytes_per_second", json_of_rates(&qp->rates), "counters", json_of_counters(report->counters));
}

static json_t *json_of_process(const struct surveyed_process *process)
{
    const struct process_report *report = &process->report;
    bool answered = process->status == PROCESS_ANSWERED;
    json_t *devices = json_array();

    for (unsigned i = 0; answered && i < report->device_count; i++) {
        const struct device_report *device = &report->devices[i];
        json_array_append_new(devices, json_pack("{so so ss so}", "name", json_of_text(device->name), "netdev",
                                                 json_of_text(device->netdev), "state",
                                                 device_report_trouble(device) ?: "active", "counters",
                                                 json_of_counters(device->counters)));
    }
    return json_pack("{si ss so* si ss so? so so}", "pid", process->pid, "name", process->name, "host",
                     process->host ? json_sprintf("host%u", process->host) : NULL, "port", process->socket.port,
                     "status", process_status_name(process->status), "faults",
                     answered && report->faults[0] ? json_of_text(report->faults) : NULL, "bytes_per_second",
                     json_of_rates(&process->rates), "devices", devices);
}

/* QPs are written one by one, since thousands of them as a tree would take far more memory than as text. */
static void print_json(const struct survey *survey)
{
    printf("{\"other_users_processes\": %u, \"processes\": [", survey->other_users);
    for (size_t i = 0; i < survey->count; i++) {
        const struct surveyed_process *process = &survey->processes[i];
        json_t *head = json_of_process(process);
        fputs(i ? ",\n{" : "\n{", stdout);
        json_dumpf(head, stdout, JSON_STYLE | JSON_EMBED);
        json_decref(head);
        fputs(", \"qps\": [", stdout);
        for (size_t j = 0; j < process->qp_count; j++)
            json_write_item(stdout, j, json_of_qp(process, &process->qps[j]));
        fputs("]}", stdout);
    }
    puts("]}");
}

static int show(int argc, char **argv)
{
    struct survey earlier, survey;
    bool json = false;

    while (command_next_option(&stat_command, argc, argv) == 'j')
        json = true;
    struct survey_scope scope = survey_parse_scope(&stat_command, argc, argv);
    setlocale(LC_CTYPE, json ? "C.UTF-8" : "");
    if (!survey_take(&earlier, scope, &(struct survey){0}))
        return EXIT_FAILURE;
    if (earlier.count)
        nanosleep(&(struct timespec){.tv_nsec = SAMPLE_TIME}, NULL);
    bool taken = survey_take(&survey, scope, &earlier) && (!scope.pid || survey_has_process(&survey, scope.pid));
    if (taken)
        (json ? print_json : print_table)(&survey);
    survey_free(&earlier);
    survey_free(&survey);
    return taken ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command stat_command = {
    .name = "stat",
    .arguments = "[OPTIONS] [PID]",
    .summary = "List the processes that use a device, and their QPs",
    .help =
        "  --json                print JSON, with every counter\n\n"
        "It lists your processes on every fabric of this network namespace, unless --port or UROCE_PORT names one.\n"
        "In a lab it lists those of every host.\n",
    .options = (const struct option[]){{"json", no_argument, NULL, 'j'}, {0}},
    .settings = "port group",
    .main = show,
};
