/*
 * glibc's allocator gives pages back by system calls that no hook sees. So registered pages are made resident before
 * one of its calls, and those that are not resident afterwards have gone. Other allocators call munmap and madvise.
 */
#pragma once

#include "diag/check/pages.h"

struct heap_call {
    uintptr_t old_break;
    uintptr_t start, end;            /* the registered part of the block */
    uintptr_t heap_start, last_page; /* of the thread's heap that the block is in, and its highest page at risk, or 0 */
    bool are_resident;
};

/* Around a free or realloc of this block. */
void heap_before_free(struct heap_call *heap, void *block);
void heap_after_free(const struct heap_call *heap, struct page_call *call);

/* Around malloc_trim. The first returns what to pass to the second. */
uintptr_t heap_before_trim(void);
void heap_after_trim(uintptr_t old_break, struct page_call *call);

/* Around anything else that may lower the program break. */
uintptr_t heap_break(void);
void heap_after_break(uintptr_t old_break, struct page_call *call);
