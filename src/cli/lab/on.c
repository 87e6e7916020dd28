/* `uroce on`, the lab's ssh, and the last step of starting a command on a host. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/job.h"
#include "cli/lab/names.h"
#include "cli/lab/protocol.h"
#include "cli/reserve.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_SSH_FAILED = 255 };

extern const struct command on_command;

static int on(int argc, char **argv)
{
    command_next_option(&on_command, argc, argv);
    const struct lab_state *state = lab_view_for("'uroce on'");
    char **command = argv + optind + 1;

    if (optind < argc && *command && strcmp(*command, "--") == 0)
        command++;
    if (optind == argc || !*command)
        command_usage_error(&on_command, "name a host and a command, as in 'uroce on host2 hostname'");
    unsigned host = lab_find_host(state, argv[optind]);
    if (!host)
        return EXIT_USAGE;
    job_exit(job_request(lab_connect(), host, command, 0));
}

const struct command on_command = {
    .name = "on",
    .arguments = "HOST [--] COMMAND [ARGS...]",
    .summary = "Inside a lab, run a command on a host",
    .help = "The command has the caller's input, output, folder and environment, and gets its signals.\n",
    .takes_program = true,
    .main = on,
};

/* OpenSSH's options. They may follow the host too. */
static void skip_ssh_options(int argc, char **argv, bool *in_background)
{
    static const char options[] = "+46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:";

    for (int option; (option = getopt(argc, argv, options)) != -1;) {
        if (option == '?')
            exit(EXIT_SSH_FAILED);
        if (option == 'n' || option == 'f')
            dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        *in_background |= option == 'f';
    }
}

static int ssh(int argc, char **argv)
{
    const struct lab_state *state = lab_view_for("this ssh");
    bool in_background = false;

    skip_ssh_options(argc, argv, &in_background);
    const char *target = optind < argc ? argv[optind++] : "";
    unsigned host = lab_find_host(state, strchr(target, '@') ? strrchr(target, '@') + 1 : target);
    if (!host)
        return EXIT_SSH_FAILED;
    skip_ssh_options(argc, argv, &in_background);

    char *script = NULL;
    for (char **word = argv + optind; *word; word++) {
        char *longer = format_text("%s %s", script ?: "", *word);
        free(script);
        script = longer;
    }
    if (in_background && fork() > 0)
        _exit(EXIT_SUCCESS);
    job_exit(job_request(lab_connect(), host, (char *[]){"/bin/sh", script ? "-c" : NULL, script, NULL}, 0));
}

const struct command lab_ssh_command = {.name = "lab-ssh", .arguments = "", .main = ssh};

/* The broker starts from here, where the settings are the command's and no capability is left. */
static int execute(int argc, char **argv)
{
    if (argc < 2 || !reserve_broker(argv))
        return EXIT_LAB_FAILED;
    execvp(argv[1], argv + 1);
    bool is_missing = errno == ENOENT;
    complain("cannot run %s on host%u: %s", argv[1], lab_own_host(),
             is_missing ? "command not found" : strerror(errno));
    return is_missing ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

const struct command lab_exec_command = {.name = "lab-exec", .arguments = "", .main = execute};
