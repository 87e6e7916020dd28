/* Counts system calls, in every thread. A program that uses it links to libseccomp. */
#pragma once

#include <seccomp.h>
#include <stdatomic.h>
#include <stdbool.h>

extern atomic_uint counted_calls;

/*
 * Loads and releases a filter, which must allow ioctl. Of the calls that it notifies, those that pass `counts` are
 * counted, or all if that is NULL. The caller is held meanwhile, and then goes on.
 */
void count_calls(scmp_filter_ctx filter, bool (*counts)(const struct seccomp_notif *call));
