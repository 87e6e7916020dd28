/*
 * A copy of a few bytes that may fault, and needs no set-up: the fault handler knows its instructions. Where there is
 * none, SHORT_COPY_SIZE is 0 and memory.c's guarded copies serve.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define SHORT_COPY_WOULD_HIDE_ERRORS
#endif
#endif

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(SHORT_COPY_WOULD_HIDE_ERRORS)
#define SHORT_COPY_SIZE 96
#else
#define SHORT_COPY_SIZE 0
#endif

/* Stores ascend, and the last 8 bytes of 8 or more are one store. False after a fault. */
bool short_copy(void *to, const void *from, size_t size);

/* Where a thread goes on that has faulted at this instruction, or 0 if that is not short_copy's. */
uintptr_t short_copy_recovery(uintptr_t instruction);
