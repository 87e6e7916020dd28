/*
 * Which pages of each region are no longer those that an adapter would have pinned. Hooks call this from inside
 * allocators, so what they call allocates nothing, and its lock is never held while another is waited for.
 */
#pragma once

#include <stdatomic.h>
#include <unistd.h>

#include "diag/check/site.h"

static inline uintptr_t page_start(uintptr_t address)
{
    return address & -(uintptr_t)getpagesize();
}

static inline uintptr_t page_end(uintptr_t address)
{
    return page_start(address + (uintptr_t)getpagesize() - 1);
}

/* For verbs. The first two need the control lock; the second does nothing to a key that is not followed. */

void pages_follow(const struct key *region, const struct site *registered);
void pages_forget(const struct key *region);

struct page_loss {
    uintptr_t start, end;
    const char *call;
    struct site site, registered;
};

/* Whether any region has lost a page. Relaxed: a loss that the program has ordered before a use is seen. */
extern _Atomic bool pages_any_lost;

/* Whether these bytes of a region lie in a page that it has lost. */
bool pages_find_loss(const struct key *region, uintptr_t start, uintptr_t end, struct page_loss *loss);

/* For hooks. */

/* False until a region is followed, which is all that a hook looks at without --check. */
extern _Atomic bool pages_are_followed;

/* A call of the program's that may take pages away. */
struct page_call {
    const char *name;
    const void *caller;
    uint64_t serial; /* a region that is newer than the call has the pages that came after */
    struct page_call *outer;
    struct site site; /* taken when it is first needed */
    int saved_errno;
};

/* False if the call is one of this module's own. Otherwise page_call_end must follow; it sets `saved_errno`. */
bool page_call_begin(struct page_call *call, const char *name, const void *caller);
void page_call_end(struct page_call *call);

/* Narrows a range to the part from the first to the last byte that is in a region. False if none is. */
bool pages_narrow(uintptr_t *start, uintptr_t *end);

/* The call has taken away the pages that hold this range. The outermost call in progress is blamed. */
void pages_lose(struct page_call *call, uintptr_t start, uintptr_t end);

/* Notes that the regions in this range hold a freed heap block, and makes their pages resident. */
void pages_note_freed(uintptr_t start, uintptr_t end);

/* Narrows a range to the highest such region in it, without the pages that it has lost at its end. False if none. */
bool pages_narrow_to_freed(uintptr_t *start, uintptr_t *end);

/* So that mincore can tell when they go. It commits no memory. False if that fails, as it does before Linux 5.14. */
bool pages_make_resident(uintptr_t start, uintptr_t end);
