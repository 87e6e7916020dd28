/* ftw and nftw, for walks that may meet the virtual tree. libc's call its own opendir and stat, out of our reach. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "preload/hook.h"
#include "preload/sysfs.h"

typedef int ftw_function(const char *path, const struct stat *status, int kind);
typedef int nftw_function(const char *path, const struct stat *status, int kind, struct FTW *place);

struct walk {
    ftw_function *ftw; /* one of the two is set */
    nftw_function *nftw;
    int flags;
    int origin; /* the directory that paths are relative to */
    dev_t file_system;
    void *visited; /* a tsearch tree of directories, when links are followed */
    char path[PATH_MAX];
};

struct identity {
    dev_t device;
    ino_t inode;
};

static int visit(struct walk *walk, struct FTW place);

static int compare_identities(const void *first, const void *second)
{
    return memcmp(first, second, sizeof(struct identity));
}

/* Returns 1 the first time, then 0; or -1. */
static int mark_visited(struct walk *walk, const struct stat *status)
{
    struct identity *identity = malloc(sizeof *identity);
    if (!identity)
        return -1;
    *identity = (struct identity){status->st_dev, status->st_ino};
    struct identity **found = tsearch(identity, &walk->visited, compare_identities);
    if (found && *found == identity)
        return 1;
    free(identity);
    return found ? 0 : -1;
}

/* For FTW_CHDIR. Changes to the directory that the first `length` bytes of the path name. */
static int change_directory(struct walk *walk, size_t length)
{
    if (fchdir(walk->origin) < 0)
        return -1;
    char cut = walk->path[length];
    walk->path[length] = '\0';
    int result = length ? chdir(walk->path) : 0;
    walk->path[length] = cut;
    return result;
}

static int report(struct walk *walk, const struct stat *status, int kind, struct FTW place)
{
    if (walk->ftw)
        return walk->ftw(walk->path, status, kind == FTW_SLN ? FTW_NS : kind);
    size_t folder = kind == FTW_DP ? strlen(walk->path) : (size_t)place.base;
    if ((walk->flags & FTW_CHDIR) && change_directory(walk, folder) < 0)
        return -1;
    return walk->nftw(walk->path, status, kind, &place);
}

static bool asks_for(const struct walk *walk, int result, int action)
{
    return (walk->flags & FTW_ACTIONRETVAL) && result == action;
}

static int is_not_dots(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int visit_children(struct walk *walk, struct dirent **children, int count, int level)
{
    size_t length = strlen(walk->path);
    size_t base = walk->path[length - 1] == '/' ? length : length + 1;
    int result = 0;

    for (int i = 0; i < count && result == 0; i++) {
        if (base + strlen(children[i]->d_name) >= sizeof walk->path)
            return hook_fail(ENAMETOOLONG);
        walk->path[base - 1] = '/';
        strcpy(walk->path + base, children[i]->d_name);
        result = visit(walk, (struct FTW){.base = (int)base, .level = level});
        walk->path[length] = '\0';
    }
    return asks_for(walk, result, FTW_SKIP_SIBLINGS) ? 0 : result;
}

/* A directory is read whole, so the walk holds no descriptor while it is below. */
static int visit_directory(struct walk *walk, const struct stat *status, struct FTW place)
{
    int is_new = walk->flags & FTW_PHYS ? 1 : mark_visited(walk, status);
    if (is_new <= 0)
        return is_new;
    struct dirent **children;
    int count = scandirat(walk->origin, walk->path, &children, is_not_dots, NULL);
    if (count < 0)
        return errno == EACCES ? report(walk, status, FTW_DNR, place) : -1;

    int result = walk->flags & FTW_DEPTH ? 0 : report(walk, status, FTW_D, place);
    if (result == 0)
        result = visit_children(walk, children, count, place.level + 1);
    if (result == 0 && (walk->flags & FTW_DEPTH))
        result = report(walk, status, FTW_DP, place);
    while (count)
        free(children[--count]);
    free(children);
    return result;
}

/* One of the FTW_ kinds, or -1 for an error that ends the walk. */
static int examine(const struct walk *walk, int level, struct stat *status)
{
    if (fstatat(walk->origin, walk->path, status, walk->flags & FTW_PHYS ? AT_SYMLINK_NOFOLLOW : 0) == 0) {
        if (S_ISDIR(status->st_mode))
            return FTW_D;
        return S_ISLNK(status->st_mode) ? FTW_SL : FTW_F;
    }
    if (errno != ENOENT && errno != EACCES)
        return -1;
    if (fstatat(walk->origin, walk->path, status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(status->st_mode))
        return FTW_SLN;
    return level ? FTW_NS : -1;
}

static int visit(struct walk *walk, struct FTW place)
{
    struct stat status = {0};
    int kind = examine(walk, place.level, &status);
    if (kind < 0)
        return -1;
    if (place.level == 0)
        walk->file_system = status.st_dev;
    if ((walk->flags & FTW_MOUNT) && kind != FTW_NS && status.st_dev != walk->file_system)
        return 0;
    int result = kind == FTW_D ? visit_directory(walk, &status, place) : report(walk, &status, kind, place);
    return asks_for(walk, result, FTW_SKIP_SUBTREE) ? 0 : result;
}

static int walk_from(struct walk *walk, const char *root)
{
    size_t length = strlen(root);
    while (length > 1 && root[length - 1] == '/')
        length--;
    if (length >= sizeof walk->path)
        return hook_fail(ENAMETOOLONG);
    memcpy(walk->path, root, length);
    walk->origin = walk->flags & FTW_CHDIR ? open(".", O_PATH | O_DIRECTORY | O_CLOEXEC) : AT_FDCWD;
    if (walk->origin == -1)
        return -1;

    const char *slash = strrchr(walk->path, '/');
    int result = visit(walk, (struct FTW){.base = slash ? (int)(slash + 1 - walk->path) : 0});
    int error = errno;
    if (walk->flags & FTW_CHDIR) {
        if (fchdir(walk->origin) < 0)
            result = -1;
        close(walk->origin);
    }
    tdestroy(walk->visited, free);
    errno = error;
    return asks_for(walk, result, FTW_SKIP_SIBLINGS) ? 0 : result;
}

HOOK(int, ftw, const char *root, ftw_function *function, int descriptors)
{
    if (!sysfs_is_near(root))
        return NEXT(ftw)(root, function, descriptors);
    return walk_from(&(struct walk){.ftw = function}, root);
}
EXPORT_ALIAS(ftw64, ftw);

/* Before glibc 2.36 RTLD_NEXT finds a symbol's oldest version, and that nftw ignores FTW_ACTIONRETVAL. */
static void *_Atomic next_nftw;

EXPORT(int, nftw, const char *root, nftw_function *function, int descriptors, int flags)
{
    if (!next_nftw)
        next_nftw = dlvsym(RTLD_NEXT, "nftw", "GLIBC_2.3.3");
    if (!sysfs_is_near(root))
        return NEXT(nftw)(root, function, descriptors, flags);
    if (flags & ~(FTW_PHYS | FTW_MOUNT | FTW_CHDIR | FTW_DEPTH | FTW_ACTIONRETVAL))
        return hook_fail(EINVAL);
    return walk_from(&(struct walk){.nftw = function, .flags = flags}, root);
}
EXPORT_ALIAS(nftw64, nftw);
