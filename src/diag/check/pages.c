#include "diag/check/pages.h"

#include <errno.h>
#include <sys/mman.h>

#include "diag/check/intervals.h"
#include "os/control.h"
#include "os/lock.h"
#include "os/sys.h"

enum { RECORDS_PER_BLOCK = 1 << 16 };

struct region {
    struct interval bytes, by_key;
    struct interval freed; /* empty unless it is in the tree */
    struct intervals losses;
    uint64_t serial;
    struct site site;
};

struct loss {
    struct interval pages;
    const char *call;
    struct site site;
};

/*
 * Records do not come from malloc, where they would keep the heap from shrinking as it does without --check. Nor does a
 * hook map memory for them: that could fill the hole which the program is about to map again.
 */
union record {
    struct region region;
    struct loss loss;
    union record *next_spare;
};

static struct pages {
    struct lock lock;
    struct intervals regions, regions_by_key, freed;
    union record *spares, *unused;
    size_t unused_count, loss_count;
} self;

_Atomic bool pages_are_followed, pages_any_lost;
static _Atomic uint64_t next_serial;

/* Set while this thread holds the lock or forks, so that its own system calls and signal handlers pass the hooks by. */
static _Thread_local volatile bool is_inside;
static _Thread_local struct page_call *innermost;

static void enter(void)
{
    is_inside = true;
    lock_take(&self.lock);
}

static void leave(void)
{
    lock_give(&self.lock);
    is_inside = false;
}

/* The lock is not held across a fork, because an allocator's handler would then wait for a thread that waits for it. */
static void before_fork(void)
{
    is_inside = true;
}

static void after_fork_in_parent(void)
{
    is_inside = false;
}

/* The regions are the parent's, and the child's pages are copies anyway. */
static void after_fork_in_child(void)
{
    self = (struct pages){0};
    pages_are_followed = pages_any_lost = false;
    is_inside = false;
}

static void reserve_records(void)
{
    if (self.unused_count >= RECORDS_PER_BLOCK / 2)
        return;
    long block = syscall(SYS_mmap, NULL, RECORDS_PER_BLOCK * sizeof(union record), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1L, 0L);
    if (block == -1)
        return;
    self.unused = (union record *)block;
    self.unused_count = RECORDS_PER_BLOCK;
}

/* NULL if there is none left. */
static void *take_record(void)
{
    union record *record = self.spares;

    if (record)
        self.spares = record->next_spare;
    else if (self.unused_count)
        record = &self.unused[--self.unused_count];
    return record;
}

static void give_record(void *memory)
{
    union record *record = memory;

    record->next_spare = self.spares;
    self.spares = record;
}

void pages_follow(const struct key *key, const struct site *registered)
{
    static struct fork_handler on_fork = {
        .prepare = before_fork, .parent = after_fork_in_parent, .child = after_fork_in_child};

    control_on_fork(&on_fork);
    enter();
    reserve_records();
    struct region *region = take_record();
    if (region) {
        *region = (struct region){.bytes = {.start = key->grant.base, .end = key->grant.base + key->grant.length},
                                  .by_key = {.start = (uintptr_t)key, .end = (uintptr_t)key + 1},
                                  .serial = next_serial++,
                                  .site = *registered};
        intervals_add(&self.regions, &region->bytes);
        intervals_add(&self.regions_by_key, &region->by_key);
    }
    leave();
    pages_are_followed = true;
}

static struct region *region_of(const struct key *key)
{
    struct interval *found = intervals_find(&self.regions_by_key, (uintptr_t)key, (uintptr_t)key + 1, NULL, NULL);
    return found ? CONTAINER_OF(found, struct region, by_key) : NULL;
}

static void forget_losses(struct region *region)
{
    for (struct interval *pages; (pages = region->losses.root); self.loss_count--) {
        intervals_remove(&region->losses, pages);
        give_record(CONTAINER_OF(pages, struct loss, pages));
    }
    pages_any_lost = self.loss_count;
}

void pages_forget(const struct key *key)
{
    if (!pages_are_followed)
        return;
    enter();
    struct region *region = region_of(key);
    if (region) {
        forget_losses(region);
        intervals_remove(&self.regions, &region->bytes);
        intervals_remove(&self.regions_by_key, &region->by_key);
        intervals_remove(&self.freed, &region->freed);
        give_record(region);
    }
    leave();
}

bool pages_find_loss(const struct key *key, uintptr_t start, uintptr_t end, struct page_loss *found)
{
    enter();
    const struct region *region = region_of(key);
    struct interval *pages = region ? intervals_find(&region->losses, start, end, NULL, NULL) : NULL;
    if (pages) {
        const struct loss *loss = CONTAINER_OF(pages, struct loss, pages);
        *found = (struct page_loss){pages->start, pages->end, loss->call, loss->site, region->site};
    }
    leave();
    return pages;
}

/* ThreadSanitizer frees memory in a new thread before that can run instrumented code. */
__attribute__((no_sanitize("thread"))) bool page_call_begin(struct page_call *call, const char *name,
                                                            const void *caller)
{
    if (is_inside)
        return false;
    *call = (struct page_call){name, caller, next_serial, innermost, .saved_errno = errno};
    innermost = call;
    return true;
}

__attribute__((no_sanitize("thread"))) void page_call_end(struct page_call *call)
{
    innermost = call->outer;
    errno = call->saved_errno;
}

static bool widen(struct interval *bytes, void *data)
{
    struct interval *hull = data;

    hull->start = MIN(hull->start, bytes->start);
    hull->end = MAX(hull->end, bytes->end);
    return false;
}

bool pages_narrow(uintptr_t *start, uintptr_t *end)
{
    struct interval hull = {.start = UINT64_MAX};

    enter();
    intervals_find(&self.regions, *start, *end, widen, &hull);
    leave();
    *start = MAX(*start, hull.start);
    *end = MIN(*end, hull.end);
    return *start < *end;
}

static void add_loss(struct region *region, const struct loss *model, uintptr_t start, uintptr_t end)
{
    struct loss *loss = start < end ? take_record() : NULL;

    if (!loss)
        return;
    *loss = (struct loss){.pages = {.start = start, .end = end}, .call = model->call, .site = model->site};
    intervals_add(&region->losses, &loss->pages);
    pages_any_lost = ++self.loss_count;
}

struct fresh_loss {
    struct loss loss;
    uint64_t serial;
};

/* A page keeps the call that first took it, so a region's losses never overlap. */
static bool lose_in_region(struct interval *bytes, void *data)
{
    const struct fresh_loss *fresh = data;
    struct region *region = CONTAINER_OF(bytes, struct region, bytes);
    uintptr_t start = MAX(fresh->loss.pages.start, page_start(bytes->start));
    uintptr_t end = MIN(fresh->loss.pages.end, page_end(bytes->end));

    if (region->serial >= fresh->serial)
        return false;
    if (region->freed.start < region->freed.end && start < region->freed.end && region->freed.end <= end) {
        intervals_remove(&self.freed, &region->freed);
        region->freed.end = start;
        if (region->freed.start < start)
            intervals_add(&self.freed, &region->freed);
    }
    for (const struct interval *old; (old = intervals_find(&region->losses, start, end, NULL, NULL)); end = old->start)
        add_loss(region, &fresh->loss, old->end, end);
    add_loss(region, &fresh->loss, start, end);
    return false;
}

void pages_lose(struct page_call *call, uintptr_t start, uintptr_t end)
{
    struct fresh_loss fresh = {.loss.pages = {.start = page_start(start), .end = page_end(end)},
                               .serial = call->serial};

    if (start >= end)
        return;
    start = fresh.loss.pages.start;
    end = fresh.loss.pages.end;
    if (!pages_narrow(&start, &end))
        return;
    while (call->outer)
        call = call->outer;
    /* Outside the lock, since unwinding may take the loader's. */
    if (!call->site.frames[0])
        call->site = site_from(call->caller);
    fresh.loss.call = call->name;
    fresh.loss.site = call->site;
    enter();
    intervals_find(&self.regions, start, end, lose_in_region, &fresh);
    leave();
}

bool pages_make_resident(uintptr_t start, uintptr_t end)
{
    return syscall(SYS_madvise, page_start(start), end - page_start(start), MADV_POPULATE_READ) == 0;
}

static bool note_freed(struct interval *bytes, void *hull)
{
    struct region *region = CONTAINER_OF(bytes, struct region, bytes);

    if (region->freed.start)
        return false;
    region->freed = (struct interval){.start = page_start(bytes->start), .end = page_end(bytes->end)};
    intervals_add(&self.freed, &region->freed);
    return widen(bytes, hull);
}

void pages_note_freed(uintptr_t start, uintptr_t end)
{
    struct interval hull = {.start = UINT64_MAX};

    enter();
    intervals_find(&self.regions, start, end, note_freed, &hull);
    leave();
    /* Outside the lock, since a thread of the program may serve the faults through userfaultfd. */
    if (hull.end)
        pages_make_resident(hull.start, hull.end);
}

bool pages_narrow_to_freed(uintptr_t *start, uintptr_t *end)
{
    enter();
    const struct interval *found = intervals_find(&self.freed, *start, *end, NULL, NULL);
    if (found) {
        /* One that starts lower may reach higher. */
        struct interval hull = *found;
        intervals_find(&self.freed, found->start, *end, widen, &hull);
        *start = MAX(*start, hull.start);
        *end = MIN(*end, hull.end);
    }
    leave();
    return found;
}
