/* A subcommand. Each lives in a file of its own and is listed in main.c. */
#pragma once

#include <getopt.h>
#include <stdbool.h>

enum { EXIT_USAGE = 2 };

struct command {
    const char *name;
    const char *arguments;              /* for the usage line */
    const char *summary;                /* NULL hides the command */
    const char *help;                   /* lines that describe `options`, and anything else; may be NULL */
    const struct option *options;       /* its own, with letters as values and a zeroed end; may be NULL */
    const char *settings;               /* the shared options that it takes, such as "port log"; may be NULL */
    bool takes_program;                 /* options end at the first argument that is not one */
    int (*main)(int argc, char **argv); /* argv[0] is the command's name */
};

/* All but the choice of interfaces, which a lab makes. */
#define HOST_SETTINGS                                                                                                  \
    "name wire port group link adapter extensions quirks fault pcap check check-skip check-suppress check-report log"
#define ALL_SETTINGS "netdev devices " HOST_SETTINGS

/*
 * As getopt_long, for the command's own options: returns the next one's value, or -1 with `optind` at the first other
 * argument. A shared option goes into the environment, so settings() may be called only after the -1. Exits after
 * --help, and after a bad option or variable.
 */
int command_next_option(const struct command *command, int argc, char **argv);

/* For a command with no options or arguments of its own. */
void command_parse_settings(const struct command *command, int argc, char **argv);

/* Prints the cause and where to find help, and exits with EXIT_USAGE. */
_Noreturn void command_usage_error(const struct command *command, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Prints "uroce: MESSAGE\n" on standard error, whatever the log level. Returns false. */
bool complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Unless `condition` holds, prints "cannot ACTION" with errno's text, and exits. */
void require(bool condition, const char *action);

/* As asprintf, but returns the text and exits if memory runs out. */
char *format_text(const char *format, ...) __attribute__((format(printf, 1, 2)));
