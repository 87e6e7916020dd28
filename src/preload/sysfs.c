#include "preload/sysfs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include "device/cm/rdma_cm.h"
#include "os/muffle.h"
#include "os/sys.h"
#include "preload/hook.h"
#include "wire/util.h"

#define MEMFD_PREFIX "uroce:"

/* The real mode of an open node. No ordinary file is sticky and unlinked as well. */
enum { MARKED_MODE = S_IFREG | S_ISVTX | 0444 };
enum { UVERBS_MAJOR = 231, UVERBS_FIRST_MINOR = 192, MISC_MAJOR = 10, RDMA_CM_MINOR = 58 };

/* Until then no descriptor needs a second look. */
static atomic_bool directory_was_opened;

/* Descriptors that were opened on a counter. They may have been closed since. */
static atomic_bool may_be_counter[4096];

static bool not_found(struct node *node, int error)
{
    node->type = 0;
    errno = error;
    return true;
}

static bool step_down(struct node *node, const char *name, size_t length)
{
    size_t skip = strlen(node->path) + 1;
    struct node child;
    for (unsigned position = 0; sysfs_child(node, position, &child); position++)
        if (strncmp(child.path + skip, name, length) == 0 && !child.path[skip + length]) {
            *node = child;
            return true;
        }
    return false;
}

/* Outside the tree, where `type` is 0, the walk only keeps the path's text. */
static bool step_outside(struct node *node, const char *name, size_t length)
{
    size_t used = strlen(node->path);
    if (used + 1 + length >= sizeof node->path)
        return false;
    node->path[used] = '/';
    *(char *)mempcpy(node->path + used + 1, name, length) = '\0';
    sysfs_root(node);
    return true;
}

static bool walk(const char **path, int flags, struct node *node);

/* Nodes do not know their parents, so this walks down again from the top. */
static void step_up(struct node *node)
{
    char parent[SYSFS_PATH_SIZE];
    *(strrchr(strcpy(parent, node->path), '/') ?: parent) = '\0';
    if (!walk(&(const char *){parent}, 0, node)) {
        node->type = 0;
        strcpy(node->path, parent);
    }
}

/* The rest of the path is the kernel's to resolve, from where the node's path says. */
static bool leave_tree(const char **path, const char *rest, struct node *node)
{
    if (strlen(node->path) + strlen(rest) >= sizeof node->path)
        return not_found(node, ENAMETOOLONG);
    *path = strcat(node->path, rest);
    return false;
}

/* As sysfs_lookup, for an absolute path. */
static bool walk(const char **path, int flags, struct node *node)
{
    node->type = 0;
    node->path[0] = '\0';
    bool entered = false;
    const char *rest = *path;
    while (*rest && (!node->type || node->type == S_IFDIR)) {
        const char *name = rest + strspn(rest, "/");
        size_t length = strcspn(name, "/");
        rest = name + length;
        if (length == 0 || (length == 1 && name[0] == '.'))
            continue;
        if (length == 2 && name[0] == '.' && name[1] == '.')
            step_up(node);
        else if (node->type && !step_down(node, name, length))
            return not_found(node, ENOENT);
        else if (!node->type && !step_outside(node, name, length))
            return false;
        entered |= node->type != 0;
    }
    if (!node->type)
        return entered && leave_tree(path, rest[-1] == '/' || !node->path[0] ? "/" : "", node);
    if (node->type == S_IFLNK && (*rest || !(flags & AT_SYMLINK_NOFOLLOW))) {
        sysfs_text(node, node->path);
        return leave_tree(path, rest, node);
    }
    return *rest ? not_found(node, ENOTDIR) : true;
}

static bool read_descriptor_link(int fd, char target[SYSFS_PATH_SIZE])
{
    char link[40] = "/proc/thread-self/cwd";
    if (fd != AT_FDCWD)
        snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    int saved_errno = errno;
    long length = syscall(SYS_readlinkat, AT_FDCWD, link, target, SYSFS_PATH_SIZE);
    errno = saved_errno;
    if (length < 0 || length == SYSFS_PATH_SIZE)
        return false;
    target[length] = '\0';
    return true;
}

bool sysfs_identify(int fd, mode_t mode, nlink_t links, struct node *node)
{
    static const char prefix[] = "/memfd:" MEMFD_PREFIX;
    char target[SYSFS_PATH_SIZE] = "";
    if (mode != MARKED_MODE || links || !read_descriptor_link(fd, target) ||
        strncmp(target, prefix, strlen(prefix)) != 0)
        return false;
    *(strstr(target, " (deleted)") ?: target + strlen(target)) = '\0';
    return walk(&(const char *){target + strlen(prefix)}, AT_SYMLINK_NOFOLLOW, node) && node->type;
}

static bool identify(int fd, struct node *node)
{
    struct stat real;
    return syscall(SYS_fstat, fd, &real) == 0 && sysfs_identify(fd, real.st_mode, real.st_nlink, node);
}

bool sysfs_identify_directory(int fd, struct node *node)
{
    return fd >= 0 && directory_was_opened && identify(fd, node);
}

/* Apart from the caller, so that other paths do not need its stack. */
__attribute__((noinline)) static bool walk_from(const char **path, int flags, struct node *node)
{
    char joined[2 * SYSFS_PATH_SIZE];
    const char *absolute = joined;
    if (snprintf(joined, sizeof joined, "%s/%s", node->path, *path) >= (int)sizeof joined)
        return false;
    bool ours = walk(&absolute, flags, node);
    if (absolute != joined)
        *path = absolute;
    return ours;
}

bool sysfs_lookup(int directory, const char **path, int flags, struct node *node)
{
    if (!*path || !**path)
        return false;
    bool may_enter = strstr(*path, "infiniband");
    if (**path == '/')
        return may_enter && walk(path, flags, node);
    if (sysfs_identify_directory(directory, node) || (may_enter && read_descriptor_link(directory, node->path)))
        return walk_from(path, flags, node);
    return false;
}

static int open_memfd(const struct node *node, int flags)
{
    char name[sizeof MEMFD_PREFIX + SYSFS_PATH_SIZE], text[SYSFS_TEXT_SIZE];
    snprintf(name, sizeof name, MEMFD_PREFIX "%s", node->path);
    sysfs_text(node, text);
    int fd = memfd_create(name, MFD_ALLOW_SEALING | (flags & O_CLOEXEC ? MFD_CLOEXEC : 0));
    if (fd < 0)
        return -1;
    MUFFLE_SCOPE();
    if (pwrite(fd, text, strlen(text), 0) < 0 || fchmod(fd, MARKED_MODE & ~S_IFMT) < 0 ||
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
    if (!identify(fd, &node)) {
        may_be_counter[fd] = false;
        return;
    }
    int fresh = (offset == AT_FILE_POSITION ? lseek(fd, 0, SEEK_CUR) : offset) == 0 ? open_memfd(&node, O_CLOEXEC) : -1;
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
    return type == S_IFDIR ? 0555 : type == S_IFREG ? 0444 : type == S_IFCHR ? 0666 : 0777;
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
        status->st_rdev =
            node->device ? makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + node->index) : makedev(MISC_MAJOR, RDMA_CM_MINOR);
    return 0;
}

int sysfs_access(const struct node *node, int mode)
{
    if (!node->type)
        return -1;
    return (mode_t)mode & ~permissions(node->type) & S_IRWXO ? hook_fail(EACCES) : 0;
}
