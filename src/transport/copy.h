/* Copies that are fast when the bytes come from, or go to, another core. memory.c guards them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/memory_copy.h"

enum copy_style {
    COPY_ASCENDING, /* a large copy's cache lines are written in order */
    COPY_ANY_ORDER,
    COPY_PAST_CACHE,
};

enum { WIDE_COPY_SIZE = 2048 };

void copy_wide(enum copy_style style, uint8_t *to, const uint8_t *from, size_t size);

static inline void copy_bytes(enum copy_style style, uint8_t *to, const uint8_t *from, size_t size)
{
    if (size >= WIDE_COPY_SIZE)
        copy_wide(style, to, from, size);
    else
        memory_copy(to, from, size);
}
