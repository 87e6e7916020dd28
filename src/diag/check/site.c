/* Taking a site from the stack. */
#include "diag/check/site.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <stdatomic.h>
#include <unwind.h>

enum { MAX_FRAMES = 32 };

/* This library's code lies between its ELF header and its zeroed data. */
extern const char own_start[] __asm__("__ehdr_start") __attribute__((visibility("hidden")));
static char own_end[1];

/* What glibc's backtrace() loads too. That function does not say where on the stack the addresses are. */
static __typeof__(_Unwind_Backtrace) *_Atomic unwind_backtrace;
static __typeof__(_Unwind_GetIP) *_Atomic unwind_get_ip;
static __typeof__(_Unwind_GetCFA) *_Atomic unwind_get_cfa;

static bool load_unwinder(void)
{
    static atomic_bool is_missing;

    if (unwind_backtrace || is_missing)
        return !is_missing;
    void *library = dlopen(LIBGCC_S_SO, RTLD_NOW);
    is_missing = !library;
    if (!library)
        return false;
    unwind_get_ip = dlsym(library, "_Unwind_GetIP");
    unwind_get_cfa = dlsym(library, "_Unwind_GetCFA");
    unwind_backtrace = dlsym(library, "_Unwind_Backtrace");
    return true;
}

struct walk {
    const void *caller; /* NULL, or the site's first frame */
    unsigned count, first;
    void *addresses[MAX_FRAMES];
    void *const *stacks[MAX_FRAMES]; /* each function's stack pointer as it made its call */
};

static _Unwind_Reason_Code take_frame(struct _Unwind_Context *context, void *data)
{
    struct walk *walk = data;
    char *address = (char *)unwind_get_ip(context);
    unsigned index = walk->count++;

    walk->addresses[index] = address;
    walk->stacks[index] = (void *const *)unwind_get_cfa(context);
    /* A sanitizer's frame may come among ours. */
    if (address >= own_start && address < own_end && index <= walk->first + 1)
        walk->first = index + 1;
    if (walk->caller && address == walk->caller) {
        walk->first = index;
        walk->caller = NULL;
    }
    bool has_enough = !walk->caller && walk->count == walk->first + SITE_FRAMES;
    return has_enough || walk->count == MAX_FRAMES ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static struct site walk_stack(struct walk *walk)
{
    struct site site = {0};

    if (load_unwinder())
        unwind_backtrace(take_frame, walk);
    memcpy(site.frames, walk->addresses + walk->first,
           MIN(walk->count - walk->first, (unsigned)SITE_FRAMES) * sizeof *site.frames);
    return site;
}

struct site site_here(void)
{
    return walk_stack(&(struct walk){0});
}

struct site site_from(const void *caller)
{
    return walk_stack(&(struct walk){.caller = caller});
}

/* These two read other functions' frames, which a sanitizer would object to. */

/* Notes where each return address above `stack` lies: in the frame of the function that will return to it. */
__attribute__((no_sanitize("address", "thread"))) static bool find_slots(struct cached_site *entry,
                                                                         const struct walk *walk, const void *stack)
{
    entry->count = 0;
    for (unsigned i = 1; i < walk->count && walk->addresses[i]; i++) {
        if ((const void *)walk->stacks[i] <= stack)
            continue;
        void *const *place = walk->stacks[i] - 1;
        while (place >= walk->stacks[i - 1] && *place != walk->addresses[i])
            place--;
        if (place < walk->stacks[i - 1] || entry->count == ARRAY_SIZE(entry->slots))
            return false;
        entry->slots[entry->count++] = (struct return_slot){place, walk->addresses[i]};
    }
    return true;
}

/* From the inside out, so that each place is read only if the frames below it are as they were. */
__attribute__((no_sanitize("address", "thread"))) static bool is_unchanged(const struct cached_site *entry)
{
    for (unsigned i = 0; i < entry->count; i++)
        if (*entry->slots[i].place != entry->slots[i].address)
            return false;
    return true;
}

__attribute__((noinline)) struct site site_here_cached(struct site_cache *cache)
{
    const void *stack = __builtin_frame_address(0);

    for (struct cached_site *entry = cache->entries; entry < cache->entries + ARRAY_SIZE(cache->entries); entry++)
        if (entry->stack == stack && is_unchanged(entry))
            return entry->site;

    struct cached_site *entry = &cache->entries[cache->next++ % ARRAY_SIZE(cache->entries)];
    struct walk walk = {0};
    entry->site = walk_stack(&walk);
    entry->stack = find_slots(entry, &walk, stack) ? stack : NULL;
    return entry->site;
}
