#include "preload/sysfs_path.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "preload/device_name.h"
#include "preload/real_file.h"

/* Outside the tree the node's type is 0, and only its path is kept: the empty string for the root. */
struct walk {
    struct node *node;
    bool entered; /* the kernel cannot resolve the path as it was given */
};

/* The functions that return int give 0 or an errno. */
static int walk_along(struct walk *walk, const char *path, bool follow_last);

static void go_to_root(struct node *node)
{
    node->type = 0;
    node->path[0] = '\0';
}

static bool go_to_child(struct node *node, const char *name, size_t length)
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

static int step_inside(struct node *node, const char *name, size_t length)
{
    if (go_to_child(node, name, length))
        return 0;
    if (strcmp(node->path, SYSFS_CLASS_PATH) == 0)
        device_name_note_sysfs_miss(name, length);
    return ENOENT;
}

static int step_outside(struct walk *walk, const char *name, size_t length)
{
    struct node *node = walk->node;
    char *end = strchr(node->path, '\0');
    if (strlen(node->path) + 1 + length >= sizeof node->path)
        return ENAMETOOLONG;

    /* The name waits behind the end of the path until it is known to be a real one. */
    char *copy = end + 1;
    *(char *)mempcpy(copy, name, length) = '\0';
    if (sysfs_is_named_in(copy) && go_to_child(node, name, length)) {
        walk->entered = true;
        return 0;
    }
    if (sysfs_hides(node->path, copy)) {
        walk->entered = true;
        return ENOENT;
    }
    *end = '/';
    return 0;
}

/* Nodes do not know their parents, so this walks down again from the top. */
static int step_up(struct walk *walk)
{
    char parent[SYSFS_PATH_SIZE];
    strcpy(parent, walk->node->path);
    /* A real directory may have been reached through a link. */
    if (!walk->node->type && (walk->entered || path_is_within(parent, "/sys")))
        real_path_resolve(parent);
    *(strrchr(parent, '/') ?: parent) = '\0';
    go_to_root(walk->node);
    return walk_along(walk, parent, true);
}

/* The tree's links form no loop. */
static int follow_link(struct walk *walk)
{
    char target[SYSFS_PATH_SIZE];
    sysfs_text(walk->node, target, sizeof target);
    int error = 0;
    if (target[0] == '/')
        go_to_root(walk->node);
    else
        error = step_up(walk);
    return error ?: walk_along(walk, target, true);
}

static int step(struct walk *walk, const char *name, size_t length)
{
    if (walk->node->type && walk->node->type != S_IFDIR)
        return ENOTDIR;
    if (length == 0 || (length == 1 && name[0] == '.'))
        return 0;
    if (length == 2 && name[0] == '.' && name[1] == '.')
        return step_up(walk);
    return walk->node->type ? step_inside(walk->node, name, length) : step_outside(walk, name, length);
}

static int walk_along(struct walk *walk, const char *path, bool follow_last)
{
    while (*path) {
        const char *name = path + strspn(path, "/");
        path = strchrnul(name, '/');
        int error = step(walk, name, (size_t)(path - name));
        if (!error && walk->node->type == S_IFLNK && (*path || follow_last))
            error = follow_link(walk);
        if (error)
            return error;
    }
    return 0;
}

/* The kernel takes over from the node's path. A final "/" or "/." makes it follow a link and want a directory. */
static int finish_outside(struct node *node, const char *path)
{
    const char *last = strrchr(path, '/');
    if (node->path[0] && (!last || (last[1] && strcmp(last, "/.") != 0)))
        return 0;
    size_t length = strlen(node->path);
    if (length + 1 >= sizeof node->path)
        return ENAMETOOLONG;
    strcpy(node->path + length, "/");
    return 0;
}

bool sysfs_resolve(const char *start, const char **path, int flags, struct node *node)
{
    struct walk walk = {.node = node};
    int saved_errno = errno;

    go_to_root(node);
    int error = walk_along(&walk, start, true) ?: walk_along(&walk, *path, !(flags & AT_SYMLINK_NOFOLLOW));
    errno = saved_errno;
    if (!walk.entered)
        return false;
    if (!error && !node->type)
        error = finish_outside(node, *path);
    if (error) {
        node->type = 0;
        errno = error;
        return true;
    }
    if (!node->type)
        *path = node->path;
    return node->type != 0;
}
