#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "cli/command.h"
#include "cli/lab/link_faults.h"
#include "cli/monitor/survey.h"
#include "cli/spec.h"
#include "cli/trace/text.h"
#include "link/fault/fault.h"
#include "link/fault/host.h"

extern const struct command fault_command;

static bool is_word(const char *word, const char *wanted)
{
    return word && strcasecmp(word, wanted) == 0;
}

static void parse_device(struct inspection_request *request, enum inspection_question question, char **words)
{
    if (words[0] && words[1])
        command_usage_error(&fault_command, "unexpected argument '%s'", words[1]);
    /* An empty name, as from an unset variable, must not stand for all. */
    if (words[0] && !words[0][0])
        command_usage_error(&fault_command, "the device's name is empty");
    request->question = question;
    snprintf(request->text, sizeof request->text, "%s", words[0] ?: "");
}

static void parse_port(struct inspection_request *request, char **words)
{
    if (!is_word(words[0], "down") && !is_word(words[0], "up"))
        command_usage_error(&fault_command, "expected 'down' or 'up' after 'port'");
    parse_device(request, is_word(words[0], "down") ? INSPECT_PORT_DOWN : INSPECT_PORT_UP, words + 1);
}

static void parse_fail(struct inspection_request *request, char **words)
{
    if (is_word(words[0], "qp"))
        words++;
    request->question = INSPECT_FAIL_QP;
    if (words[0] && words[1])
        command_usage_error(&fault_command, "unexpected argument '%s'", words[1]);
    if (is_word(words[0], "all"))
        return;
    const char *text = words[0] ?: "";
    char *end;
    unsigned long number = strtoul(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    if (*end || number == 0 || number > QPN_MASK)
        command_usage_error(&fault_command, "expected 'all' after 'fail', or a QP number such as 0x01a2b3");
    request->number = (uint32_t)number;
}

/* The shell has split a spec that had blanks in it. */
static bool parse_spec(struct inspection_request *request, struct fault_spec *spec, char **words)
{
    char *text = format_text("%s", *words);

    while (*++words) {
        char *longer = format_text("%s %s", text, *words);
        free(text);
        text = longer;
    }
    bool valid = spec_check("bad spec", text, spec);
    request->question = INSPECT_SET_FAULTS;
    snprintf(request->text, sizeof request->text, "%s", text);
    free(text);
    return valid;
}

static bool parse_request(struct inspection_request *request, struct fault_spec *spec, char **words)
{
    if (is_word(words[0], "port"))
        parse_port(request, words + 1);
    else if (is_word(words[0], "down") || is_word(words[0], "up"))
        parse_port(request, words);
    else if (is_word(words[0], "fail"))
        parse_fail(request, words + 1);
    else if (is_word(words[0], "fatal"))
        parse_device(request, INSPECT_FAIL_DEVICE, words + 1);
    else if (is_word(words[0], "remove"))
        parse_device(request, INSPECT_REMOVE_DEVICE, words + 1);
    else if (is_word(words[0], "add"))
        parse_device(request, INSPECT_ADD_DEVICE, words + 1);
    else if (words[0])
        return parse_spec(request, spec, words);
    return true;
}

static const char *port_state(const struct device_report *device)
{
    if (device->forced_down)
        return "down";
    return device->down ? "down, as its interface is" : "up";
}

static void print_outcome(const struct process_report *report, enum inspection_question question, uint32_t count)
{
    static char text[4 * sizeof report->faults];

    if (question == INSPECT_FAIL_QP)
        printf("failed %s\n", text_count(count, "QP").text);
    if (question == INSPECT_PROCESS || question == INSPECT_SET_FAULTS)
        printf("faults: %s\n",
               report->faults[0] ? text_escape(text, sizeof text, report->faults, strlen(report->faults)) : "off");
    if (question == INSPECT_FAIL_QP || question == INSPECT_SET_FAULTS)
        return;
    for (unsigned i = 0; i < report->device_count; i++) {
        const struct device_report *device = &report->devices[i];
        text_escape(text, sizeof text, device->name, strlen(device->name));
        if (device->removed)
            printf("%s: removed\n", text);
        else
            printf("%s: %sport %s\n", text, device->failed ? "failed, " : "", port_state(device));
    }
}

static bool has_device(const struct process_report *report, const struct fault_target *target)
{
    for (const struct device_report *device = report->devices; device < report->devices + report->device_count;
         device++)
        if (fault_device_fits(target, &(struct fault_subject){.device = device->name, .interface = device->netdev}))
            return true;
    return !target->device[0];
}

/* The process would look the hosts up too, but a slow name server would then keep it from answering in time. */
static bool check_targets(const struct surveyed_process *process, struct fault_spec *spec)
{
    const struct fault_target *target;
    struct fault_error error;

    if (!fault_spec_resolve(spec, &error))
        return complain("%s", error.text);
    for (unsigned i = 0; (target = fault_spec_target(spec, i)); i++)
        if (!has_device(&process->report, target))
            return complain("process %d has no device %s; 'uroce stat' lists its devices", process->pid,
                            target->device);
    return true;
}

static bool complain_of_silence(const struct surveyed_process *process)
{
    return complain("nothing was changed: process %d is %s", process->pid, process_status_name(process->status));
}

static bool carry_out(struct surveyed_process *process, struct inspection_request *request, struct fault_spec *spec)
{
    static struct inspection_reply reply;
    char refusal[TEXT_SIZE];

    if (!survey_ask(process, &(struct inspection_request){.question = INSPECT_PROCESS}, &reply))
        return complain_of_silence(process);
    if (request->question == INSPECT_SET_FAULTS && !check_targets(process, spec))
        return false;
    if (request->question != INSPECT_PROCESS && !survey_ask(process, request, &reply)) {
        if (process->status != PROCESS_GONE)
            return complain_of_silence(process);
        /* It was there a moment ago, and many programs exit on their first error, before the answer has left. */
        printf("process %d has ended\n", process->pid);
        return true;
    }
    if (reply.refusal[0])
        return complain("process %d: %s", process->pid,
                        text_escape(refusal, sizeof refusal, reply.refusal, strlen(reply.refusal)));
    if (request->question >= INSPECT_FAIL_DEVICE && !reply.count)
        return complain("nothing was changed: process %d runs an older uroce", process->pid);
    print_outcome(&process->report, request->question, reply.count);
    return true;
}

static int list_verbs(void)
{
    for (const struct verb_info *verb = verb_table; verb < verb_table + VERB_COUNT; verb++) {
        printf("%-26s %s", verb->name, strerrorname_np(verb->error));
        if (verb->variants)
            printf("%*s also %s", (int)(sizeof "EADDRINUSE" - strlen(strerrorname_np(verb->error))), "",
                   verb->variants);
        putchar('\n');
    }
    return EXIT_SUCCESS;
}

static int fault(int argc, char **argv)
{
    struct inspection_request request = {.question = INSPECT_PROCESS};
    static struct fault_spec spec;
    struct survey survey;

    command_next_option(&fault_command, argc, argv);
    if (is_word(argv[optind], "verbs") && !argv[optind + 1])
        return list_verbs();
    if (lab_fault_is_meant(argv + optind))
        return lab_fault(argv + optind);
    pid_t pid = optind < argc ? survey_parse_pid(argv[optind]) : 0;
    if (!pid)
        command_usage_error(&fault_command, "name a process by its ID, which 'uroce stat' shows");
    if (!parse_request(&request, &spec, argv + optind + 1))
        return EXIT_USAGE;
    bool done = survey_find(&survey, (struct survey_scope){.pid = pid}) && survey_has_process(&survey, pid) &&
                carry_out(&survey.processes[0], &request, &spec);
    survey_free(&survey);
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command fault_command = {
    .name = "fault",
    .arguments = "PID [SPEC | off | port down|up [DEVICE] | fail QP|all | fatal|remove|add [DEVICE]]",
    .summary = "Change the faults of a running process",
    .help = "\n  uroce fault PID                  show its faults and ports\n"
            "  uroce fault PID drop=1%,dup=1%   replace its faults\n"
            "  uroce fault PID off              clear them\n"
            "  uroce fault PID port down        take its ports down, until 'port up'\n"
            "  uroce fault PID fail 0x01a2b3    put a QP in the error state\n"
            "  uroce fault PID fatal            fail its devices, and flush their work\n"
            "  uroce fault PID remove           unload their driver, until 'add'\n"
            "  uroce fault verbs                list the calls that can be made to fail\n\n"
            "A SPEC, here and for --fault, is a list with commas of:\n"
            "  drop, reorder, dup, corrupt, ecn, rnr, access   each with a share, as in drop=0.5%\n"
            "  delay=2ms, jitter=1ms, rate=100Mbit, seed=7\n"
            "  fail:verb=reg_mr, fail=1%:verb=post_send:errno=EINVAL   a call fails\n"
            "  status=retry_exc_err, status=loc_len_err:opcode=recv    a request ends in error\n"
            "Conditions aim a fault, as in drop:opcode=ack:nth=3. They are:\n"
            "  nth=5, nth=5-9, every=10, opcode=write, qp=0x01a2b3, qp=#2 (the second QP made),\n"
            "  device=uroce1, peer=10.0.0.2\n" LAB_FAULT_HELP,
    .settings = "group",
    .main = fault,
};
