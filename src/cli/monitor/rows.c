#include "cli/monitor/rows.h"

#include <infiniband/verbs.h>
#include <stdio.h>

#include "cli/lab/names.h"
#include "cli/trace/text.h"
#include "transport/qp.h"
#include "wire/describe.h"

struct cell {
    char text[96];
};

struct cells {
    const char *number, *type, *state, *peer, *address, *link, *sends, *receives;
    struct cell sent, received, resent, naks, rnr_naks, timeouts;
};

__attribute__((format(printf, 2, 3))) static void add(struct row *row, const char *format, ...)
{
    size_t used = strlen(row->text);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(row->text + used, sizeof row->text - used, format, arguments);
    va_end(arguments);
}

/* At most five characters. */
static struct cell short_number(double value)
{
    static const char *const prefixes[] = {"", "k", "M", "G", "T", "P", "E"};
    struct cell cell;
    size_t scale = 0;

    for (; value >= (scale ? 999.5 : 9999.5) && scale + 1 < ARRAY_SIZE(prefixes); scale++)
        value /= 1000;
    snprintf(cell.text, sizeof cell.text, "%.*f%s", scale == 0 || value >= 99.95 ? 0 : 1, value, prefixes[scale]);
    return cell;
}

static struct row lay_out(const struct cells *cells, bool wide)
{
    struct row row = {""};

    add(&row, " %-8s %-4s %-5s %-8s", cells->number, cells->type, cells->state, cells->peer);
    if (wide)
        add(&row, " %-24s %-4s", cells->address, cells->link);
    add(&row, " %9s %9s %6s %6s %6s %4s %4s", cells->sends, cells->receives, cells->sent.text, cells->received.text,
        cells->resent.text, cells->naks.text, cells->rnr_naks.text);
    if (wide)
        add(&row, " %7s", cells->timeouts.text);
    return row;
}

static struct row lay_out_traffic(struct cells *cells, const uint64_t *counters, const struct rates *rates, bool wide)
{
    cells->sent = short_number(rates->sent);
    cells->received = short_number(rates->received);
    cells->resent = short_number((double)counters[COUNTER_RESENT_PACKETS]);
    cells->naks = short_number((double)(counters[COUNTER_SEQUENCE_NAKS_RECEIVED] + counters[COUNTER_IMPLIED_NAKS]));
    cells->rnr_naks = short_number((double)(counters[COUNTER_RNR_NAKS_SENT] + counters[COUNTER_RNR_NAKS_RECEIVED]));
    cells->timeouts = short_number((double)counters[COUNTER_TIMEOUTS]);
    return lay_out(cells, wide);
}

struct row row_of_headings(bool wide)
{
    return lay_out(&(struct cells){"QP",
                                   "TYPE",
                                   "STATE",
                                   "PEER QP",
                                   "PEER",
                                   "LINK",
                                   "SENDS",
                                   "RECEIVES",
                                   {"TX B/s"},
                                   {"RX B/s"},
                                   {"RESENT"},
                                   {"NAK"},
                                   {"RNR"},
                                   {"TIMEOUT"}},
                   wide);
}

const char *device_report_trouble(const struct device_report *device)
{
    if (device->removed)
        return "removed";
    if (device->failed)
        return "failed";
    return device->down ? "down" : NULL;
}

struct row row_of_process(const struct surveyed_process *process)
{
    const struct process_report *report = &process->report;
    struct row row = {""};
    char text[200];

    add(&row, "%d %s", process->pid, process->name);
    if (process->host)
        add(&row, " on host%u", process->host);
    if (process->socket.port != ROCE_PORT)
        add(&row, "  --port %u", process->socket.port);
    if (process->status != PROCESS_ANSWERED) {
        add(&row, "  (%s)", process_status_name(process->status));
        return row;
    }
    for (const struct device_report *device = report->devices; device < report->devices + report->device_count;
         device++) {
        add(&row, "  %s", text_escape(text, sizeof text, device->name, strlen(device->name)));
        add(&row, " on %s", text_escape(text, sizeof text, device->netdev, strlen(device->netdev)));
        if (device_report_trouble(device))
            add(&row, " (%s)", device_report_trouble(device));
    }
    add(&row, "  %s", text_count(process->qp_count, "QP").text);
    if (report->faults[0])
        add(&row, "  faults: %s", text_escape(text, sizeof text, report->faults, strlen(report->faults)));
    return row;
}

struct row row_of_totals(const struct surveyed_process *process, bool wide)
{
    struct cells cells = {"all", "", "", "", "", "", "", .receives = ""};
    return lay_out_traffic(&cells, process->counters, &process->rates, wide);
}

const char *qp_report_type(const struct qp_report *report)
{
    switch (report->type) {
    case IBV_QPT_RC:
        return "RC";
    case IBV_QPT_UC:
        return "UC";
    case IBV_QPT_UD:
        return "UD";
    default:
        return "XRC";
    }
}

const char *qp_report_state(const struct qp_report *report)
{
    return state_name(report->state);
}

const char *qp_report_link(const struct qp_report *report)
{
    if (!report->connected)
        return NULL;
    return report->shared_memory ? "shm" : "udp";
}

struct row row_of_qp(const struct surveyed_qp *qp, bool wide)
{
    const struct qp_report *report = &qp->report;
    struct row number = {""}, peer = {""}, address = {""}, sends = {""}, receives = {""};

    add(&number, "0x%06x", report->number);
    if (report->connected) {
        add(&peer, "0x%06x", report->peer_number);
        describe_gid(address.text, &report->peer_address);
    }
    if (qp->peer_pid)
        add(&address, " pid %d", qp->peer_pid);
    add(&sends, "%u/%u", report->sends, report->max_sends);
    add(&receives, "%u/%u", report->receives, report->max_receives);

    struct cells cells = {number.text,
                          qp_report_type(report),
                          qp_report_state(report),
                          report->connected ? peer.text : "-",
                          report->connected ? address.text : "-",
                          qp_report_link(report) ?: "-",
                          sends.text,
                          .receives = report->has_receive_queue ? receives.text : "SRQ"};
    return lay_out_traffic(&cells, report->counters, &qp->rates, wide);
}

struct row row_of_unlisted(const struct survey *survey)
{
    struct row row = {""};

    if (survey->other_users)
        add(&row, "Not shown: %u of other users' processes, such as %d; run this as their user.", survey->other_users,
            survey->other_users_pid);
    else if (!survey->count)
        add(&row, "No process in this %s has a uroce device open.", lab_view() ? "lab" : "network namespace");
    return row;
}
