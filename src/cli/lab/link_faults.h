/* The forms of `uroce fault` that act on a lab's links. */
#pragma once

#include <stdbool.h>

#define LAB_FAULT_HELP                                                                                                 \
    "\nInside a lab, on the links themselves:\n"                                                                       \
    "  uroce fault partition host1,host2 host3   drop everything between two lists of hosts\n"                         \
    "  uroce fault heal                          end all partitions\n"                                                 \
    "  uroce fault HOST port down|up [DEVICE]    pull a host's cables, or put them back\n"                             \
    "  uroce fault HOST                          show its ports and partitions\n"

/* Whether the arguments, which end with NULL, are one of those forms rather than a process ID. */
bool lab_fault_is_meant(char **words);

/* Returns the exit status. */
int lab_fault(char **words);
