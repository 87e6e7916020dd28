/* Process 1 of a lab. When it ends, Linux kills every other process there, and the namespaces go with them. */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"
#include "cli/command.h"
#include "cli/lab/environment.h"
#include "cli/lab/host.h"
#include "cli/lab/job.h"
#include "cli/lab/network.h"
#include "cli/lab/protocol.h"
#include "cli/lab/refusal.h"

static void withhold(int fd, void *unused)
{
    fcntl(fd, F_SETFD, FD_CLOEXEC);
}

static void build(struct lab *lab)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    network_start_loopback();
    if (!environment_prepare(lab))
        _exit(EXIT_LAB_FAILED);
    /* A command gets its caller's descriptors, and none of ours. */
    each_inherited_descriptor(withhold, NULL);
    umask(022);
    hosts_prepare(lab);
    for (unsigned host = 1; host <= lab->hosts; host++)
        host_create(lab, host);
    network_create(lab);
    host_enter(lab, SWITCH);
}

/* A worker acts as the lab's user, so the socket is closed to the other users of root's lab. */
static int listen_for_requests(void)
{
    const struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = LAB_SOCKET};
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

    lab_require(bind(fd, (const struct sockaddr *)&address, sizeof address) == 0 && chmod(LAB_SOCKET, 0600) == 0 &&
                    listen(fd, SOMAXCONN) == 0,
                "listen for the lab's requests");
    return fd;
}

static pid_t start_worker(const struct lab *lab, int connection)
{
    pid_t worker = fork();

    if (worker == 0)
        lab_serve(lab, connection);
    if (worker < 0)
        complain("the lab cannot start a process: %m");
    close(connection);
    return worker;
}

/* We adopt every orphan of the lab. Returns whether `first` has ended. */
static bool reap(int children, pid_t first)
{
    struct signalfd_siginfo signal;
    bool ended = false;

    if (read(children, &signal, sizeof signal) > 0)
        for (pid_t child; (child = waitpid(-1, NULL, WNOHANG)) > 0;)
            ended |= child == first;
    return ended;
}

void lab_init(struct lab *lab, int first)
{
    sigset_t signals;

    sigfillset(&signals);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    build(lab);

    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    int listener = listen_for_requests(), children = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    lab_require(children >= 0, "watch the lab's processes");
    struct pollfd watched[] = {{listener, POLLIN, 0}, {children, POLLIN, 0}};
    lab_send(first, "", 1, -1);
    pid_t first_worker = start_worker(lab, first);
    while (first_worker > 0 && !reap(children, first_worker)) {
        poll(watched, ARRAY_SIZE(watched), -1);
        int connection = watched[0].revents ? accept4(listener, NULL, NULL, SOCK_CLOEXEC) : -1;
        if (connection >= 0)
            start_worker(lab, connection);
    }
    _exit(EXIT_SUCCESS);
}
