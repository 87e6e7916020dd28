#include "preload/sysfs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/util.h"
#include "os/block_signals.h"
#include "os/sys.h"
#include "preload/cwd.h"
#include "preload/hook.h"
#include "preload/real_file.h"
#include "preload/sysfs_path.h"
#include "ucma/rdma_cm.h"

#define MEMFD_PREFIX "uroce:"

/* The real mode of an open node. No ordinary file is sticky and unlinked as well. */
enum { MARKED_MODE = S_IFREG | S_ISVTX | 0444 };

/* Until then no descriptor needs a second look. */
static atomic_bool directory_was_opened;

/* Until then no real descriptor, and no relative path, is of a directory that the tree adds to. */
static atomic_bool was_near_tree;

/* Descriptors that were opened on a counter. They may have been closed since. */
static atomic_bool may_be_counter[4096];

bool sysfs_identify(int fd, mode_t mode, nlink_t links, struct node *node)
{
    static const char prefix[] = "/memfd:" MEMFD_PREFIX;
    char target[SYSFS_PATH_SIZE] = "";
    if (mode != MARKED_MODE || links || !real_path_of_descriptor(fd, target) ||
        strncmp(target, prefix, strlen(prefix)) != 0)
        return false;
    *(strstr(target, " (deleted)") ?: target + strlen(target)) = '\0';
    return sysfs_resolve("", &(const char *){target + strlen(prefix)}, AT_SYMLINK_NOFOLLOW, node) && node->type;
}

bool sysfs_identify_descriptor(int fd, struct node *node)
{
    struct stat real;
    return syscall(SYS_fstat, fd, &real) == 0 && sysfs_identify(fd, real.st_mode, real.st_nlink, node);
}

bool sysfs_identify_directory(int fd, struct node *node)
{
    return fd >= 0 && directory_was_opened && sysfs_identify_descriptor(fd, node);
}

static bool leads_near_tree(const char *path)
{
    path += strspn(path, "./");
    if (path_is_within(path, "dev"))
        return !path[3 + strspn(path + 3, "./")];
    return path_is_within(path, "sys");
}

void sysfs_note_path(const char *path)
{
    if (!was_near_tree && leads_near_tree(path))
        was_near_tree = true;
}

bool sysfs_may_be_near(const char *path)
{
    if (leads_near_tree(path) || sysfs_is_named_in(path))
        return true;
    return *path != '/' && (was_near_tree || cwd_may_be_virtual());
}

bool sysfs_identify_real_directory(int fd, struct node *node)
{
    node->type = 0;
    if (!was_near_tree || !real_path_of_descriptor(fd, node->path))
        return false;
    return path_is_within(node->path, "/sys") || strcmp(node->path, "/dev") == 0;
}

/* Apart from the caller, so that other paths do not need its stack. */
__attribute__((noinline)) static bool lookup_relative(int directory, const char **path, int flags, struct node *node)
{
    char start[SYSFS_PATH_SIZE];
    bool is_virtual = sysfs_identify_directory(directory, node);

    if (is_virtual) {
        strcpy(start, node->path);
    } else if (directory == AT_FDCWD) {
        if (!(cwd_may_be_virtual() || sysfs_is_named_in(*path)) || !cwd_path(start, &is_virtual))
            return false;
    } else if (!sysfs_is_named_in(*path) || !real_path_of_descriptor(directory, start)) {
        return false;
    }
    return (is_virtual || sysfs_is_named_in(*path)) && sysfs_resolve(start, path, flags, node);
}

bool sysfs_lookup(int directory, const char **path, int flags, struct node *node)
{
    if (!*path || !**path)
        return false;
    bool ours;
    if (**path == '/')
        ours = sysfs_is_named_in(*path) && sysfs_resolve("", path, flags, node);
    else
        ours = lookup_relative(directory, path, flags, node);
    if (!ours)
        sysfs_note_path(*path);
    return ours;
}

bool sysfs_is_near(const char *path)
{
    struct node node;
    if (!sysfs_may_be_near(path))
        return false;
    const char *real = path;
    if (sysfs_lookup(AT_FDCWD, &real, 0, &node) || real != path)
        return true;
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool is_near = sysfs_identify_real_directory(fd, &node);
    sys_close(fd);
    return is_near;
}

static int open_memfd(const struct node *node, int flags)
{
    char name[sizeof MEMFD_PREFIX + SYSFS_PATH_SIZE], text[SYSFS_TEXT_SIZE];
    snprintf(name, sizeof name, MEMFD_PREFIX "%s", node->path);
    size_t length = sysfs_text(node, text, sizeof text);
    int fd = memfd_create(name, MFD_ALLOW_SEALING | (flags & O_CLOEXEC ? MFD_CLOEXEC : 0));
    if (fd < 0)
        return -1;
    BLOCK_SIGNALS_SCOPE();
    if (pwrite(fd, text, length, 0) < 0 || fchmod(fd, MARKED_MODE & ~S_IFMT) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) < 0) {
        int error = errno;
        sys_close(fd);
        return hook_fail(error);
    }
    if (node->type == S_IFDIR)
        directory_was_opened = true;
    else if (strstr(node->path, "counters/") && (size_t)fd < ARRAY_SIZE(may_be_counter))
        may_be_counter[fd] = true;
    return fd;
}

/* A sealed memfd cannot change, so a new one takes its place. */
__attribute__((noinline)) static void reopen(int fd, off_t offset)
{
    struct node node;
    if (!sysfs_identify_descriptor(fd, &node)) {
        may_be_counter[fd] = false;
        return;
    }
    if (offset == AT_FILE_POSITION)
        offset = lseek(fd, 0, SEEK_CUR);
    int fresh = offset == 0 ? open_memfd(&node, O_CLOEXEC) : -1;
    if (fresh < 0)
        return;
    syscall(SYS_dup3, fresh, fd, fcntl(fd, F_GETFD) == FD_CLOEXEC ? O_CLOEXEC : 0);
    sys_close(fresh);
}

void sysfs_refresh(int fd, off_t offset)
{
    if ((size_t)fd < ARRAY_SIZE(may_be_counter) && may_be_counter[fd])
        reopen(fd, offset);
}

int sysfs_open(const struct node *node, int flags)
{
    if (!node->type)
        return -1;
    if ((flags & O_CREAT) && (flags & O_EXCL))
        return hook_fail(EEXIST);
    if ((flags & O_DIRECTORY) && node->type != S_IFDIR)
        return hook_fail(ENOTDIR);
    if (flags & O_PATH)
        return open_memfd(node, flags);
    if (node->type == S_IFLNK)
        return hook_fail(ELOOP);
    if (strcmp(node->path, RDMA_CM_PATH) == 0)
        return rdma_cm_open(flags);
    /* Programs open a uverbs device only to see that they may. */
    if (node->type == S_IFCHR)
        return open("/dev/null", flags & ~O_CREAT);
    if ((flags & O_ACCMODE) != O_RDONLY)
        return hook_fail(node->type == S_IFDIR ? EISDIR : EACCES);
    return open_memfd(node, flags);
}

static mode_t permissions(mode_t type)
{
    switch (type) {
    case S_IFDIR:
        return 0555;
    case S_IFREG:
        return 0444;
    case S_IFCHR:
        return 0666;
    default:
        return 0777;
    }
}

/* FNV-1a. */
static ino_t inode_number(const char *path)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (; *path; path++)
        hash = (hash ^ (uint8_t)*path) * 0x100000001b3;
    return hash >> 16;
}

int sysfs_stat(const struct node *node, struct stat *status)
{
    if (!node->type)
        return -1;
    /* One link, even for a directory: tree walkers would take more as a count of its subdirectories. */
    *status = (struct stat){.st_ino = inode_number(node->path),
                            .st_mode = node->type | permissions(node->type),
                            .st_nlink = 1,
                            .st_size = node->type == S_IFREG ? 4096 : 0,
                            .st_blocks = 8, /* or cp takes the file to be sparse, and pads its copy */
                            .st_blksize = 4096};
    if (node->type == S_IFCHR)
        status->st_rdev = sysfs_device_number(node);
    return 0;
}

int sysfs_access(const struct node *node, int mode)
{
    if (!node->type)
        return -1;
    return (mode_t)mode & ~permissions(node->type) & S_IRWXO ? hook_fail(EACCES) : 0;
}
