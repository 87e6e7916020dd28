/* Path resolution through the virtual tree. */
#pragma once

#include "preload/sysfs_tree.h"

/* As sysfs_lookup, for a path that is taken from the directory `start`, which is real or virtual and has no links. */
bool sysfs_resolve(const char *start, const char **path, int flags, struct node *node);
