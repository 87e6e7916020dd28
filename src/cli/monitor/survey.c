#include "cli/monitor/survey.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "cli/command.h"
#include "cli/lab/names.h"
#include "cli/lab/processes.h"
#include "cli/trace/text.h"
#include "fabric/local.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "wire/packet.h"

enum { SURVEY_TIMEOUT_MS = 1000, REQUEST_TIMEOUT_MS = 5000 };

const char *process_status_name(enum process_status status)
{
    static const char *const names[] = {"running", "running", "stopped", "not answering", "another version of uroce",
                                        "gone"};
    return names[status];
}

pid_t survey_parse_pid(const char *text)
{
    char *end;
    long pid = strtol(text, &end, 10);
    return pid > 0 && pid <= INT_MAX && !end[strspn(end, " \t\r\n")] ? (pid_t)pid : 0;
}

struct survey_scope survey_parse_scope(const struct command *command, int argc, char **argv)
{
    struct survey_scope scope = {.port = setting_is_given("UROCE_PORT") ? settings()->port : 0};

    if (optind < argc)
        scope.pid = survey_parse_pid(argv[optind]);
    int rest = scope.pid ? optind + 1 : optind;
    if (rest < argc)
        command_usage_error(command, "unexpected argument '%s'; only one process ID may follow", argv[rest]);
    return scope;
}

bool survey_has_process(const struct survey *survey, pid_t pid)
{
    if (survey->count)
        return true;
    if (survey->other_users)
        return complain("process %d belongs to another user; run this as that user", pid);
    if (kill(pid, 0) < 0 && errno == ESRCH)
        return complain("there is no process %d", pid);
    return complain("process %d has no uroce device open in this %s; 'uroce stat' lists those that have", pid,
                    lab_view() ? "lab" : "network namespace");
}

static void *resize(void *array, size_t count, size_t size)
{
    array = reallocarray(array, MAX(count, 1), size);
    if (array)
        return array;
    complain("out of memory");
    exit(EXIT_FAILURE);
}

/* The name may hold anything, parentheses and line breaks included. */
static void read_name_and_state(struct surveyed_process *process)
{
    char *path = format_text("/proc/%d/stat", process->pid), line[128] = "";
    FILE *file = fopen(path, "re");

    free(path);
    if (!file)
        return;
    line[fread(line, 1, sizeof line - 1, file)] = '\0';
    fclose(file);
    const char *start = strchr(line, '('), *end = strrchr(line, ')');
    if (!start || !end)
        return;
    text_escape(process->name, sizeof process->name, start + 1, (size_t)(end - start - 1));
    if (end[2] == 'T' || end[2] == 't')
        process->status = PROCESS_STOPPED;
}

/* False if nobody listens there any more. */
static bool add_process(struct survey *survey, struct survey_scope scope, unsigned host, const struct listener *socket)
{
    struct surveyed_process process = {.host = host, .socket = *socket, .name = "?"};
    struct ucred owner;

    process.fd = host_connect_to_process(host, socket, &owner);
    int error = process.fd < 0 ? errno : 0;
    if (error == ECONNREFUSED || (scope.pid && owner.pid != scope.pid)) {
        descriptor_close(process.fd);
        return error != ECONNREFUSED;
    }
    if (error == EACCES) {
        survey->other_users++;
        survey->other_users_pid = owner.pid;
        return true;
    }
    process.pid = owner.pid;
    process.status = error ? PROCESS_SILENT : PROCESS_ASKED;
    read_name_and_state(&process);
    survey->processes = resize(survey->processes, round_up_power_of_two(survey->count + 1), sizeof process);
    survey->processes[survey->count++] = process;
    return true;
}

static int compare_processes(const void *a, const void *b)
{
    const struct surveyed_process *left = a, *right = b;
    return (int)left->host - (int)right->host ?: left->pid - right->pid;
}

/* Returns 0, an errno, or ESTALE if a socket had gone before it could be reached. */
static int add_host(struct survey *survey, struct survey_scope scope, unsigned host)
{
    struct listeners listeners;

    int error = host_find_processes(host, &listeners);
    if (error)
        return error;
    for (size_t i = 0; i < listeners.count; i++) {
        bool is_wanted = !scope.port || listeners.items[i].port == scope.port;
        if (is_wanted && !add_process(survey, scope, host, &listeners.items[i]))
            error = ESTALE;
    }
    free(listeners.items);
    return error;
}

static int add_processes(struct survey *survey, struct survey_scope scope)
{
    int error = 0;

    if (!lab_view())
        return add_host(survey, scope, 0);
    for (unsigned host = 1; host <= lab_view()->hosts; host++)
        error = add_host(survey, scope, host) ?: error;
    return error;
}

bool survey_find(struct survey *survey, struct survey_scope scope)
{
    struct rlimit limit;

    /* Each process takes a descriptor. */
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    *survey = (struct survey){0};
    int error = add_processes(survey, scope);
    /* The process may only have changed its socket's name. */
    if (error == ESTALE) {
        survey_free(survey);
        error = add_processes(survey, scope);
    }
    if (error && error != ESTALE)
        return complain("cannot read /proc/net/unix: %s; mount /proc", strerror(error));
    if (survey->count)
        qsort(survey->processes, survey->count, sizeof *survey->processes, compare_processes);
    return true;
}

static bool send_request(struct surveyed_process *process, struct inspection_request *request)
{
    request->version = INSPECTION_VERSION;
    if (local_send(process->fd, request, offsetof(struct inspection_request, text) + strlen(request->text), -1) == 0)
        return true;
    process->status = PROCESS_GONE;
    return false;
}

static bool receive_reply(struct surveyed_process *process, struct inspection_reply *reply)
{
    memset(reply, 0, sizeof *reply);
    if (local_receive(process->fd, reply, sizeof *reply, NULL) <= 0)
        process->status = PROCESS_GONE;
    else if (reply->version != INSPECTION_VERSION)
        process->status = PROCESS_OTHER_VERSION;
    reply->refusal[sizeof reply->refusal - 1] = '\0';
    return process->status == PROCESS_ASKED;
}

static void take_process_report(struct surveyed_process *process, const struct process_report *received)
{
    struct process_report *report = &process->report;

    *report = *received;
    report->device_count = MIN(report->device_count, MAX_DEVICES);
    report->faults[sizeof report->faults - 1] = '\0';
    for (struct device_report *device = report->devices; device < report->devices + MAX_DEVICES; device++) {
        device->name[sizeof device->name - 1] = device->netdev[sizeof device->netdev - 1] = '\0';
        for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
            process->counters[counter] += device->counters[counter];
    }
    process->time = clock_now();
}

bool survey_ask(struct surveyed_process *process, struct inspection_request *request, struct inspection_reply *reply)
{
    if (process->status != PROCESS_ASKED || !send_request(process, request))
        return false;
    if (poll(&(struct pollfd){.fd = process->fd, .events = POLLIN}, 1, REQUEST_TIMEOUT_MS) <= 0)
        process->status = PROCESS_SILENT;
    else if (receive_reply(process, reply))
        take_process_report(process, &reply->process);
    return process->status == PROCESS_ASKED;
}

static void take_reply(struct surveyed_process *process)
{
    static struct inspection_reply reply;

    if (!receive_reply(process, &reply))
        return;
    bool is_first = !process->time;
    if (is_first)
        take_process_report(process, &reply.process);
    size_t count = is_first ? 0 : MIN(reply.count, QPS_PER_REPLY);
    process->qps = resize(process->qps, round_up_power_of_two(process->qp_count + count), sizeof *process->qps);
    for (size_t i = 0; i < count; i++)
        process->qps[process->qp_count++] = (struct surveyed_qp){.report = reply.qps[i]};
    if (!is_first && (count < QPS_PER_REPLY || process->qp_count >= QP_NUMBERS))
        process->status = PROCESS_ANSWERED;
    else
        send_request(process, &(struct inspection_request){.question = INSPECT_QPS, .number = reply.next});
}

static void collect(struct survey *survey)
{
    struct pollfd *fds = resize(NULL, survey->count, sizeof *fds);

    for (bool waiting = true; waiting;) {
        waiting = false;
        for (size_t i = 0; i < survey->count; i++) {
            bool asked = survey->processes[i].status == PROCESS_ASKED;
            fds[i] = (struct pollfd){.fd = asked ? survey->processes[i].fd : -1, .events = POLLIN};
            waiting |= asked;
        }
        waiting = waiting && poll(fds, survey->count, SURVEY_TIMEOUT_MS) != 0;
        for (size_t i = 0; i < survey->count; i++)
            if (fds[i].revents)
                take_reply(&survey->processes[i]);
    }
    free(fds);
}

static int compare_qps(const void *number, const void *qp)
{
    return (int)*(const uint32_t *)number - (int)((const struct surveyed_qp *)qp)->report.number;
}

static const struct surveyed_qp *find_qp(const struct surveyed_process *process, uint32_t number)
{
    return process->qp_count ? bsearch(&number, process->qps, process->qp_count, sizeof *process->qps, compare_qps)
                             : NULL;
}

static double rate_of(const uint64_t *now, const uint64_t *before, enum counter counter, uint64_t interval)
{
    return now[counter] < before[counter] ? 0 : (double)(now[counter] - before[counter]) * 1e9 / (double)interval;
}

static struct rates rates_of(const uint64_t *now, const uint64_t *before, uint64_t interval)
{
    return (struct rates){rate_of(now, before, COUNTER_SENT_BYTES, interval),
                          rate_of(now, before, COUNTER_RECEIVED_BYTES, interval)};
}

static void work_out_rates(struct surveyed_process *process, const struct surveyed_process *earlier)
{
    static const uint64_t nothing[COUNTER_COUNT];
    uint64_t interval = MAX(process->time - earlier->time, 1);

    process->rates = rates_of(process->counters, earlier->counters, interval);
    for (struct surveyed_qp *qp = process->qps; qp < process->qps + process->qp_count; qp++) {
        const struct surveyed_qp *before = find_qp(earlier, qp->report.number);
        qp->rates = rates_of(qp->report.counters, before ? before->report.counters : nothing, interval);
    }
}

/* The host at the other end of a connected QP, or -1 if the survey does not reach it. */
static int host_of_peer(const struct surveyed_process *process, const struct qp_report *qp)
{
    unsigned host, rail;

    if (qp->peer_is_local)
        return (int)process->host;
    return process->host && lab_locate(&qp->peer_address, &host, &rail) ? (int)host : -1;
}

static void find_peers(struct surveyed_process *process, const struct survey *survey)
{
    /* One more than the position in the survey. It is all zero between calls. */
    static uint32_t by_slot[LAB_MAX_HOSTS + 1][UINT8_MAX + 1];

    for (size_t i = 0; i < survey->count; i++)
        if (survey->processes[i].socket.port == process->socket.port)
            by_slot[survey->processes[i].host][survey->processes[i].report.slot] = (uint32_t)i + 1;
    for (struct surveyed_qp *qp = process->qps; qp < process->qps + process->qp_count; qp++) {
        int host = qp->report.connected ? host_of_peer(process, &qp->report) : -1;
        uint32_t position = host < 0 ? 0 : by_slot[host][qpn_slot(qp->report.peer_number)];
        if (position && find_qp(&survey->processes[position - 1], qp->report.peer_number))
            qp->peer_pid = survey->processes[position - 1].pid;
    }
    for (size_t i = 0; i < survey->count; i++)
        by_slot[survey->processes[i].host][survey->processes[i].report.slot] = 0;
}

/* Hangs up, and leaves out those that ended meanwhile. */
static void finish(struct survey *survey)
{
    size_t kept = 0;

    for (size_t i = 0; i < survey->count; i++) {
        struct surveyed_process *process = &survey->processes[i];
        descriptor_close(process->fd);
        process->fd = -1;
        /* One that is short of descriptors hangs up too, but still listens. */
        int again =
            process->status == PROCESS_GONE ? host_connect_to_process(process->host, &process->socket, NULL) : -1;
        descriptor_close(again);
        if (process->status == PROCESS_ASKED || again >= 0)
            process->status = PROCESS_SILENT;
        if (process->status != PROCESS_ANSWERED)
            process->qp_count = 0;
        if (process->status == PROCESS_GONE)
            free(process->qps);
        else
            survey->processes[kept++] = *process;
    }
    survey->count = kept;
}

/* A socket's name may change, or pass to another process, so it counts only where there is no ID. */
static bool is_same_process(const struct surveyed_process *a, const struct surveyed_process *b)
{
    if (a->pid || b->pid)
        return a->pid == b->pid;
    return a->socket.port == b->socket.port && strcmp(a->socket.name, b->socket.name) == 0;
}

bool survey_take(struct survey *survey, struct survey_scope scope, const struct survey *earlier)
{
    if (!survey_find(survey, scope))
        return false;
    for (size_t i = 0; i < survey->count; i++)
        if (survey->processes[i].status == PROCESS_ASKED)
            send_request(&survey->processes[i], &(struct inspection_request){.question = INSPECT_PROCESS});
    collect(survey);
    finish(survey);
    for (size_t i = 0; i < survey->count; i++) {
        struct surveyed_process *process = &survey->processes[i];
        if (process->status != PROCESS_ANSWERED)
            continue;
        find_peers(process, survey);
        for (size_t j = 0; j < earlier->count; j++)
            if (earlier->processes[j].status == PROCESS_ANSWERED && is_same_process(&earlier->processes[j], process))
                work_out_rates(process, &earlier->processes[j]);
    }
    return true;
}

void survey_free(struct survey *survey)
{
    for (size_t i = 0; i < survey->count; i++) {
        descriptor_close(survey->processes[i].fd);
        free(survey->processes[i].qps);
    }
    free(survey->processes);
    *survey = (struct survey){0};
}
