/*
 * sandboxed MODE: forbids new processes on pain of death, as QEMU's -sandbox does, and waits for the end of its input.
 * Only then does it make a QP. First, by MODE, it does nothing (plain), closes its descriptors (close), becomes a
 * daemon (daemon), or waits for all its children (wait).
 */
#include <sched.h>
#include <seccomp.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/verbs.h"

static void forbid_processes(void)
{
    scmp_filter_ctx filter = MUST(seccomp_init(SCMP_ACT_ALLOW));

    CHECK_OK(seccomp_rule_add(filter, SCMP_ACT_KILL_PROCESS, SCMP_SYS(clone), 1,
                              SCMP_A0(SCMP_CMP_MASKED_EQ, CLONE_THREAD, 0)));
    CHECK_OK(seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(clone3), 0));
    CHECK_OK(seccomp_rule_add(filter, SCMP_ACT_KILL_PROCESS, SCMP_SYS(execve), 0));
    CHECK_OK(seccomp_load(filter));
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    setlinebuf(stdout);
    if (strcmp(argv[1], "close") == 0)
        closefrom(STDERR_FILENO + 1);
    if (strcmp(argv[1], "daemon") == 0)
        CHECK_OK(daemon(true, true));
    if (strcmp(argv[1], "wait") == 0)
        CHECK(wait(NULL) == -1 && errno == ECHILD);
    forbid_processes();
    puts("sandboxed");
    while (getchar() != EOF)
        continue;

    struct adapter adapter = adapter_open(0);
    looped_qp_new(&adapter);
    puts("made a QP");
    return 0;
}
