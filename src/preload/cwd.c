#include "preload/cwd.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "os/log.h"
#include "os/sys.h"
#include "preload/hook.h"
#include "preload/real_file.h"
#include "preload/sysfs.h"

#define MARKER "/uroce-cwd."
#define REMOVED " (deleted)"

/* Never cleared, because a child of vfork shares it but has a working directory of its own. */
static atomic_bool may_be_virtual;

__attribute__((constructor)) static void look_at_inherited_directory(void)
{
    char path[SYSFS_PATH_SIZE];
    int saved_errno = errno;
    if (syscall(SYS_getcwd, path, sizeof path) > 0)
        sysfs_note_path(path);
    else if (errno == ENOENT)
        may_be_virtual = true;
    errno = saved_errno;
}

bool cwd_may_be_virtual(void)
{
    return may_be_virtual;
}

bool cwd_path(char path[SYSFS_PATH_SIZE], bool *is_virtual)
{
    if (!real_path_of_descriptor(AT_FDCWD, path))
        return false;
    char *marker = strstr(path, MARKER);
    char *start = marker ? strchr(marker + 1, '/') : NULL;
    char *end = start ? strstr(start, REMOVED) : NULL;
    *is_virtual = end != NULL;
    if (end) {
        *end = '\0';
        memmove(path, start, strlen(start) + 1);
    }
    return true;
}

/*
 * Makes the directories of `path` that end after `end`, enters the last, and removes them. There is one for each
 * level so that ".." leads to nothing real either.
 */
static int enter_removed(char *path, char *end)
{
    char separator = *end;
    *end = '\0';
    if (syscall(SYS_mkdirat, AT_FDCWD, path, 0700) < 0)
        return errno;

    int error;
    if (separator) {
        *end = separator;
        error = enter_removed(path, strchrnul(end + 1, '/'));
        *end = '\0';
    } else {
        error = syscall(SYS_chdir, path) < 0 ? errno : 0;
    }
    syscall(SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR);
    return error;
}

static int enter_under(const char *folder, const char *path)
{
    char real[SYSFS_PATH_SIZE];
    int length = snprintf(real, sizeof real, "%s" MARKER "%016" PRIx64 "%s", folder, sys_random(), path);
    if (length + strlen(REMOVED) >= sizeof real)
        return ENAMETOOLONG;
    return enter_removed(real, real + length - strlen(path));
}

static int enter(const char *path)
{
    const char *folders[] = {"/dev/shm", "/tmp", getenv("TMPDIR"), getenv("XDG_RUNTIME_DIR"), getenv("HOME")};
    int error = 0;

    may_be_virtual = true;
    for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
        if (!folders[i] || folders[i][0] != '/')
            continue;
        error = enter_under(folders[i], path);
        if (!error)
            return 0;
    }
    log_print(LOG_WARN, "cannot change to %s, which takes a writable folder for a moment: %s; set TMPDIR to one", path,
              strerror(error));
    return hook_fail(error);
}

static int change_to(const struct node *node)
{
    if (node->type != S_IFDIR)
        return node->type ? hook_fail(ENOTDIR) : -1;
    return enter(node->path);
}

HOOK(int, chdir, const char *path)
{
    struct node node;
    return sysfs_lookup(AT_FDCWD, &path, 0, &node) ? change_to(&node) : NEXT(chdir)(path);
}

HOOK(int, fchdir, int fd)
{
    struct node node;
    if (NEXT(fchdir)(fd) == 0)
        return 0;
    return errno == ENOTDIR && sysfs_identify_descriptor(fd, &node) ? change_to(&node) : -1;
}

/* The kernel's getcwd has just failed, as it does in a removed directory. */
__attribute__((noinline)) static char *copy_virtual_path(char *out, size_t size)
{
    char path[SYSFS_PATH_SIZE];
    bool is_virtual;
    if (errno != ENOENT || !cwd_path(path, &is_virtual) || !is_virtual)
        return NULL;
    if (size && size <= strlen(path)) {
        errno = ERANGE;
        return NULL;
    }
    if (!out)
        out = malloc(MAX(size, strlen(path) + 1));
    return out ? strcpy(out, path) : NULL;
}

HOOK(char *, getcwd, char *out, size_t size)
{
    return NEXT(getcwd)(out, size) ?: copy_virtual_path(out, size);
}

HOOK(char *, __getcwd_chk, char *out, size_t size, size_t room)
{
    return NEXT(__getcwd_chk)(out, size, room) ?: copy_virtual_path(out, size);
}

HOOK(char *, get_current_dir_name, void)
{
    return NEXT(get_current_dir_name)() ?: copy_virtual_path(NULL, 0);
}
