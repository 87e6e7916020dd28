/* Small steps of building a lab. Each exits if it fails. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

/* Creates or replaces a file. */
FILE *begin_file(const char *path, mode_t mode);
void end_file(FILE *file);

/* The same with one text. */
void write_file(const char *path, mode_t mode, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* It may exist already. */
void make_folder(const char *path);

/* With the mounts below it. Does nothing if there is no `target`. */
void bind_over(const char *source, const char *target);

void mount_tmpfs(const char *target);

/* A fresh proc or sysfs, for our namespaces. */
void mount_again(const char *type, const char *target);

/* Waits for the lock that workers take to change the lab. It lasts until the descriptor is closed. */
int lock_path(const char *path);
