/*
 * fts, for walks that may meet the virtual tree. libc's calls its own opendir and stat, out of our reach. Ours never
 * changes directory, as with FTS_NOCHDIR, so fts_accpath is the whole path.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "preload/hook.h"
#include "preload/sysfs.h"

typedef int entry_order(const FTSENT **, const FTSENT **);

/* An option that libc refuses marks a stream as ours. */
enum { OUR_STREAM = 1 << 30 };

/*
 * `fts_cur` is the entry last returned, at first one that stands before the roots. It, its ancestors and their later
 * siblings are allocated, and so is `fts_child`, the list of its children if the program has asked for that.
 */
struct stream {
    FTS public;
    entry_order *order;
};

static bool is_ours(const FTS *fts)
{
    return fts->fts_options & OUR_STREAM;
}

static void free_list(FTSENT *entry)
{
    while (entry) {
        FTSENT *next = entry->fts_link;
        free(entry);
        entry = next;
    }
}

/* One block holds the entry, which ends with its name, then its status and its path. */
static FTSENT *make_entry(FTSENT *parent, const char *name)
{
    const char *folder = parent ? parent->fts_path : "";
    const char *slash = *folder && folder[strlen(folder) - 1] != '/' ? "/" : "";
    size_t path_length = strlen(folder) + strlen(slash) + strlen(name);
    if (path_length >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return NULL;
    }
    size_t align = _Alignof(struct stat);
    size_t status_offset = (sizeof(FTSENT) + strlen(name) + align) / align * align;
    char *block = calloc(1, status_offset + sizeof(struct stat) + path_length + 1);
    if (!block)
        return NULL;

    FTSENT *entry = (void *)block;
    entry->fts_statp = (void *)(block + status_offset);
    entry->fts_path = entry->fts_accpath = (char *)(entry->fts_statp + 1);
    entry->fts_pathlen = (unsigned short)snprintf(entry->fts_path, path_length + 1, "%s%s%s", folder, slash, name);
    entry->fts_parent = parent;
    entry->fts_level = (short)(parent ? parent->fts_level + 1 : FTS_ROOTPARENTLEVEL);
    entry->fts_instr = FTS_NOINSTR;
    entry->fts_namelen = (unsigned short)strlen(name);
    strcpy(block + offsetof(FTSENT, fts_name), name);
    return entry;
}

static bool is_dots(const char *name)
{
    return strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
}

static unsigned short classify_directory(FTSENT *entry)
{
    entry->fts_dev = entry->fts_statp->st_dev;
    entry->fts_ino = entry->fts_statp->st_ino;
    entry->fts_nlink = entry->fts_statp->st_nlink;
    if (entry->fts_level > FTS_ROOTLEVEL && is_dots(entry->fts_name))
        return FTS_DOT;
    for (FTSENT *above = entry->fts_parent; above->fts_level >= FTS_ROOTLEVEL; above = above->fts_parent)
        if (above->fts_ino == entry->fts_ino && above->fts_dev == entry->fts_dev) {
            entry->fts_cycle = above;
            return FTS_DC;
        }
    return FTS_D;
}

/* Reads the entry's status, and returns its fts_info. */
static unsigned short classify(const FTS *fts, FTSENT *entry, bool follow)
{
    struct stat *status = entry->fts_statp;
    follow |= (fts->fts_options & FTS_LOGICAL) != 0;
    if (fstatat(AT_FDCWD, entry->fts_path, status, follow ? 0 : AT_SYMLINK_NOFOLLOW) < 0) {
        int error = errno;
        if (follow && lstat(entry->fts_path, status) == 0)
            return FTS_SLNONE;
        entry->fts_errno = error;
        return FTS_NS;
    }
    if (S_ISDIR(status->st_mode))
        return classify_directory(entry);
    if (S_ISLNK(status->st_mode))
        return FTS_SL;
    return S_ISREG(status->st_mode) ? FTS_F : FTS_DEFAULT;
}

/* Adds an entry to a list, at the end or where the program's order puts it. */
static bool add_entry(FTS *fts, FTSENT **list, FTSENT *parent, const char *name)
{
    entry_order *order = ((struct stream *)fts)->order;
    FTSENT *entry = make_entry(parent, name);
    if (!entry)
        return false;
    entry->fts_info = classify(fts, entry, entry->fts_level == FTS_ROOTLEVEL && (fts->fts_options & FTS_COMFOLLOW));
    while (*list && (!order || order((const FTSENT **)list, (const FTSENT **)&entry) <= 0))
        list = &(*list)->fts_link;
    entry->fts_link = *list;
    *list = entry;
    return true;
}

/* Lists the current directory in `fts_child`. Returns 0 or an errno. */
static int read_children(FTS *fts)
{
    free_list(fts->fts_child);
    fts->fts_child = NULL;
    DIR *directory = opendir(fts->fts_cur->fts_path);
    if (!directory)
        return errno;
    int error = 0;
    for (const struct dirent *child; !error && (child = readdir(directory));) {
        if (is_dots(child->d_name) && !(fts->fts_options & FTS_SEEDOT))
            continue;
        if (!add_entry(fts, &fts->fts_child, fts->fts_cur, child->d_name))
            error = errno;
    }
    closedir(directory);
    return error;
}

HOOK(int, fts_close, FTS *fts)
{
    if (!is_ours(fts))
        return NEXT(fts_close)(fts);
    free_list(fts->fts_child);
    for (FTSENT *entry = fts->fts_cur, *parent; entry; entry = parent) {
        parent = entry->fts_parent;
        free_list(entry);
    }
    free(fts);
    return 0;
}
EXPORT_ALIAS(fts64_close, fts_close);

static bool any_is_near(char *const *roots)
{
    for (; *roots; roots++)
        if (sysfs_is_near(*roots))
            return true;
    return false;
}

static bool add_roots(FTS *fts, char *const *roots)
{
    FTSENT *top = fts->fts_cur = make_entry(NULL, "");
    FTSENT *start = top ? make_entry(top, "") : NULL;
    if (!start)
        return false;
    start->fts_info = FTS_INIT;
    fts->fts_cur = start;
    for (; *roots; roots++)
        if (!add_entry(fts, &start->fts_link, top, *roots))
            return false;
    return true;
}

HOOK(FTS *, fts_open, char *const *roots, int options, entry_order *order)
{
    if ((options & ~FTS_OPTIONMASK) || !any_is_near(roots))
        return NEXT(fts_open)(roots, options, order);
    struct stream *stream = malloc(sizeof *stream);
    if (!stream)
        return NULL;
    *stream = (struct stream){.public.fts_options = options | FTS_NOCHDIR | OUR_STREAM, .order = order};
    if (add_roots(&stream->public, roots))
        return &stream->public;
    hook_fts_close(&stream->public);
    return NULL;
}
EXPORT_ALIAS(fts64_open, fts_open);

/* A root is named by its whole path until it is visited, and then by the last component. */
static void shorten_name(FTSENT *root)
{
    char *name = (char *)root + offsetof(FTSENT, fts_name);
    const char *slash = strrchr(name, '/');
    if (!slash || !name[1])
        return;
    root->fts_namelen = (unsigned short)strlen(slash + 1);
    memmove(name, slash + 1, root->fts_namelen + 1);
}

/* Makes an entry current, and carries out an FTS_FOLLOW that was set while it was in a list of children. */
static FTSENT *arrive(FTS *fts, FTSENT *entry)
{
    if (entry->fts_instr == FTS_FOLLOW) {
        entry->fts_instr = FTS_NOINSTR;
        entry->fts_info = classify(fts, entry, true);
    }
    if (entry->fts_level == FTS_ROOTLEVEL) {
        fts->fts_dev = entry->fts_dev;
        shorten_name(entry);
    }
    return fts->fts_cur = entry;
}

/* The directory's first child, or the directory again if there is none to visit. */
static FTSENT *descend(FTS *fts, FTSENT *directory, bool skip)
{
    if ((fts->fts_options & FTS_XDEV) && directory->fts_dev != fts->fts_dev)
        skip = true;
    int error = skip || fts->fts_child ? 0 : read_children(fts);
    FTSENT *children = fts->fts_child;
    fts->fts_child = NULL;
    if (children && !skip && !error)
        return arrive(fts, children);
    free_list(children);
    directory->fts_errno = error;
    directory->fts_info = error ? FTS_DNR : FTS_DP;
    return directory;
}

/* The next sibling, or else the parent for its second visit, or else NULL. */
static FTSENT *advance(FTS *fts, FTSENT *entry)
{
    FTSENT *parent = entry->fts_parent;
    do {
        FTSENT *next = entry->fts_link;
        free(entry);
        entry = next;
    } while (entry && entry->fts_instr == FTS_SKIP);
    if (entry)
        return arrive(fts, entry);
    if (parent->fts_level == FTS_ROOTPARENTLEVEL) {
        free(parent);
        errno = 0;
        return fts->fts_cur = NULL;
    }
    parent->fts_info = FTS_DP;
    return fts->fts_cur = parent;
}

HOOK(FTSENT *, fts_read, FTS *fts)
{
    if (!is_ours(fts))
        return NEXT(fts_read)(fts);
    FTSENT *entry = fts->fts_cur;
    if (!entry)
        return NULL;
    int instruction = entry->fts_instr;
    entry->fts_instr = FTS_NOINSTR;

    bool is_link = entry->fts_info == FTS_SL || entry->fts_info == FTS_SLNONE;
    if (instruction == FTS_AGAIN || (instruction == FTS_FOLLOW && is_link)) {
        entry->fts_info = classify(fts, entry, instruction == FTS_FOLLOW);
        return arrive(fts, entry);
    }
    return entry->fts_info == FTS_D ? descend(fts, entry, instruction == FTS_SKIP) : advance(fts, entry);
}
EXPORT_ALIAS(fts64_read, fts_read);

HOOK(FTSENT *, fts_children, FTS *fts, int instruction)
{
    if (!is_ours(fts))
        return NEXT(fts_children)(fts, instruction);
    errno = instruction && instruction != FTS_NAMEONLY ? EINVAL : 0;
    if (errno || !fts->fts_cur)
        return NULL;
    if (fts->fts_cur->fts_info == FTS_INIT)
        return fts->fts_cur->fts_link;
    if (fts->fts_cur->fts_info != FTS_D)
        return NULL;
    errno = read_children(fts);
    return errno ? NULL : fts->fts_child;
}
EXPORT_ALIAS(fts64_children, fts_children);

/* libc's fts_set only writes to the entry, so it serves our streams too. */
