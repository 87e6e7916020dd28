/* Reading goes through libc, and so through the preloaded library. Writing goes round it. */
#include "cli/lab/sysfs.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/lab.h"

#define CLASS "/sys/class/infiniband"

/* It stands for the devices' PCI root. It lies as deep as that does, so the links that lead out of it still work. */
#define FUNCTIONS "/sys/class/.functions"

/* A file is written here and then renamed, so that a reader never sees a part of it. */
#define PARTIAL FUNCTIONS "/partial"

/* Such as /sys/devices/pci7572:00. */
static char root[PATH_MAX];

bool sysfs_copy_exists(void)
{
    return access(FUNCTIONS, F_OK) == 0;
}

void sysfs_copy_write(void)
{
    pid_t child;
    int status = 0;

    errno = posix_spawn(&child, LAB_UROCE, NULL, NULL, (char *[]){"uroce", "lab-sysfs", NULL}, environ);
    require(!errno && waitpid(child, &status, 0) == child, "start uroce on a host");
    if (status)
        _exit(EXIT_LAB_FAILED);
}

static char *place_of(const char *path)
{
    const char *in_root = strstr(path, root + strlen("/sys"));
    return in_root ? format_text(FUNCTIONS "%s", in_root + strlen(root + strlen("/sys"))) : format_text("%s", path);
}

static bool copy_link(const char *path, const char *place)
{
    char text[PATH_MAX] = "";

    if (readlink(path, text, sizeof text - 1) < 0)
        return false;
    char *target = place_of(text);
    bool done = syscall(SYS_symlinkat, target, AT_FDCWD, place) == 0 || errno == EEXIST;
    free(target);
    return done;
}

/* Some files refuse to be read, as Linux's do for a GID that is not in use. They are left empty. */
static bool copy_file(const char *path, const char *place)
{
    char text[4096];
    int from = open(path, O_RDONLY | O_CLOEXEC), to = open(PARTIAL, O_WRONLY | O_CREAT | O_CLOEXEC, 0444);
    ssize_t size = read(from, text, sizeof text);
    bool done = to >= 0 && (size <= 0 || write(to, text, (size_t)size) == size);

    close(from);
    close(to);
    return done && syscall(SYS_renameat2, AT_FDCWD, PARTIAL, AT_FDCWD, place, 0) == 0;
}

static int copy_node(const char *path, const struct stat *status, int type, struct FTW *position)
{
    char *place = place_of(path);
    bool done;

    if (type == FTW_D)
        done = syscall(SYS_mkdirat, AT_FDCWD, place, 0755) == 0 || errno == EEXIST;
    else
        done = type == FTW_SL ? copy_link(path, place) : copy_file(path, place);
    free(place);
    return done ? 0 : -1;
}

static int copy_sysfs(int argc, char **argv)
{
    require(realpath(CLASS "_verbs/uverbs0/device/..", root), "find the host's devices");
    for (const char *const *top = (const char *const[]){root, CLASS, CLASS "_verbs", NULL}; *top; top++)
        require(nftw(*top, copy_node, 16, FTW_PHYS) == 0, "write the host's " CLASS);
    return EXIT_SUCCESS;
}

const struct command lab_sysfs_command = {.name = "lab-sysfs", .arguments = "", .main = copy_sysfs};
