#include "cli/command.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "fabric/trust.h"
#include "os/settings.h"

enum { FIRST_SHARED_OPTION = 0x100, MAX_OPTIONS = 48 };

static const struct shared_option {
    const char *name;
    int has_argument;
    const char *argument, *help;
} shared_options[] = {
    {"netdev", required_argument, " IF", "use this interface instead of lo; repeat for more, or give auto or all"},
    {"devices", required_argument, " N", "N devices on loopback, at 127.0.0.1, 127.0.0.2, ..."},
    {"name", required_argument, " PREFIX", "call the devices PREFIX0, PREFIX1, ... (uroce)"},
    {"wire", optional_argument, "", "always send UDP, even to a peer on this host"},
    {"port", required_argument, " N", "UDP port (4791); another number is a separate fabric"},
    {"group", required_argument, " GROUP", "share the fabric with the members of this Unix group, and trust them"},
    {"link", required_argument, " roce|ib|opa", "the link layer that programs see (roce)"},
    {"adapter", required_argument, " MODEL", "imitate connectx, e810, thor or rxe; portable is the least of them all"},
    {"extensions", required_argument, " on|off", "negotiate protocol extensions with uroce peers (on)"},
    {"quirks", required_argument, " on|off", "work around what UCX, libfabric and Open MPI assume (on)"},
    {"fault", required_argument, " SPEC", "inject faults"},
    {"pcap", required_argument, " FILE", "capture packets into this file"},
    {"check", optional_argument, "[=strict]", "report misuse of the verbs API"},
    {"check-skip", required_argument, " KINDS", "leave these kinds of finding out"},
    {"check-suppress", required_argument, " FILE", "leave out the findings that this file lists"},
    {"check-report", required_argument, " FILE", "collect every process's findings in this file, as JSON lines"},
    {"log", required_argument, " LEVEL", "off, error, warn (the default), info, debug or trace"},
};

static char *format_list(const char *format, va_list arguments)
{
    char *text;
    if (vasprintf(&text, format, arguments) >= 0)
        return text;
    perror("uroce");
    exit(EXIT_FAILURE);
}

char *format_text(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = format_list(format, arguments);
    va_end(arguments);
    return text;
}

bool complain(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = format_list(format, arguments);
    va_end(arguments);
    fprintf(stderr, "uroce: %s\n", text);
    free(text);
    return false;
}

void require(bool condition, const char *action)
{
    if (condition)
        return;
    complain("cannot %s: %m", action);
    exit(EXIT_FAILURE);
}

void command_usage_error(const struct command *command, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = format_list(format, arguments);
    va_end(arguments);
    complain("%s; see 'uroce %s --help'", text, command->name);
    free(text);
    exit(EXIT_USAGE);
}

static bool takes(const struct command *command, const char *option)
{
    return command->settings && strstr(command->settings, option);
}

static _Noreturn void print_help(const struct command *command)
{
    printf("Usage: uroce %s %s\n%s.\n\n", command->name, command->arguments, command->summary ?: "For uroce's own use");
    for (const struct shared_option *option = shared_options; option < shared_options + ARRAY_SIZE(shared_options);
         option++)
        if (takes(command, option->name))
            printf("  --%s%-*s %s\n", option->name, 19 - (int)strlen(option->name), option->argument, option->help);
    fputs(command->help ?: "", stdout);
    exit(EXIT_SUCCESS);
}

/* Scripts may use these abbreviations, which were unambiguous until a later option began the same way. */
static const struct {
    const char *text, *option;
} abbreviations[] = {{"n", "netdev"},  {"c", "check"},    {"ch", "check"},
                     {"che", "check"}, {"chec", "check"}, {"g", "github"}};

static struct option *add_abbreviations(const struct option *first, struct option *end)
{
    struct option *out = end;

    for (const struct option *option = first; option < end; option++)
        for (size_t i = 0; i < ARRAY_SIZE(abbreviations); i++)
            if (strcmp(abbreviations[i].option, option->name) == 0)
                *out++ = (struct option){abbreviations[i].text, option->has_arg, NULL, option->val};
    return out;
}

static void list_options(const struct command *command, struct option *options)
{
    struct option *out = options;

    for (const struct option *own = command->options; own && own->name; own++)
        *out++ = *own;
    for (int i = 0; i < (int)ARRAY_SIZE(shared_options); i++)
        if (takes(command, shared_options[i].name))
            *out++ =
                (struct option){shared_options[i].name, shared_options[i].has_argument, NULL, FIRST_SHARED_OPTION + i};
    out = add_abbreviations(options, out);
    *out++ = (struct option){"help", no_argument, NULL, 'h'};
    *out = (struct option){0};
}

static void set_shared_option(const char *name, const char *argument)
{
    static bool netdev_given, devices_given, fault_given;
    const struct setting *setting = setting_of_option(name);

    /* The first --netdev replaces an inherited list, and later ones add to it. */
    bool netdev = strcmp(name, "netdev") == 0;
    char *value = netdev && netdev_given ? format_text("%s,%s", getenv(setting->variable), argument)
                                         : format_text("%s", argument ?: "on");
    netdev_given |= netdev;

    bool fault = strcmp(name, "fault") == 0;
    if (fault && fault_given)
        complain("warning: --fault '%s' replaces --fault '%s'; to have both, join them with a comma", value,
                 getenv(setting->variable));
    fault_given |= fault;

    static struct settings tried;
    char option[32];
    snprintf(option, sizeof option, "--%s", name);
    if (!setting_apply(setting, option, value, &tried)) {
        complain("%s", tried.error);
        exit(EXIT_USAGE);
    }
    setenv(setting->variable, value, true);
    /* Each of these two excludes the other, and an option overrides what was inherited. */
    devices_given |= strcmp(name, "devices") == 0;
    if (netdev_given != devices_given)
        unsetenv(netdev_given ? "UROCE_DEVICES" : "UROCE_NETDEV");
    free(value);
}

static void check_settings(const struct command *command)
{
    const char *problem = settings()->error[0] ? settings()->error : NULL;

    /* The broker and `uroce stat` must go on working when a link has taken the default route with it. */
    if (settings()->error_is_of_interfaces && !takes(command, "netdev"))
        problem = NULL;
    if (!problem && takes(command, "group"))
        problem = trust_problem();
    if (!problem)
        return;
    complain("%s", problem);
    exit(EXIT_USAGE);
}

int command_next_option(const struct command *command, int argc, char **argv)
{
    struct option options[MAX_OPTIONS];
    list_options(command, options);
    for (;;) {
        int found = getopt_long(argc, argv, command->takes_program ? "+:h" : ":h", options, NULL);
        if (found == 'h')
            print_help(command);
        if (found == ':')
            command_usage_error(command, "%s needs a value", argv[optind - 1]);
        if (found == '?' && optopt && strncmp(argv[optind - 1], "--", 2) != 0)
            command_usage_error(command, "unknown option '-%c'", optopt);
        if (found == '?')
            command_usage_error(command, "unknown option '%s'", argv[optind - 1]);
        if (found == -1)
            check_settings(command);
        if (found < FIRST_SHARED_OPTION)
            return found;
        set_shared_option(shared_options[found - FIRST_SHARED_OPTION].name, optarg);
    }
}

void command_parse_settings(const struct command *command, int argc, char **argv)
{
    command_next_option(command, argc, argv);
    if (optind < argc)
        command_usage_error(command, "unexpected argument '%s'", argv[optind]);
}
