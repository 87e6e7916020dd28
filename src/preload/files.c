/* The libc calls that open, read, test or resolve a path, for the virtual tree. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "preload/hook.h"
#include "preload/sysfs.h"

/* The argument after `flags`, which is there only when they create a file. */
#define MODE_AFTER(flags)                                                                                              \
    ({                                                                                                                 \
        va_list rest;                                                                                                  \
        va_start(rest, flags);                                                                                         \
        mode_t given = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;               \
        va_end(rest);                                                                                                  \
        given;                                                                                                         \
    })

static bool lookup_to_open(int directory, const char **path, int flags, struct node *node)
{
    return sysfs_lookup(directory, path, flags & O_NOFOLLOW ? AT_SYMLINK_NOFOLLOW : 0, node);
}

HOOK(int, open, const char *path, int flags, ...)
{
    struct node node;
    if (lookup_to_open(AT_FDCWD, &path, flags, &node))
        return sysfs_open(&node, flags);
    return NEXT(open)(path, flags, MODE_AFTER(flags));
}
EXPORT_ALIAS(open64, open);

HOOK(int, openat, int directory, const char *path, int flags, ...)
{
    struct node node;
    if (lookup_to_open(directory, &path, flags, &node))
        return sysfs_open(&node, flags);
    return NEXT(openat)(directory, path, flags, MODE_AFTER(flags));
}
EXPORT_ALIAS(openat64, openat);

/* Names that end in _2 or _chk are what _FORTIFY_SOURCE calls. */
HOOK(int, __open_2, const char *path, int flags)
{
    struct node node;
    return lookup_to_open(AT_FDCWD, &path, flags, &node) ? sysfs_open(&node, flags) : NEXT(__open_2)(path, flags);
}
EXPORT_ALIAS(__open64_2, __open_2);

HOOK(int, __openat_2, int directory, const char *path, int flags)
{
    struct node node;
    if (lookup_to_open(directory, &path, flags, &node))
        return sysfs_open(&node, flags);
    return NEXT(__openat_2)(directory, path, flags);
}
EXPORT_ALIAS(__openat64_2, __openat_2);

static int open_for_stream(const struct node *node, const char *mode)
{
    return sysfs_open(node, (strpbrk(mode, "wa+") ? O_RDWR : O_RDONLY) | (strchr(mode, 'e') ? O_CLOEXEC : 0));
}

HOOK(FILE *, fopen, const char *path, const char *mode)
{
    struct node node;
    if (!sysfs_lookup(AT_FDCWD, &path, 0, &node))
        return NEXT(fopen)(path, mode);
    int fd = open_for_stream(&node, mode);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);
    if (!stream && fd >= 0)
        close(fd);
    return stream;
}
EXPORT_ALIAS(fopen64, fopen);

/* libc must do the opening, so it is given the path of a descriptor. An empty path makes it fail in its own way. */
HOOK(FILE *, freopen, const char *path, const char *mode, FILE *stream)
{
    struct node node;
    if (!sysfs_lookup(AT_FDCWD, &path, 0, &node))
        return NEXT(freopen)(path, mode, stream);
    char link[40] = "";
    int fd = open_for_stream(&node, mode);
    int error = errno;
    if (fd >= 0)
        snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    stream = NEXT(freopen)(link, mode, stream);
    if (fd >= 0)
        close(fd);
    else
        errno = error;
    return stream;
}
EXPORT_ALIAS(freopen64, freopen);

/* Monitors keep a counter open and read it again from the start. */
HOOK(ssize_t, read, int fd, void *out, size_t size)
{
    sysfs_refresh(fd, AT_FILE_POSITION);
    return NEXT(read)(fd, out, size);
}

HOOK(ssize_t, pread, int fd, void *out, size_t size, off_t offset)
{
    sysfs_refresh(fd, offset);
    return NEXT(pread)(fd, out, size, offset);
}
EXPORT_ALIAS(pread64, pread);

HOOK(int, access, const char *path, int mode)
{
    struct node node;
    return sysfs_lookup(AT_FDCWD, &path, 0, &node) ? sysfs_access(&node, mode) : NEXT(access)(path, mode);
}

HOOK(int, euidaccess, const char *path, int mode)
{
    struct node node;
    return sysfs_lookup(AT_FDCWD, &path, 0, &node) ? sysfs_access(&node, mode) : NEXT(euidaccess)(path, mode);
}
EXPORT_ALIAS(eaccess, euidaccess);

HOOK(int, faccessat, int directory, const char *path, int mode, int flags)
{
    struct node node;
    if (sysfs_lookup(directory, &path, flags, &node))
        return sysfs_access(&node, mode);
    return NEXT(faccessat)(directory, path, mode, flags);
}

static ssize_t read_link(const struct node *node, char *out, size_t size)
{
    if (node->type != S_IFLNK)
        return node->type ? hook_fail(EINVAL) : -1;
    char target[SYSFS_PATH_SIZE];
    size = MIN(size, sysfs_text(node, target, sizeof target));
    memcpy(out, target, size);
    return (ssize_t)size;
}

HOOK(ssize_t, readlink, const char *path, char *out, size_t size)
{
    struct node node;
    if (sysfs_lookup(AT_FDCWD, &path, AT_SYMLINK_NOFOLLOW, &node))
        return read_link(&node, out, size);
    return NEXT(readlink)(path, out, size);
}

HOOK(ssize_t, readlinkat, int directory, const char *path, char *out, size_t size)
{
    struct node node;
    if (sysfs_lookup(directory, &path, AT_SYMLINK_NOFOLLOW, &node))
        return read_link(&node, out, size);
    return NEXT(readlinkat)(directory, path, out, size);
}

/* libc's own version reports an overflow. */
HOOK(ssize_t, __readlink_chk, const char *path, char *out, size_t size, size_t room)
{
    return size > room ? NEXT(__readlink_chk)(path, out, size, room) : hook_readlink(path, out, size);
}

HOOK(char *, canonicalize_file_name, const char *path)
{
    struct node node;
    if (!sysfs_lookup(AT_FDCWD, &path, 0, &node))
        return NEXT(canonicalize_file_name)(path);
    return node.type ? strdup(node.path) : NULL;
}

HOOK(char *, realpath, const char *path, char *out)
{
    /* Before glibc 2.36 RTLD_NEXT finds a symbol's oldest version, and that realpath cannot allocate. */
    if (!out)
        return hook_canonicalize_file_name(path);
    struct node node;
    if (!sysfs_lookup(AT_FDCWD, &path, 0, &node))
        return NEXT(realpath)(path, out);
    return node.type ? strcpy(out, node.path) : NULL;
}

HOOK(char *, __realpath_chk, const char *path, char *out, size_t room)
{
    return room < PATH_MAX ? NEXT(__realpath_chk)(path, out, room) : hook_realpath(path, out);
}

/* `ls -l` asks for attributes, and complains if the file is missing. */
#define HOOK_ATTRIBUTES(get, list, flags)                                                                              \
    HOOK(ssize_t, get, const char *path, const char *name, void *value, size_t size)                                   \
    {                                                                                                                  \
        struct node node;                                                                                              \
        if (!sysfs_lookup(AT_FDCWD, &path, flags, &node))                                                              \
            return NEXT(get)(path, name, value, size);                                                                 \
        return node.type ? hook_fail(ENODATA) : -1;                                                                    \
    }                                                                                                                  \
    HOOK(ssize_t, list, const char *path, char *names, size_t size)                                                    \
    {                                                                                                                  \
        struct node node;                                                                                              \
        if (!sysfs_lookup(AT_FDCWD, &path, flags, &node))                                                              \
            return NEXT(list)(path, names, size);                                                                      \
        return node.type ? 0 : -1;                                                                                     \
    }

HOOK_ATTRIBUTES(getxattr, listxattr, 0)
HOOK_ATTRIBUTES(lgetxattr, llistxattr, AT_SYMLINK_NOFOLLOW)
