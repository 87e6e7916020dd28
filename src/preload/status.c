/* The stat family, for the virtual tree and the connection manager's channels. */
#include <fcntl.h>
#include <stdint.h>
#include <sys/sysmacros.h>

#include "preload/hook.h"
#include "preload/static_verbs.h"
#include "preload/sysfs.h"
#include "ucma/rdma_cm.h"

static bool node_of_descriptor(int fd, mode_t mode, nlink_t links, struct node *node)
{
    if (rdma_cm_is_channel(fd))
        return sysfs_lookup(AT_FDCWD, &(const char *){RDMA_CM_PATH}, 0, node);
    return sysfs_identify(fd, mode, links, node);
}

/* Takes the result of a real call that described `fd`, and corrects it if `fd` is a node. */
static int correct(int result, int fd, struct stat *status)
{
    struct node node;
    if (result == 0 && node_of_descriptor(fd, status->st_mode, status->st_nlink, &node))
        return sysfs_stat(&node, status);
    return result;
}

static bool means_descriptor(const char *path, int flags)
{
    return (flags & AT_EMPTY_PATH) && (!path || !*path);
}

static int stat_for(const void *caller, const char *path, struct stat *status);

HOOK(int, stat, const char *path, struct stat *status)
{
    return stat_for(__builtin_return_address(0), path, status);
}
EXPORT_ALIAS(stat64, stat);

static int stat_for(const void *caller, const char *path, struct stat *status)
{
    struct node node;
    if (!sysfs_lookup(AT_FDCWD, &path, 0, &node))
        return NEXT(stat)(path, status);
    if (node.type == S_IFCHR && node.device)
        static_verbs_check(caller);
    return sysfs_stat(&node, status);
}

HOOK(int, lstat, const char *path, struct stat *status)
{
    struct node node;
    if (sysfs_lookup(AT_FDCWD, &path, AT_SYMLINK_NOFOLLOW, &node))
        return sysfs_stat(&node, status);
    return NEXT(lstat)(path, status);
}
EXPORT_ALIAS(lstat64, lstat);

HOOK(int, fstat, int fd, struct stat *status)
{
    return correct(NEXT(fstat)(fd, status), fd, status);
}
EXPORT_ALIAS(fstat64, fstat);

HOOK(int, fstatat, int directory, const char *path, struct stat *status, int flags)
{
    struct node node;
    if (sysfs_lookup(directory, &path, flags, &node))
        return sysfs_stat(&node, status);
    int result = NEXT(fstatat)(directory, path, status, flags);
    return means_descriptor(path, flags) ? correct(result, directory, status) : result;
}
EXPORT_ALIAS(fstatat64, fstatat);

static int describe_extended(const struct node *node, struct statx *extended)
{
    struct stat status;
    if (sysfs_stat(node, &status) < 0)
        return -1;
    *extended = (struct statx){.stx_mask = STATX_BASIC_STATS,
                               .stx_blksize = (uint32_t)status.st_blksize,
                               .stx_nlink = (uint32_t)status.st_nlink,
                               .stx_mode = (uint16_t)status.st_mode,
                               .stx_ino = status.st_ino,
                               .stx_size = (uint64_t)status.st_size,
                               .stx_rdev_major = major(status.st_rdev),
                               .stx_rdev_minor = minor(status.st_rdev)};
    return 0;
}

HOOK(int, statx, int directory, const char *path, int flags, unsigned mask, struct statx *extended)
{
    struct node node;
    if (sysfs_lookup(directory, &path, flags, &node))
        return describe_extended(&node, extended);
    int result = NEXT(statx)(directory, path, flags, mask, extended);
    if (result == 0 && means_descriptor(path, flags) &&
        node_of_descriptor(directory, extended->stx_mode, extended->stx_nlink, &node))
        return describe_extended(&node, extended);
    return result;
}

/* Programs built against glibc before 2.33 call these. A 64-bit machine has only one version of the structure. */
EXPORT(int, __xstat, int version, const char *path, struct stat *status)
{
    return stat_for(__builtin_return_address(0), path, status);
}
EXPORT_ALIAS(__xstat64, __xstat);

EXPORT(int, __lxstat, int version, const char *path, struct stat *status)
{
    return hook_lstat(path, status);
}
EXPORT_ALIAS(__lxstat64, __lxstat);

EXPORT(int, __fxstat, int version, int fd, struct stat *status)
{
    return hook_fstat(fd, status);
}
EXPORT_ALIAS(__fxstat64, __fxstat);

EXPORT(int, __fxstatat, int version, int directory, const char *path, struct stat *status, int flags)
{
    return hook_fstatat(directory, path, status, flags);
}
EXPORT_ALIAS(__fxstatat64, __fxstatat);
