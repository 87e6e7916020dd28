#include "transport/copy.h"

#ifdef __x86_64__
#include <immintrin.h>

/* libc makes large copies with `rep movsb`, which is half as fast when the lines are in another core's cache. */
#define WIDE __attribute__((target("avx2")))

enum { CACHE_LINE = 64, WRITE_AHEAD = 2048, STREAMS = 4, MIN_STREAM = 4096 };

WIDE static inline void copy_line(uint8_t *to, const uint8_t *from)
{
    _mm256_storeu_si256((void *)to, _mm256_loadu_si256((const void *)from));
    _mm256_storeu_si256((void *)(to + 32), _mm256_loadu_si256((const void *)(from + 32)));
}

/* These three copy whole lines of `to`, and return how many bytes that was. */

WIDE static size_t copy_ascending(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t at = 0;

    for (; at + CACHE_LINE <= size; at += CACHE_LINE) {
        __builtin_prefetch(to + at + WRITE_AHEAD, 1);
        copy_line(to + at, from + at);
    }
    return at;
}

/* Each stream has a hardware prefetcher of its own, which reads from memory a quarter faster than one does. */
WIDE static size_t copy_in_streams(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t stream = size / STREAMS / CACHE_LINE * CACHE_LINE;

    for (size_t line = 0; line < stream; line += CACHE_LINE)
        for (size_t at = line; at < STREAMS * stream; at += stream)
            copy_line(to + at, from + at);
    return STREAMS * stream;
}

WIDE static size_t copy_past_cache(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t at = 0;

    for (; at + CACHE_LINE <= size; at += CACHE_LINE) {
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
        _mm256_stream_si256((void *)(to + at + 32), _mm256_loadu_si256((const void *)(from + at + 32)));
    }
    _mm_sfence(); /* a release store alone does not order these */
    return at;
}
#endif

void copy_wide(enum copy_style style, uint8_t *to, const uint8_t *from, size_t size)
{
    size_t at = 0;

#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        at = -(uintptr_t)to % CACHE_LINE;
        memory_copy(to, from, at);
        if (style == COPY_PAST_CACHE)
            at += copy_past_cache(to + at, from + at, size - at);
        else if (style == COPY_ANY_ORDER && size >= (size_t)STREAMS * MIN_STREAM)
            at += copy_in_streams(to + at, from + at, size - at);
        else
            at += copy_ascending(to + at, from + at, size - at);
    }
#endif
    memory_copy(to + at, from + at, size - at);
}
