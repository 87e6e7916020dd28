/* Real files in a host's /sys/class, for programs that do not use libc. They are a copy of what the library shows. */
#pragma once

#include <stdbool.h>

/* Both are for the host that we are on. */
bool sysfs_copy_exists(void);
void sysfs_copy_write(void);
