#include <argz.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"
#include "cli/command.h"
#include "cli/lab/environment.h"
#include "cli/lab/job_message.h"
#include "cli/lab/protocol.h"

struct passed {
    int number, fd;
};

struct received_job {
    struct job job;
    char **strings;
    struct passed *descriptors;
    size_t descriptor_count;
};

static char **read_strings(int fd)
{
    size_t size = (size_t)lseek(fd, 0, SEEK_END);
    char *text = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    require(text != MAP_FAILED, "read the command");
    char **strings = calloc(argz_count(text, size) + 1, sizeof *strings);
    require(strings, "read the command");
    argz_extract(text, size, strings);
    return strings;
}

static void receive_job(int connection, struct received_job *received)
{
    struct passed passed;

    lab_receive(connection, &received->job, sizeof received->job, &passed.fd);
    received->strings = read_strings(passed.fd);
    for (;;) {
        lab_receive(connection, &passed.number, sizeof passed.number, &passed.fd);
        if (passed.number < 0)
            return;
        received->descriptors = reallocarray(received->descriptors, received->descriptor_count + 1, sizeof passed);
        require(received->descriptors && passed.fd >= 0, "take the command's descriptors");
        received->descriptors[received->descriptor_count++] = passed;
    }
}

/* Each first goes above all the numbers that are wanted, so that none overwrites another. */
static void place_descriptors(struct received_job *received)
{
    struct passed *first = received->descriptors, *end = first + received->descriptor_count;
    int highest = STDERR_FILENO;

    for (const struct passed *passed = first; passed < end; passed++)
        highest = MAX(highest, passed->number);
    for (struct passed *passed = first; passed < end; passed++)
        passed->fd = fcntl(passed->fd, F_DUPFD_CLOEXEC, highest + 1);
    for (const struct passed *passed = first; passed < end; passed++)
        require(syscall(SYS_dup3, passed->fd, passed->number, 0) >= 0, "pass on a descriptor");
}

/* After `sudo -u`, a process may be in a folder that it could not reach from the root. We are in the lab's first. */
static bool enter_folder(const char *path, bool may_search)
{
    char start[PATH_MAX];

    if (chdir(may_search ? path : LAB_EMPTY) == 0)
        return true;
    if (errno != EACCES || !getcwd(start, sizeof start))
        return false;
    const char *rest = path + strlen(start);
    return strncmp(path, start, strlen(start)) == 0 && (!*rest || (*rest == '/' && chdir(rest + 1) == 0));
}

static _Noreturn void become_command(struct received_job *received, unsigned host)
{
    const struct job *job = &received->job;
    char **words = received->strings + 1, **arguments = calloc(job->word_count + 3, sizeof *arguments);

    require(arguments, "start the command");
    arguments[0] = "uroce";
    arguments[1] = "lab-exec";
    memcpy(arguments + 2, words, job->word_count * sizeof *words);
    place_descriptors(received);
    if (!enter_folder(received->strings[0], job->may_search_folder)) {
        complain("cannot enter %s on host%u: %m", received->strings[0], host);
        _exit(EXIT_LAB_FAILED);
    }
    environment_for_host(job->flags & JOB_FIRST ? NULL : words + job->word_count, host);
    if (job->flags & JOB_FOREGROUND) {
        setpgid(0, 0);
        tcsetpgrp(STDIN_FILENO, getpid());
    }
    umask(job->umask);
    for (int limit = 0; limit < RLIM_NLIMITS; limit++)
        setrlimit(limit, &job->limits[limit]);
    for (int number = 1; number < NSIG; number++)
        signal(number, sigismember(&job->ignored, number) ? SIG_IGN : SIG_DFL);
    sigprocmask(SIG_SETMASK, &job->blocked, NULL);
    execv(LAB_UROCE, arguments);
    complain("cannot start uroce on host%u: %m", host);
    _exit(EXIT_LAB_FAILED);
}

/* The group 0 lies outside the lab's PID namespace, and is the one that we are in already. */
static void join_group(const struct job *job)
{
    if (!(job->flags & JOB_FIRST) && job->group && setpgid(0, job->group) < 0)
        setsid();
}

static bool take_pending(int number)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    return sigtimedwait(&only, NULL, &(struct timespec){0}) == number;
}

/* A signal that we got too was sent to the whole process group, so the command has it already. */
static void pass_signal(pid_t command, int number)
{
    if (!take_pending(number) || getpgid(command) != getpgrp())
        kill(command, number);
}

static int await_command(int connection, pid_t command)
{
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    struct pollfd watched[] = {{connection, POLLIN, 0}, {signalfd(-1, &child, SFD_CLOEXEC), POLLIN, 0}};
    int status, number;

    while (waitpid(command, &status, WNOHANG) == 0) {
        poll(watched, ARRAY_SIZE(watched), -1);
        take_pending(SIGCHLD);
        if (!watched[0].revents)
            continue;
        if (recv(connection, &number, sizeof number, 0) != sizeof number) {
            /* Only SIGKILL ends the caller before the command. */
            kill(command, SIGKILL);
            _exit(EXIT_FAILURE);
        }
        pass_signal(command, number);
    }
    return status;
}

void job_serve(int connection, unsigned host)
{
    static struct received_job received;

    receive_job(connection, &received);
    join_group(&received.job);
    pid_t command = fork();
    require(command >= 0, "start the command");
    if (command == 0)
        become_command(&received, host);
    /* A signal that came before the fork has not reached the command. */
    for (int number = 1; number < NSIG; number++)
        if (number != SIGCHLD)
            take_pending(number);
    int status = await_command(connection, command);
    lab_send(connection, &status, sizeof status, -1);
    _exit(EXIT_SUCCESS);
}
