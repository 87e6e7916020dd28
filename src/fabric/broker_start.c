#include "fabric/broker_start.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "fabric/trust.h"
#include "os/log.h"
#include "os/sys.h"

/* For code that runs on a borrowed stack, in memory shared with a suspended thread. */
#define BARE __attribute__((no_sanitize("address", "thread")))

#define LIBRARY_PATH "LD_LIBRARY_PATH"

enum { STACK_SIZE = 16384 };

/* clone under its second name, which sanitizers do not take for a fork. */
int bare_clone(int (*function)(void *), void *stack, int flags, void *argument, ...) __asm__("__clone");

struct launch {
    char executable[PATH_MAX + sizeof "/../../bin/uroce"];
    char port_setting[sizeof "UROCE_PORT=65535"];
    char group_setting[sizeof "UROCE_GROUP=4294967295"];
    char *library_path; /* the command may need it to load; NULL if it is not set */
    int listener;
    int error;
    _Alignas(16) char stacks[2][STACK_SIZE];
};

/* The file that holds this code. */
static char own_file[PATH_MAX];

/* A relative name in LD_PRELOAD means nothing once the program has changed directory. */
__attribute__((constructor)) static void remember_own_file(void)
{
    Dl_info info;
    struct link_map *map;
    if (!dladdr1(own_file, &info, (void **)&map, RTLD_DL_LINKMAP))
        return;
    const char *name = map->l_name[0] ? map->l_name : "/proc/self/exe";
    size_t used = 0;
    if (name[0] != '/' && getcwd(own_file, sizeof own_file - 1)) {
        used = strlen(own_file);
        own_file[used++] = '/';
    }
    snprintf(own_file + used, sizeof own_file - used, "%s", name);
}

/* This code is either in the command itself, or two folders below its prefix. */
static void find_executable(struct launch *launch)
{
    char real[PATH_MAX];
    if (!realpath(own_file, real))
        strcpy(real, own_file);
    const char *folder = dirname(real);
    snprintf(launch->executable, sizeof launch->executable, "%s/../bin/uroce", folder);
    if (access(launch->executable, X_OK) != 0)
        snprintf(launch->executable, sizeof launch->executable, "%s/../../bin/uroce", folder);
}

BARE static int become_broker(void *argument)
{
    struct launch *launch = argument;
    char *arguments[] = {launch->executable, "broker", NULL};
    char *environment[] = {launch->port_setting, launch->group_setting, launch->library_path, NULL};

    syscall(SYS_setsid);
    if (syscall(SYS_dup3, launch->listener, STDIN_FILENO, 0) >= 0)
        syscall(SYS_execve, launch->executable, arguments, environment);
    launch->error = errno;
    return 1;
}

/* Ends at once, which makes the broker an orphan. */
BARE static int be_parent(void *argument)
{
    struct launch *launch = argument;
    if (bare_clone(become_broker, launch->stacks[1] + STACK_SIZE, CLONE_VM | CLONE_VFORK | SIGCHLD, launch) < 0)
        launch->error = errno;
    return 0;
}

static void run_detached(struct launch *launch)
{
    /* The program's handlers must not run in processes that share its memory. */
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);

    /* A subreaper would adopt the broker, and might wait for it while the broker waits for its clients to end. */
    int is_subreaper = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper, 0L, 0L, 0L);
    if (is_subreaper)
        prctl(PR_SET_CHILD_SUBREAPER, 0L, 0L, 0L, 0L);

    /* A child without an exit signal is hidden from the program's wait calls too. qemu-user refuses to make one. */
    int parent = bare_clone(be_parent, launch->stacks[0] + STACK_SIZE, CLONE_VM | CLONE_VFORK, launch);
    if (parent < 0 && errno == EINVAL)
        parent = bare_clone(be_parent, launch->stacks[0] + STACK_SIZE, CLONE_VM | CLONE_VFORK | SIGCHLD, launch);
    if (parent < 0)
        launch->error = errno;
    else
        syscall(SYS_wait4, parent, NULL, __WALL, NULL);
    if (is_subreaper)
        prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

int broker_start(int listener, uint16_t port, enum log_level level)
{
    static struct launch launch;

    launch.listener = listener;
    launch.error = 0;
    char *library_path = getenv(LIBRARY_PATH);
    launch.library_path = library_path ? library_path - strlen(LIBRARY_PATH "=") : NULL;
    snprintf(launch.port_setting, sizeof launch.port_setting, "UROCE_PORT=%u", port);
    strcpy(launch.group_setting, "UROCE_GROUP=");
    if (trust_group() != NO_GROUP)
        snprintf(launch.group_setting, sizeof launch.group_setting, "UROCE_GROUP=%u", trust_group());
    find_executable(&launch);
    run_detached(&launch);
    if (launch.error)
        log_print(level, "cannot start the broker, %s: %s", launch.executable, strerror(launch.error));
    return launch.error;
}
