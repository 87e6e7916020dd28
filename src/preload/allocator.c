/* The allocator's calls that can take pages from under a region. */
#include <dlfcn.h>
#include <errno.h>
#include <gnu/lib-names.h>

#include "diag/check/heap.h"
#include "preload/hook.h"
#include "preload/loader.h"
#include "preload/memory.h"

HOOK(void *, sbrk, intptr_t change)
{
    struct page_call call;

    if (!memory_is_followed() || change >= 0 || !page_call_begin(&call, "sbrk", CALLER))
        return NEXT(sbrk)(change);
    uintptr_t old_break = heap_break();
    void *result = NEXT(sbrk)(change);
    call.saved_errno = errno;
    heap_after_break(old_break, &call);
    page_call_end(&call);
    return result;
}

HOOK(int, brk, void *address)
{
    struct page_call call;

    if (!memory_is_followed() || !page_call_begin(&call, "brk", CALLER))
        return NEXT(brk)(address);
    uintptr_t old_break = heap_break();
    int result = NEXT(brk)(address);
    call.saved_errno = errno;
    heap_after_break(old_break, &call);
    page_call_end(&call);
    return result;
}

static void *follow_allocator(const char *name, void *block, size_t size, const void *caller);

static void *_Atomic next_free;

/* dlsym frees its last error's text. That block is left alone, since there is nothing to pass it to yet. */
static void find_next_free(void)
{
    static _Thread_local volatile bool is_looking;

    if (next_free || is_looking)
        return;
    is_looking = true;
    next_free = dlsym(RTLD_NEXT, "free");
    is_looking = false;
}

__attribute__((noinline)) static void free_before_start(void *block)
{
    find_next_free();
    if (next_free)
        ((void (*)(void *))next_free)(block);
}

EXPORT(void, free, void *block)
{
    void (*next)(void *) = atomic_load_explicit(&next_free, memory_order_relaxed);

    if (memory_is_followed() && block && next)
        follow_allocator("free", block, SIZE_MAX, CALLER);
    else
        (next ?: free_before_start)(block);
}

HOOK(void *, realloc, void *block, size_t size)
{
    if (!memory_is_followed() || !block || size == SIZE_MAX)
        return NEXT(realloc)(block, size);
    return follow_allocator("realloc", block, size, CALLER);
}

static bool allocator_is_libc;

/* Not at first use, which may be inside the loader. A program's own malloc_usable_size may mean another allocator. */
__attribute__((constructor)) static void identify_allocator(void)
{
    find_next_free();
    allocator_is_libc = strcmp(loader_file_name(next_free), LIBC_SO) == 0 &&
                        strcmp(loader_file_name(dlsym(RTLD_DEFAULT, "malloc_usable_size")), LIBC_SO) == 0;
}

/* A size of SIZE_MAX, which no realloc can serve, stands for free. */
__attribute__((noinline)) static void *follow_allocator(const char *name, void *block, size_t size, const void *caller)
{
    struct page_call call;
    struct heap_call heap;
    bool follows = page_call_begin(&call, name, caller), probes = follows && allocator_is_libc;
    void *result = NULL;

    if (probes)
        heap_before_free(&heap, block);
    if (size == SIZE_MAX)
        NEXT(free)(block);
    else if (!(result = NEXT(realloc)(block, size)))
        call.saved_errno = errno;
    if (probes)
        heap_after_free(&heap, &call);
    if (follows)
        page_call_end(&call);
    return result;
}

HOOK(int, malloc_trim, size_t padding)
{
    struct page_call call;

    if (!memory_is_followed() || !page_call_begin(&call, "malloc_trim", CALLER))
        return NEXT(malloc_trim)(padding);
    uintptr_t old_break = heap_before_trim();
    int result = NEXT(malloc_trim)(padding);
    heap_after_trim(old_break, &call);
    page_call_end(&call);
    return result;
}
