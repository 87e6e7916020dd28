/* Listing the virtual tree's directories, and the real ones that it adds to. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "preload/device_name.h"
#include "preload/hook.h"
#include "preload/sysfs.h"

enum { DOT_ENTRIES = 2 };

/* Programs get its address plus one as their DIR pointer. libc's own are never odd. */
struct listing {
    struct node node;
    int fd;
    DIR *real; /* of a real directory, whose entries come first; otherwise NULL */
    bool real_ended;
    unsigned position; /* how many entries have been read */
    unsigned children; /* how many of those were the node's */
    struct dirent current;
};

static struct listing *listing_of(DIR *stream)
{
    return (uintptr_t)stream & 1 ? (void *)((char *)stream - 1) : NULL;
}

static DIR *start_listing(const struct node *node, int fd, DIR *real)
{
    struct listing *listing = malloc(sizeof *listing);
    if (!listing)
        return NULL;
    *listing = (struct listing){.node = *node, .fd = fd, .real = real};
    if (strcmp(node->path, SYSFS_CLASS_PATH) == 0)
        device_name_note_sysfs_list();
    return (void *)((char *)listing + 1);
}

/* Takes a stream of libc's, and returns it or a listing that holds it. */
static DIR *add_to_real(DIR *real)
{
    struct node node;
    if (!real || !sysfs_identify_real_directory(dirfd(real), &node))
        return real;
    return start_listing(&node, dirfd(real), real) ?: real;
}

HOOK(DIR *, opendir, const char *path)
{
    struct node node;
    if (!sysfs_lookup(AT_FDCWD, &path, 0, &node)) {
        DIR *real = NEXT(opendir)(path);
        return real && sysfs_may_be_near(path) ? add_to_real(real) : real;
    }
    int fd = sysfs_open(&node, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : start_listing(&node, fd, NULL);
    if (!stream && fd >= 0)
        close(fd);
    return stream;
}

HOOK(DIR *, fdopendir, int fd)
{
    struct node node;
    if (sysfs_identify_directory(fd, &node) && node.type == S_IFDIR)
        return start_listing(&node, fd, NULL);
    return add_to_real(NEXT(fdopendir)(fd));
}

HOOK(int, closedir, DIR *stream)
{
    struct listing *listing = listing_of(stream);
    if (!listing)
        return NEXT(closedir)(stream);
    int fd = listing->fd;
    DIR *real = listing->real;
    free(listing);
    return real ? NEXT(closedir)(real) : close(fd);
}

static struct dirent *describe(struct listing *listing, const struct node *node, const char *name)
{
    struct stat status;
    sysfs_stat(node, &status);
    struct dirent *entry = &listing->current;
    *entry = (struct dirent){status.st_ino, listing->position + 1, sizeof *entry, IFTODT(node->type), ""};
    snprintf(entry->d_name, sizeof entry->d_name, "%.255s", name);
    return entry;
}

static struct dirent *next_virtual_entry(struct listing *listing)
{
    if (!listing->real && listing->position < DOT_ENTRIES)
        return describe(listing, &listing->node, listing->position ? ".." : ".");

    struct node child;
    int saved_errno = errno;
    bool found = sysfs_child(&listing->node, listing->children, &child);
    errno = saved_errno;
    if (!found)
        return NULL;
    listing->children++;
    return describe(listing, &child, strrchr(child.path, '/') + 1);
}

HOOK(struct dirent *, readdir, DIR *stream)
{
    struct listing *listing = listing_of(stream);
    if (!listing)
        return NEXT(readdir)(stream);

    struct dirent *entry = NULL;
    while (listing->real && !listing->real_ended && !entry) {
        entry = NEXT(readdir)(listing->real);
        listing->real_ended = !entry;
        if (entry && sysfs_hides(listing->node.path, entry->d_name))
            entry = NULL;
    }
    if (!entry)
        entry = next_virtual_entry(listing);
    if (entry)
        listing->position++;
    return entry;
}
EXPORT_ALIAS(readdir64, readdir);

HOOK(int, readdir_r, DIR *stream, struct dirent *entry, struct dirent **result)
{
    if (!listing_of(stream))
        return NEXT(readdir_r)(stream, entry, result);
    const struct dirent *next = hook_readdir(stream);
    *result = next ? memcpy(entry, next, offsetof(struct dirent, d_name) + strlen(next->d_name) + 1) : NULL;
    return 0;
}
EXPORT_ALIAS(readdir64_r, readdir_r);

HOOK(int, dirfd, DIR *stream)
{
    return listing_of(stream) ? listing_of(stream)->fd : NEXT(dirfd)(stream);
}

HOOK(long, telldir, DIR *stream)
{
    return listing_of(stream) ? listing_of(stream)->position : NEXT(telldir)(stream);
}

HOOK(void, rewinddir, DIR *stream)
{
    struct listing *listing = listing_of(stream);
    if (!listing) {
        NEXT(rewinddir)(stream);
        return;
    }
    listing->position = listing->children = 0;
    listing->real_ended = false;
    if (listing->real)
        NEXT(rewinddir)(listing->real);
}

HOOK(void, seekdir, DIR *stream, long position)
{
    if (!listing_of(stream)) {
        NEXT(seekdir)(stream, position);
        return;
    }
    hook_rewinddir(stream);
    while (position > 0 && hook_readdir(stream))
        position--;
}

/* libc's scandir and glob call its own opendir, out of our reach. */

typedef int entry_filter(const struct dirent *);
typedef int entry_order(const void *, const void *);

static struct dirent *copy_entry(const struct dirent *entry)
{
    struct dirent *copy = calloc(1, sizeof *copy);
    return copy ? memcpy(copy, entry, offsetof(struct dirent, d_name) + strlen(entry->d_name)) : NULL;
}

static int scan(DIR *stream, struct dirent ***result, entry_filter *filter, entry_order *order)
{
    struct dirent **list = NULL;
    size_t count = 0;
    for (const struct dirent *entry; (entry = hook_readdir(stream));) {
        if (filter && !filter(entry))
            continue;
        struct dirent **longer = reallocarray(list, count + 1, sizeof *list);
        list = longer ?: list;
        if (!longer || !(list[count] = copy_entry(entry)))
            goto free_list;
        count++;
    }
    if (order && list)
        qsort(list, count, sizeof *list, order);
    *result = list;
    return (int)count;

free_list:
    while (count)
        free(list[--count]);
    free(list);
    return hook_fail(ENOMEM);
}

HOOK(int, scandirat, int directory, const char *path, struct dirent ***result, entry_filter *filter, entry_order *order)
{
    struct node node;
    if (!sysfs_may_be_near(path) && (*path == '/' || !sysfs_identify_directory(directory, &node)))
        return NEXT(scandirat)(directory, path, result, filter, order);

    int fd = openat(directory, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return -1;
    DIR *stream = hook_fdopendir(fd);
    if (!stream) {
        close(fd);
        return -1;
    }
    int count = scan(stream, result, filter, order);
    hook_closedir(stream);
    return count;
}
EXPORT_ALIAS(scandirat64, scandirat);

HOOK(int, scandir, const char *path, struct dirent ***result, entry_filter *filter, entry_order *order)
{
    if (!sysfs_may_be_near(path))
        return NEXT(scandir)(path, result, filter, order);
    return hook_scandirat(AT_FDCWD, path, result, filter, order);
}
EXPORT_ALIAS(scandir64, scandir);

static void *open_for_glob(const char *path)
{
    return hook_opendir(path);
}

static struct dirent *read_for_glob(void *stream)
{
    return hook_readdir(stream);
}

static void close_for_glob(void *stream)
{
    hook_closedir(stream);
}

HOOK(int, glob, const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
    if (!pattern || !found || (flags & GLOB_ALTDIRFUNC) || !sysfs_may_be_near(pattern))
        return NEXT(glob)(pattern, flags, on_error, found);
    found->gl_opendir = open_for_glob;
    found->gl_readdir = read_for_glob;
    found->gl_closedir = close_for_glob;
    found->gl_stat = stat;
    found->gl_lstat = lstat;
    int result = NEXT(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
    found->gl_flags &= ~GLOB_ALTDIRFUNC;
    return result;
}
EXPORT_ALIAS(glob64, glob);
