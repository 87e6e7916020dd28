#include "diag/check/heap.h"

#include <errno.h>
#include <malloc.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "os/sys.h"

/* The heaps of threads other than the first have this size and alignment, and shrink only from the top. */
#define THREAD_HEAP_SIZE ((uintptr_t)64 << 20)

enum { PAGES_PER_PROBE = 1024 };

/* What sbrk(0) returns. Registration caches patch that function. */
extern void *__curbrk;

__attribute__((no_sanitize("thread"))) uintptr_t heap_break(void)
{
    return (uintptr_t) * (void *volatile *)&__curbrk;
}

void heap_after_break(uintptr_t old_break, struct page_call *call)
{
    pages_lose(call, page_end(heap_break()), page_end(old_break));
}

static bool is_gone(uintptr_t page)
{
    unsigned char resident;
    return syscall(SYS_mincore, page, 1L, &resident) ? errno == ENOMEM : !(resident & 1);
}

/* The first page of a range that is not mapped, or its end. What an allocator unmaps of a block is always its end. */
static uintptr_t end_of_mapping(uintptr_t start, uintptr_t end)
{
    for (uintptr_t next = end; start < end; next = page_end(start + (end - start) / 2)) {
        if (syscall(SYS_msync, start, next - start, MS_ASYNC) == 0 || errno != ENOMEM)
            start = next;
        else
            end = next - (uintptr_t)getpagesize();
    }
    return end;
}

static void lose_absent_pages(struct page_call *call, uintptr_t start, uintptr_t end)
{
    uintptr_t size = (uintptr_t)getpagesize(), absent_from = start, page = start;
    unsigned char resident[PAGES_PER_PROBE];

    while (page < end && syscall(SYS_mincore, page, MIN(end - page, sizeof resident * size), resident) == 0) {
        for (unsigned i = 0; i < sizeof resident && page < end; i++, page += size) {
            if (!(resident[i] & 1))
                continue;
            pages_lose(call, absent_from, page);
            absent_from = page + size;
        }
    }
    pages_lose(call, absent_from, page);
}

static void probe(struct page_call *call, uintptr_t start, uintptr_t end, bool were_resident)
{
    uintptr_t mapped_end = end_of_mapping(page_start(start), page_end(end));

    pages_lose(call, mapped_end, page_end(end));
    if (were_resident)
        lose_absent_pages(call, page_start(start), mapped_end);
}

static bool is_in_first_heap(uintptr_t address)
{
    return address > getauxval(AT_PHDR) && address < heap_break();
}

static bool can_make_resident(void)
{
    static atomic_bool can;

    if (!can)
        can = pages_make_resident((uintptr_t)&can, (uintptr_t)&can + 1);
    return can;
}

void heap_before_free(struct heap_call *heap, void *block)
{
    uintptr_t address = (uintptr_t)block;

    *heap = (struct heap_call){.old_break = heap_break(), .start = address, .end = address + malloc_usable_size(block)};
    bool is_registered = pages_narrow(&heap->start, &heap->end);
    if (is_registered && can_make_resident())
        pages_note_freed(heap->start, heap->end);
    /* The break tells all that a free does to the first heap. */
    if (is_in_first_heap(address)) {
        heap->end = heap->start;
        return;
    }
    heap->are_resident = is_registered && pages_make_resident(heap->start, heap->end);
    /* Freeing any block may let the heap give back registered blocks that were freed earlier. */
    heap->heap_start = address & -THREAD_HEAP_SIZE;
    uintptr_t start = heap->heap_start, end = start + THREAD_HEAP_SIZE;
    if (pages_narrow_to_freed(&start, &end) && pages_make_resident(end - 1, end))
        heap->last_page = page_start(end - 1);
}

static void probe_thread_heap(const struct heap_call *heap, struct page_call *call)
{
    uintptr_t size = (uintptr_t)getpagesize(), start = heap->heap_start, end = heap->last_page + size;

    for (; pages_narrow_to_freed(&start, &end); end = start, start = heap->heap_start) {
        uintptr_t kept_end = end;
        while (kept_end > start && is_gone(kept_end - size))
            kept_end -= size;
        pages_lose(call, kept_end, end);
        if (kept_end > start)
            break;
    }
}

void heap_after_free(const struct heap_call *heap, struct page_call *call)
{
    heap_after_break(heap->old_break, call);
    if (heap->start < heap->end)
        probe(call, heap->start, heap->end, heap->are_resident);
    if (heap->last_page && is_gone(heap->last_page))
        probe_thread_heap(heap, call);
}

uintptr_t heap_before_trim(void)
{
    for (uintptr_t start = 0, end = UINTPTR_MAX; pages_narrow_to_freed(&start, &end); end = start, start = 0)
        pages_make_resident(start, end);
    return heap_break();
}

void heap_after_trim(uintptr_t old_break, struct page_call *call)
{
    heap_after_break(old_break, call);
    for (uintptr_t start = 0, end = UINTPTR_MAX; pages_narrow_to_freed(&start, &end); end = start, start = 0)
        lose_absent_pages(call, start, end);
}
