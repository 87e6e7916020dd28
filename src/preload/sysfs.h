/*
 * Paths and descriptors in the virtual tree. An open node is a memfd that is named after its path, so it needs no
 * table and survives dup, fork and exec.
 */
#pragma once

#include <sys/stat.h>

#include "preload/sysfs_tree.h"

/*
 * Returns false if the path is not in the tree, and the caller then passes `*path` to libc: it has been changed, to
 * point into `node`, if it led through the tree and out again. Otherwise fills in `node`, whose type is 0, with errno
 * set, if there is no such file. Of the flags only AT_SYMLINK_NOFOLLOW matters.
 *
 * For a path that has nothing to do with the tree this is a string search, and async-signal-safe.
 */
bool sysfs_lookup(int directory, const char **path, int flags, struct node *node);

/* Whether `fd`, whose real mode and link count are given, is an open node. Makes no call if those rule it out. */
bool sysfs_identify(int fd, mode_t mode, nlink_t links, struct node *node);

bool sysfs_identify_descriptor(int fd, struct node *node);

/* Whether `fd` is a node, in a process that has opened one of the tree's directories. */
bool sysfs_identify_directory(int fd, struct node *node);

/*
 * Whether `fd` is a real directory whose listing the tree may change. `node` then has its path and the type 0. Makes
 * no call until the process has used a path that leads into /sys or to /dev, which sysfs_lookup notes.
 */
bool sysfs_identify_real_directory(int fd, struct node *node);
void sysfs_note_path(const char *path);

/* False if a path or a pattern certainly begins neither in the tree nor in such a directory. No system call. */
bool sysfs_may_be_near(const char *path);

/* Whether the path is in the tree, or is a directory that sysfs_identify_real_directory accepts. */
bool sysfs_is_near(const char *path);

/* If `fd` is an open counter, a read from the start then gives the present value. Cheap for any other descriptor. */
void sysfs_refresh(int fd, off_t offset);

enum { AT_FILE_POSITION = -1 }; /* as an offset */

/* These behave as the system calls do, and return -1 for the node of a failed lookup. */
int sysfs_open(const struct node *node, int flags);
int sysfs_stat(const struct node *node, struct stat *status);
int sysfs_access(const struct node *node, int mode);
