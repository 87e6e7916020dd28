/*
 * Tells a program that wants a device by a name that none has. Programs compare the names themselves, so no call
 * fails: the evidence is in the command line, the environment and the way that the program ends.
 */
#pragma once

#include <stddef.h>

/* The code at `caller` has called ibv_get_device_list, and there is a device. */
void device_name_note_list(const void *caller);
void device_name_note_open(void);

/* The program has read the folder /sys/class/infiniband, or has looked there for a name in vain. */
void device_name_note_sysfs_list(void);
void device_name_note_sysfs_miss(const char *name, size_t length);

/* The program is ending with an error. Takes no lock. */
void device_name_explain_failure(void);
