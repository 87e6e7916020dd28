/* The system calls that can take pages from under a region. */
#include "preload/memory.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "diag/check/mappings.h"
#include "preload/hook.h"

enum { ADVICE_DONTNEED_LOCKED = 24 }; /* newer than the oldest headers that we build with */

/* A system call, whether it is made through its wrapper or through syscall(). */
struct memory_call {
    long number;
    unsigned long arguments[6];
};

struct discard {
    struct page_call *call;
    uintptr_t start, end;
};

static bool discard_if_private(const struct mapping *mapping, void *data)
{
    const struct discard *discard = data;

    if (!mapping->shared)
        pages_lose(discard->call, MAX(discard->start, mapping->start), MIN(discard->end, mapping->end));
    return false;
}

/* MADV_FREE spares pinned pages, and MADV_DONTNEED leaves shared ones in their file. */
static const char *name_of_advice(int advice)
{
    if (advice == MADV_DONTNEED || advice == ADVICE_DONTNEED_LOCKED)
        return "madvise(MADV_DONTNEED)";
    return advice == MADV_REMOVE ? "madvise(MADV_REMOVE)" : NULL;
}

static void after_madvise(struct page_call *call, uintptr_t start, size_t length, int advice)
{
    struct discard discard = {call, start, page_end(start + length)};

    if (advice == MADV_REMOVE)
        pages_lose(call, discard.start, discard.end);
    else if (pages_narrow(&discard.start, &discard.end))
        mappings_each(discard.start, discard.end, discard_if_private, &discard);
}

static void after_mremap(struct page_call *call, const unsigned long *arguments, uintptr_t result)
{
    uintptr_t old = arguments[0], old_end = page_end(old + arguments[1]);

    pages_lose(call, result == old ? page_end(old + arguments[2]) : old, old_end);
    if (arguments[3] & MREMAP_FIXED)
        pages_lose(call, result, result + arguments[2]);
}

struct segment {
    uintptr_t start, end;
    uint64_t inode;
};

/* mprotect may have cut a segment into several mappings. */
static bool extend_segment(const struct mapping *mapping, void *data)
{
    struct segment *segment = data;

    if (!mapping->shared || mapping->offset != mapping->start - segment->start ||
        (segment->end > segment->start && mapping->inode != segment->inode))
        return true;
    segment->inode = mapping->inode;
    segment->end = mapping->end;
    return false;
}

static uintptr_t end_of_segment(uintptr_t start)
{
    struct segment segment = {start, start, 0};

    mappings_each(start, UINTPTR_MAX, extend_segment, &segment);
    return segment.end;
}

/* NULL if the call takes no pages away. */
static const char *name_of(const struct memory_call *made)
{
    switch (made->number) {
    case SYS_munmap:
        return "munmap";
    case SYS_mmap:
        return made->arguments[3] & MAP_FIXED ? "mmap(MAP_FIXED)" : NULL;
    case SYS_mremap:
        return "mremap";
    case SYS_madvise:
        return name_of_advice((int)made->arguments[2]);
    case SYS_shmdt:
        return "shmdt";
    case SYS_shmat:
        return made->arguments[2] & SHM_REMAP ? "shmat(SHM_REMAP)" : NULL;
    default:
        return NULL;
    }
}

/* `make` makes the call, and returns -1 if that fails. */
static long follow(struct memory_call *made, long (*make)(const struct memory_call *made), const void *caller)
{
    const unsigned long *arguments = made->arguments;
    const char *name = name_of(made);
    struct page_call call;

    if (!name || !page_call_begin(&call, name, caller))
        return make(made);
    uintptr_t start = arguments[0], end = made->number == SYS_shmdt ? end_of_segment(start) : start + arguments[1];
    long result = make(made);
    if (result == -1)
        call.saved_errno = errno;
    /* madvise does what it can before it reports a hole. */
    if (made->number == SYS_madvise && (result == 0 || errno == ENOMEM))
        after_madvise(&call, start, arguments[1], (int)arguments[2]);
    else if (result != -1 && made->number == SYS_mremap)
        after_mremap(&call, arguments, (uintptr_t)result);
    else if (result != -1 && made->number == SYS_shmat)
        pages_lose(&call, (uintptr_t)result, end_of_segment((uintptr_t)result));
    else if (result != -1)
        pages_lose(&call, start, end);
    page_call_end(&call);
    return result;
}

static long call_wrapper(const struct memory_call *made);

#define FOLLOW(number, ...) follow(&(struct memory_call){number, {__VA_ARGS__}}, call_wrapper, CALLER)

HOOK(int, munmap, void *address, size_t length)
{
    if (!memory_is_followed())
        return NEXT(munmap)(address, length);
    return (int)FOLLOW(SYS_munmap, (uintptr_t)address, length);
}

HOOK(void *, mmap, void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    if (!memory_is_followed())
        return NEXT(mmap)(address, length, protection, flags, fd, offset);
    return (void *)FOLLOW(SYS_mmap, (uintptr_t)address, length, protection, flags, fd, offset);
}
EXPORT_ALIAS(mmap64, mmap);

/* The last argument is optional, and both architectures pass it as they would a fixed one. */
HOOK(void *, mremap, void *address, size_t old_length, size_t length, int flags, void *target)
{
    if (!memory_is_followed())
        return NEXT(mremap)(address, old_length, length, flags, target);
    return (void *)FOLLOW(SYS_mremap, (uintptr_t)address, old_length, length, flags, (uintptr_t)target);
}

HOOK(int, madvise, void *address, size_t length, int advice)
{
    if (!memory_is_followed())
        return NEXT(madvise)(address, length, advice);
    return (int)FOLLOW(SYS_madvise, (uintptr_t)address, length, advice);
}

HOOK(int, shmdt, const void *address)
{
    return memory_is_followed() ? (int)FOLLOW(SYS_shmdt, (uintptr_t)address) : NEXT(shmdt)(address);
}

HOOK(void *, shmat, int id, const void *address, int flags)
{
    return memory_is_followed() ? (void *)FOLLOW(SYS_shmat, id, (uintptr_t)address, flags)
                                : NEXT(shmat)(id, address, flags);
}

/* Registration caches have patched libc's wrappers, and must still see the call. */
static long call_wrapper(const struct memory_call *made)
{
    const unsigned long *arguments = made->arguments;
    void *address = (void *)arguments[0];

    switch (made->number) {
    case SYS_munmap:
        return NEXT(munmap)(address, arguments[1]);
    case SYS_mmap:
        return (long)NEXT(mmap)(address, arguments[1], (int)arguments[2], (int)arguments[3], (int)arguments[4],
                                (off_t)arguments[5]);
    case SYS_mremap:
        return (long)NEXT(mremap)(address, arguments[1], arguments[2], (int)arguments[3], (void *)arguments[4]);
    case SYS_madvise:
        return NEXT(madvise)(address, arguments[1], (int)arguments[2]);
    case SYS_shmdt:
        return NEXT(shmdt)(address);
    default:
        return (long)NEXT(shmat)((int)arguments[0], (void *)arguments[1], (int)arguments[2]);
    }
}

static long call_directly(const struct memory_call *made)
{
    static void *_Atomic next;
    long (*call)(long, ...) = hook_next(&next, "syscall");
    const unsigned long *arguments = made->arguments;

    return call(made->number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}

long memory_follow_syscall(long number, const long *arguments, const void *caller)
{
    struct memory_call made = {.number = number};

    memcpy(made.arguments, arguments, sizeof made.arguments);
    return follow(&made, call_directly, caller);
}
