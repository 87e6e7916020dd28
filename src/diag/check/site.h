/* Where in the program a call was made. */
#pragma once

#include "diag/text.h"

/* Most programs call verbs through wrappers, and a suppression may name a library that lies behind another. */
enum { SITE_FRAMES = 8 };

struct site {
    void *frames[SITE_FRAMES]; /* return addresses outside this library, innermost first; NULL where there are fewer */
};

struct site site_here(void);

/* For a hook, which other hooks may have called: the site that begins with this return address. */
struct site site_from(const void *caller);

/* Unwinding takes ten times as long as a small post, so a queue remembers its callers' stacks. Zero to begin with. */
struct site_cache {
    struct cached_site {
        const void *stack;
        unsigned count; /* of return addresses that must still be in their places */
        struct return_slot {
            void *const *place;
            void *address;
        } slots[2 * SITE_FRAMES];
        struct site site;
    } entries[4];
    unsigned next;
};

/* As site_here. The caller serialises the use of one cache. */
struct site site_here_cached(struct site_cache *cache);

struct frame {
    const char *function, *file; /* either may be NULL */
    int line;
    const char *module; /* the program or library */
    uintptr_t offset;   /* into that */
};

/* Visits the frames as far as main, inlined ones too, until `visit` returns true. Returns whether it did. */
bool site_each_frame(const struct site *site, bool (*visit)(const struct frame *frame, void *data), void *data);

/* The file name of the program or library that made the call. */
const char *site_module(const struct site *site);
