/* Questions for the kernel about files, which go round the virtual tree. Each keeps errno. */
#pragma once

#include <stdbool.h>

#include "preload/sysfs_tree.h"

bool real_file_exists(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* What /proc gives as the path of a descriptor, or of the working directory for AT_FDCWD. */
bool real_path_of_descriptor(int fd, char path[SYSFS_PATH_SIZE]);

/* Replaces a directory's path by one without links. Leaves it alone on failure. */
void real_path_resolve(char path[SYSFS_PATH_SIZE]);
