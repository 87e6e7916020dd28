#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "cli/command.h"
#include "cli/lab/link_faults.h"
#include "cli/monitor/survey.h"
#include "cli/spec.h"
#include "cli/trace/text.h"
#include "wire/packet.h"

extern const struct command fault_command;

static bool is_word(const char *word, const char *wanted)
{
    return word && strcasecmp(word, wanted) == 0;
}

static void parse_port(struct inspection_request *request, char **words)
{
    if (!is_word(words[0], "down") && !is_word(words[0], "up"))
        command_usage_error(&fault_command, "expected 'down' or 'up' after 'port'");
    if (words[1] && words[2])
        command_usage_error(&fault_command, "unexpected argument '%s'", words[2]);
    request->question = is_word(words[0], "down") ? INSPECT_PORT_DOWN : INSPECT_PORT_UP;
    snprintf(request->text, sizeof request->text, "%s", words[1] ?: "");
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
static bool parse_spec(struct inspection_request *request, char **words)
{
    char *text = format_text("%s", *words);

    while (*++words) {
        char *longer = format_text("%s %s", text, *words);
        free(text);
        text = longer;
    }
    bool valid = spec_check("bad spec", text, &(struct fault_spec){0});
    request->question = INSPECT_SET_FAULTS;
    snprintf(request->text, sizeof request->text, "%s", text);
    free(text);
    return valid;
}

static bool parse_request(struct inspection_request *request, char **words)
{
    if (is_word(words[0], "port"))
        parse_port(request, words + 1);
    else if (is_word(words[0], "down") || is_word(words[0], "up"))
        parse_port(request, words);
    else if (is_word(words[0], "fail"))
        parse_fail(request, words + 1);
    else if (words[0])
        return parse_spec(request, words);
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
        printf("%s: port %s\n", text_escape(text, sizeof text, device->name, strlen(device->name)), port_state(device));
    }
}

static bool carry_out(struct surveyed_process *process, struct inspection_request *request)
{
    static struct inspection_reply reply;
    char refusal[TEXT_SIZE];

    if (!survey_ask(process, request, &reply))
        return complain("nothing was changed: process %d is %s", process->pid, process_status_name(process->status));
    if (reply.refusal[0])
        return complain("process %d: %s", process->pid,
                        text_escape(refusal, sizeof refusal, reply.refusal, strlen(reply.refusal)));
    print_outcome(&process->report, request->question, reply.count);
    return true;
}

static int fault(int argc, char **argv)
{
    struct inspection_request request = {.question = INSPECT_PROCESS};
    struct survey survey;

    command_next_option(&fault_command, argc, argv);
    if (lab_fault_is_meant(argv + optind))
        return lab_fault(argv + optind);
    pid_t pid = optind < argc ? survey_parse_pid(argv[optind]) : 0;
    if (!pid)
        command_usage_error(&fault_command, "name a process by its ID, which 'uroce stat' shows");
    if (!parse_request(&request, argv + optind + 1))
        return EXIT_USAGE;
    bool done = survey_find(&survey, (struct survey_scope){.pid = pid}) && survey_has_process(&survey, pid) &&
                carry_out(&survey.processes[0], &request);
    survey_free(&survey);
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command fault_command = {
    .name = "fault",
    .arguments = "PID [SPEC | off | port down|up [DEVICE] | fail QP|all]",
    .summary = "Change the faults of a running process",
    .help = "\n  uroce fault PID                  show its faults and ports\n"
            "  uroce fault PID drop=1%,dup=1%   replace its faults\n"
            "  uroce fault PID off              clear them\n"
            "  uroce fault PID port down        take its ports down, until 'port up'\n"
            "  uroce fault PID fail 0x01a2b3    put a QP in the error state\n\n"
            "A SPEC, here and for --fault, is a list with commas of:\n"
            "  drop, reorder, dup, corrupt, ecn, rnr, access   each with a share, as in drop=0.5%\n"
            "  delay=2ms, jitter=1ms, rate=100Mbit, seed=7\n"
            "Conditions aim a fault, as in drop:opcode=ack:nth=3. They are:\n"
            "  nth=5, nth=5-9, every=10, opcode=write, qp=0x01a2b3, qp=#2 (the second QP made)\n" LAB_FAULT_HELP,
    .settings = "group",
    .main = fault,
};
