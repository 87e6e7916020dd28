#include "cli/lab/refusal.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/lab.h"

#define DOCKER_CURE                                                                                                    \
    "give 'docker run' the options --security-opt seccomp=unconfined --security-opt apparmor=unconfined "              \
    "--security-opt systempaths=unconfined"

static bool has_text(const char *path, const char *text)
{
    FILE *file = fopen(path, "re");
    bool found = false;

    if (!file)
        return false;
    for (char line[4096]; !found && fgets(line, sizeof line, file);)
        found = strstr(line, text);
    fclose(file);
    return found;
}

/* Linux mounts a new proc or sysfs only for one who can see the whole of the old. */
static bool has_masks(void)
{
    static const char *const masks[] = {" /proc/sys ", " /proc/kcore ", " /proc/keys ", " /sys/firmware "};

    for (size_t i = 0; i < sizeof masks / sizeof *masks; i++)
        if (has_text("/proc/self/mounts", masks[i]))
            return true;
    return false;
}

static const char *find_cause(int error)
{
    if (error == ENOSPC || error == EUSERS)
        return "This user may make no more namespaces; 'sysctl user' shows the limits, and 'sudo sysctl "
               "user.max_user_namespaces=10000' raises one";
    if (error == EMFILE)
        return "Each host takes five descriptors; raise 'ulimit -Hn'";
    if (error == EOPNOTSUPP)
        return "The kernel needs the modules bridge and veth, and for a partition sch_ingress and cls_bpf";
    if (error != EPERM && error != EACCES && error != ENOSYS)
        return NULL;
    if (has_masks())
        return "This container refuses user namespaces, or hides parts of /proc and /sys; " DOCKER_CURE;
    if (has_text("/proc/sys/kernel/unprivileged_userns_clone", "0"))
        return "Only root may make user namespaces here; run 'sudo sysctl kernel.unprivileged_userns_clone=1'";
    if (has_text("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1"))
        return "AppArmor restricts user namespaces here, as it does on Ubuntu 24.04; run 'sudo sysctl "
               "kernel.apparmor_restrict_unprivileged_userns=0'";
    if (prctl(PR_GET_SECCOMP, 0L, 0L, 0L, 0L) > 0)
        return "A seccomp filter refuses user namespaces, as Docker's default one does; " DOCKER_CURE;
    return "A lab needs user namespaces, which a chroot or a security module may refuse; run it outside of that";
}

void lab_require(bool condition, const char *action)
{
    if (condition)
        return;
    int error = errno;
    const char *cause = find_cause(error);
    complain("cannot %s: %s%s%s", action, strerror(error), cause ? ". " : "", cause ?: "");
    _exit(EXIT_LAB_FAILED);
}
