/*
 * A working directory in the virtual tree. The kernel's is then a removed directory whose path ends with the virtual
 * one. So it needs no variable, leaves no file, and passes to children however they are started. A call that we do
 * not stand in for finds it empty, and can create nothing there.
 */
#pragma once

#include "preload/sysfs_tree.h"

/* False if the working directory is certainly a real one. Makes no system call. */
bool cwd_may_be_virtual(void);

/* The working directory's path as the program should see it, and whether it is virtual. Keeps errno. */
bool cwd_path(char path[SYSFS_PATH_SIZE], bool *is_virtual);
