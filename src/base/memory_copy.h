/* For every copy to or from registered memory. */
#pragma once

#include <stddef.h>

/*
 * memcpy. A host may put libc's own here, so that a sanitizer sees our accesses no more than an adapter's. A
 * suppression would not do: it fails once ThreadSanitizer has lost the stack of the earlier access.
 */
extern void *(*memory_copy)(void *to, const void *from, size_t size);
