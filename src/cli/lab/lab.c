/* `uroce lab`. This process stays outside, and is the caller of the lab's first job. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/files.h"
#include "cli/lab/job.h"
#include "cli/lab/names.h"
#include "cli/lab/protocol.h"
#include "cli/lab/refusal.h"
#include "cli/spec.h"
#include "os/settings.h"

enum { DEFAULT_HOSTS = 2, DEFAULT_MTU = 9000, MIN_MTU = 576, MAX_MTU = 65535 };

extern const struct command lab_command;

static unsigned parse_number(const char *option, unsigned least, unsigned most)
{
    const char *text = optarg + strspn(optarg, " \t");
    char *end;
    unsigned long long number = strtoull(text, &end, 10);

    if (!isdigit((unsigned char)*text) || end[strspn(end, " \t\r\n")] || number < least || number > most)
        command_usage_error(&lab_command, "%s cannot be '%.100s': expected a number from %u to %u", option, optarg,
                            least, most);
    return (unsigned)number;
}

static void parse_options(struct lab *lab, int argc, char **argv)
{
    /* An inherited choice of devices is for the machine's interfaces. */
    unsetenv("UROCE_NETDEV");
    unsetenv("UROCE_DEVICES");
    for (int option; (option = command_next_option(&lab_command, argc, argv)) != -1;) {
        if (option == 'H')
            lab->hosts = parse_number("--hosts", 1, LAB_MAX_HOSTS);
        else if (option == 'R')
            lab->rails = parse_number("--rails", 1, LAB_MAX_RAILS);
        else if (option == 'M')
            lab->mtu = parse_number("--mtu", MIN_MTU, MAX_MTU);
        else
            command_usage_error(&lab_command, "a host has one device on each rail, so give --rails instead of %s",
                                option == 'N' ? "--netdev" : "--devices");
    }
    /* The option needs no value, so this one would be taken for the command. */
    if (argv[optind] && strcmp(argv[optind - 1], "--check") == 0 && strcasecmp(argv[optind], "strict") == 0)
        command_usage_error(&lab_command, "write --check=strict");
    if (settings()->fault && !spec_check("--fault", settings()->fault, &(struct fault_spec){0}))
        exit(EXIT_USAGE);
}

/* Root keeps every id that it has, and so its rights to other users' files. Anyone else may map only their own. */
static void map_ids(pid_t init, const char *kind, unsigned own)
{
    char *ours = format_text("/proc/self/%s_map", kind), *theirs = format_text("/proc/%d/%s_map", init, kind);
    FILE *ranges = fopen(ours, "re"), *map = begin_file(theirs, 0);

    lab_require(ranges, "read this process's ids");
    for (char first[16], count[16]; fscanf(ranges, "%15s %*s %15s", first, count) == 2;)
        fprintf(map, "%s %s %s\n", first, first, count);
    fclose(ranges);
    if (fclose(map) != 0) {
        char *groups = format_text("/proc/%d/setgroups", init);
        write_file(groups, 0, "deny");
        write_file(theirs, 0, "%u %u 1\n", own, own);
        free(groups);
    }
    free(ours);
    free(theirs);
}

/* Otherwise `pkill -f` would signal the workers too, and they would take that for a signal to the whole group. */
static void rename_process(char **argv)
{
    char *start = program_invocation_name, *end = start;

    for (; *argv; argv++)
        end = strchr(*argv, '\0');
    memset(start, 0, (size_t)(end - start));
    snprintf(start, (size_t)(end - start), "lab");
    prctl(PR_SET_NAME, "lab", 0L, 0L, 0L);
}

/* It must not pass for a standard stream that is closed. */
static void fill_standard_streams(void)
{
    int fd;
    while ((fd = open("/dev/null", O_RDWR | O_CLOEXEC)) >= 0 && fd <= STDERR_FILENO)
        continue;
    close(fd);
}

static pid_t start_init(struct lab *lab, char **argv, int *connection)
{
    int ends[2];
    char byte;

    fill_standard_streams();
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0, "make a socket");
    long init = syscall(
        SYS_clone, CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC | SIGCHLD,
        0L, 0L, 0L, 0L);
    lab_require(init >= 0, "make the lab's namespaces");
    close(ends[init == 0 ? 0 : 1]);
    if (init == 0) {
        /* If the parent has died already, the read finds the end of the socket. */
        prctl(PR_SET_PDEATHSIG, SIGKILL, 0L, 0L, 0L);
        if (read(ends[1], &byte, 1) != 1)
            _exit(EXIT_LAB_FAILED);
        rename_process(argv);
        lab_init(lab, ends[1]);
    }
    map_ids((pid_t)init, "uid", geteuid());
    map_ids((pid_t)init, "gid", getegid());
    *connection = ends[0];
    lab_send(*connection, "", 1, -1);
    /* Until the lab is built a signal ends us, and so it. It may wait long, for the reader of a capture. */
    lab_receive(*connection, &byte, 1, NULL);
    return (pid_t)init;
}

static char *choose_shell(void)
{
    char *shell = getenv("SHELL");
    bool is_usable = shell && *shell && !strstr(shell, "/nologin") && !strstr(shell, "/false");
    return is_usable ? shell : "/bin/sh";
}

static int lab(int argc, char **argv)
{
    static struct lab lab = {.hosts = DEFAULT_HOSTS, .rails = 1, .mtu = DEFAULT_MTU};
    char *shell[] = {choose_shell(), NULL};
    int connection;

    parse_options(&lab, argc, argv);
    if (lab_view()) {
        complain("this is a lab already, and one cannot start inside another");
        return EXIT_LAB_FAILED;
    }
    char **command = argv[optind] ? argv + optind : shell;
    bool has_terminal = tcgetpgrp(STDIN_FILENO) == getpgrp();
    /* A shell in the lab cannot name a process group outside it, so it needs one of its own. */
    enum job_flags flags = command == shell && has_terminal ? JOB_FIRST | JOB_FOREGROUND : JOB_FIRST;

    pid_t init = start_init(&lab, argv, &connection);
    if (flags & JOB_FOREGROUND)
        complain("this shell is on host1 of %u; 'uroce on HOST' reaches the others, and 'exit' ends the lab",
                 lab.hosts);
    int status = job_request(connection, 1, command, flags);
    /* Process 1 ends only after all the others have. */
    waitpid(init, NULL, 0);
    if (has_terminal && kill(-tcgetpgrp(STDIN_FILENO), 0) < 0) {
        signal(SIGTTOU, SIG_IGN);
        tcsetpgrp(STDIN_FILENO, getpgrp());
    }
    job_exit(status);
}

const struct command lab_command = {
    .name = "lab",
    .arguments = "[OPTIONS] [--] [COMMAND [ARGS...]]",
    .summary = "Run a command, or a shell, on a cluster of hosts that needs no root",
    .help = "  --hosts N             how many hosts, from 1 to 250 (2)\n"
            "  --rails N             how many networks, with a device on each, from 1 to 8 (1)\n"
            "  --mtu BYTES           of the Ethernet links (9000)\n\n"
            "The command runs on host1, and the lab ends with it. The other options apply to every host.\n"
            "Inside, 'uroce on' runs a command on another host, and 'uroce fault' cuts links.\n",
    .options = (const struct option[]){{"hosts", required_argument, NULL, 'H'},
                                       {"rails", required_argument, NULL, 'R'},
                                       {"mtu", required_argument, NULL, 'M'},
                                       {"netdev", required_argument, NULL, 'N'},
                                       {"devices", required_argument, NULL, 'D'},
                                       {0}},
    .settings = HOST_SETTINGS,
    .takes_program = true,
    .main = lab,
};
