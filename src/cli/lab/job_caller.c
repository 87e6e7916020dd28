#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/job_message.h"
#include "cli/lab/protocol.h"
#include "fabric/local.h"

void each_inherited_descriptor(void (*visit)(int fd, void *context), void *context)
{
    DIR *folder = opendir("/proc/self/fd");

    require(folder, "read /proc/self/fd");
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (entry->d_name[0] != '.' && fcntl(fd, F_GETFD) == 0)
            visit(fd, context);
    }
    closedir(folder);
}

static void describe_caller(struct job *job)
{
    job->may_search_folder = access(".", X_OK) == 0;
    job->group = getpgrp();
    job->umask = umask(0);
    umask(job->umask);
    for (int limit = 0; limit < RLIM_NLIMITS; limit++)
        getrlimit(limit, &job->limits[limit]);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            sigaddset(&job->ignored, number);
    }
}

static unsigned write_strings(int fd, char *const *strings)
{
    unsigned count = 0;
    for (; strings[count]; count++)
        require(dprintf(fd, "%s%c", strings[count], '\0') > 0, "pass on the command");
    return count;
}

static void send_descriptor(int fd, void *connection)
{
    lab_send(*(int *)connection, &fd, sizeof fd, fd);
}

static void send_job(int connection, struct job *job, char **command)
{
    char *folder = getcwd(NULL, 0);
    require(folder, "find the current directory");
    int strings = memfd_create("uroce job", MFD_CLOEXEC);

    write_strings(strings, (char *[]){folder, NULL});
    job->word_count = write_strings(strings, command);
    write_strings(strings, environ);
    lab_send(connection, job, sizeof *job, strings);
    close(strings);
    free(folder);
    each_inherited_descriptor(send_descriptor, &connection);
    lab_send(connection, &(int){-1}, sizeof(int), -1);
}

/* A stop from the terminal reaches the command too, since it is in our process group. */
static int catch_signals(sigset_t *blocked_before)
{
    static const int kept[] = {SIGTSTP, SIGTTIN, SIGTTOU, SIGCHLD};
    sigset_t passed;

    sigfillset(&passed);
    for (size_t i = 0; i < sizeof kept / sizeof *kept; i++)
        sigdelset(&passed, kept[i]);
    sigprocmask(SIG_BLOCK, &passed, blocked_before);
    int fd = signalfd(-1, &passed, SFD_CLOEXEC);
    require(fd >= 0, "watch for signals");
    return fd;
}

int job_request(int connection, unsigned host, char **command, enum job_flags flags)
{
    struct job job = {.flags = flags};
    struct pollfd watched[] = {{connection, POLLIN, 0}, {catch_signals(&job.blocked), POLLIN, 0}};
    struct signalfd_siginfo signal;
    int status;

    describe_caller(&job);
    lab_ask(connection, &(struct lab_request){.operation = LAB_RUN, .host = host});
    send_job(connection, &job, command);
    while (poll(watched, 2, -1) > 0 && !watched[0].revents)
        if (read(watched[1].fd, &signal, sizeof signal) == sizeof signal)
            local_send(connection, &(int){(int)signal.ssi_signo}, sizeof(int), -1);

    /* A worker that left a signal unread resets the connection, which is reported once, ahead of the status. */
    ssize_t size = recv(connection, &status, sizeof status, 0);
    if (size < 0 && errno == ECONNRESET)
        size = recv(connection, &status, sizeof status, 0);
    return size == sizeof status ? status : W_EXITCODE(EXIT_LAB_FAILED, 0);
}

void job_exit(int status)
{
    if (WIFSIGNALED(status)) {
        sigset_t only;
        sigemptyset(&only);
        sigaddset(&only, WTERMSIG(status));
        /* A core of ours would replace the command's. */
        prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L);
        signal(WTERMSIG(status), SIG_DFL);
        raise(WTERMSIG(status));
        sigprocmask(SIG_UNBLOCK, &only, NULL);
    }
    exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
}
