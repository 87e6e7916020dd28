/* What the virtual tree contains: the devices' folders in /sys, laid out as Linux does it, and /dev/infiniband. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

enum { SYSFS_TEXT_SIZE = 4096, SYSFS_PATH_SIZE = 512 };

/* One file or directory. It holds no resource. */
struct node {
    const struct entry *entry;
    struct device *device; /* that it is under, if any */
    unsigned index;        /* among the nodes that share its entry */
    mode_t type;           /* S_IFDIR, S_IFREG, S_IFLNK or S_IFCHR; 0 after a failed lookup */
    char path[SYSFS_PATH_SIZE];
};

/* False if no component of the path is a name by which the tree is entered, or one that it hides. No system call. */
bool sysfs_is_named_in(const char *path);

/*
 * Finds the directory's child at this position. False past the last. A parent whose type is 0 stands for the real
 * directory at its path, and its children are those that the tree adds to it.
 */
bool sysfs_child(const struct node *parent, unsigned position, struct node *child);

/* Whether a name in this real directory would lead to the kernel's own RDMA devices. */
bool sysfs_hides(const char *directory, const char *name);

/* A file's present contents, or a link's target, cut to fit and followed by a zero byte. Returns their length. */
size_t sysfs_text(const struct node *node, char *text, size_t size);

/* Whether `path` is `directory` or is inside it. */
bool path_is_within(const char *path, const char *directory);

/* A character device's number. */
dev_t sysfs_device_number(const struct node *node);

#define SYSFS_CLASS_PATH "/sys/class/infiniband"
#define RDMA_CM_PATH "/dev/infiniband/rdma_cm"
