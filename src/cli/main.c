#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "cli/command.h"

extern const struct command run_command;
extern const struct command env_command;
extern const struct command lab_command;
extern const struct command on_command;
extern const struct command demo_command;
extern const struct command stat_command;
extern const struct command top_command;
extern const struct command fault_command;
extern const struct command trace_command;
extern const struct command doctor_command;
extern const struct command transfer_command;
extern const struct command connect_command;
extern const struct command broker_command;
extern const struct command lab_exec_command;
extern const struct command lab_ssh_command;
extern const struct command lab_sysfs_command;

/* clang-format off */
static const struct command *const commands[] = {
    &run_command,
    &env_command,
    &lab_command,
    &on_command,
    &demo_command,
    &stat_command,
    &top_command,
    &fault_command,
    &trace_command,
    &doctor_command,
    &transfer_command,
    &connect_command,
    &broker_command,
    &lab_exec_command,
    &lab_ssh_command,
    &lab_sysfs_command,
};
/* clang-format on */

static void print_usage(FILE *out)
{
    fputs("Usage: uroce COMMAND [OPTIONS]\n"
          "A software RDMA adapter for unmodified libibverbs and librdmacm programs.\n\n",
          out);
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        if (commands[i]->summary)
            fprintf(out, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\nTry 'uroce demo' or 'uroce run ibv_devinfo'. 'uroce COMMAND --help' lists a command's options,\n"
          "and 'uroce --version' prints the version.\n",
          out);
}

static int dispatch(int argc, char **argv)
{
    const char *word = argv[0];
    if (strcmp(word, "help") == 0 && argc > 1)
        return dispatch(2, (char *[]){argv[1], "--help", NULL});
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(word, "--version") == 0 || strcmp(word, "-V") == 0) {
        puts("uroce " UROCE_VERSION);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        if (strcmp(word, commands[i]->name) == 0)
            return commands[i]->main(argc, argv);

    if (word[0] == '-')
        complain("'%s' is not a command; options follow the command, and 'uroce --help' lists those", word);
    else
        complain("'%s' is not a command; see 'uroce --help', or start a program with 'uroce run %s'", word, word);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) == 0)
        return status;
    complain("cannot write to standard output: %m");
    return EXIT_FAILURE;
}
