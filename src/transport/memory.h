/*
 * Every access to the program's memory. Nothing is pinned by the kernel, so any of them may fault; the process's
 * SIGSEGV and SIGBUS handler then calls memory_recover, and the function that was running returns false.
 */
#pragma once

#include "transport/copy.h"
#include "transport/key.h"
#include "transport/short_copy.h"

enum { MAX_SGE = 32 };

/* Pieces of memory that have passed their key checks, and stay pinned until span_release. */
struct span {
    unsigned count;
    struct span_part {
        uint8_t *memory;
        uint32_t length;
        struct key *key; /* NULL for our own memory */
    } parts[MAX_SGE];
};

static inline void span_of_own(struct span *span, const void *memory, uint32_t length)
{
    span->count = 1;
    span->parts[0] = (struct span_part){(uint8_t *)memory, length, NULL};
}

/* Checks and pins one range. A length of 0 needs no key. On failure nothing is pinned. */
enum cause span_of_key(struct span *span, struct key_table *table, const struct key_request *request,
                       struct diagnosis *why);

/* The same for `length` bytes at `offset` into a scatter-gather list, which must be long enough. */
struct sge_request {
    const struct ibv_sge *list;
    uint32_t offset, length, pd, rights;
};
enum cause span_of_sges(struct span *span, struct key_table *table, const struct sge_request *request,
                        struct diagnosis *why);

void span_release(struct span *span);

/* What follows the first `offset` bytes of a span. It pins nothing of its own, and is not released. */
void span_from(struct span *rest, const struct span *span, uint32_t offset);

/* Copies bytes out of a span, continuing `*crc` over them unless `crc` is NULL. */
bool span_read(const struct span *span, uint32_t offset, void *to, uint32_t length, uint32_t *crc);

/* The same with stores that bypass the cache, where the processor has them. */
bool span_stream(const struct span *span, uint32_t offset, void *to, uint32_t length);

/* A sum that changes with the bytes or their order. It is several times as fast as a CRC, and no use against an enemy.
 */
bool span_checksum(const struct span *span, uint64_t *sum);

enum placing {
    PLACE_END_LAST = 1,  /* the last byte, and the aligned word that holds it, become visible last */
    PLACE_ANY_ORDER = 2, /* faster, but not for a WRITE, whose target may be watching flags all along it */
};

/* Fills a span. `placing` is a mask. */
bool span_write(const struct span *span, const void *from, unsigned placing);

/* Stands in for span_write, to imitate when an adapter writes. It uses span_write_now. */
struct placer {
    bool (*place)(struct placer *placer, const struct span *span, const void *from, unsigned placing);
};

/* For this thread, until it is called with NULL. */
void memory_divert(struct placer *placer);
bool span_write_now(const struct span *span, const void *from, unsigned placing);

/* As span_read and span_write_now, for one pinned range. */
bool memory_copy_guarded(void *to, const void *from, uint32_t length, unsigned placing, bool writes);

static inline bool memory_read(void *to, const void *from, uint32_t length)
{
#if SHORT_COPY_SIZE
    if (length <= SHORT_COPY_SIZE)
        return short_copy(to, from, length);
#endif
    return memory_copy_guarded(to, from, length, 0, false);
}

static inline bool memory_write(void *to, const void *from, uint32_t length, unsigned placing)
{
#if SHORT_COPY_SIZE
    bool keeps_order = !(placing & PLACE_END_LAST) || (length >= 8 && ((uintptr_t)to + length) % 8 == 0);
    if (length <= SHORT_COPY_SIZE && keeps_order)
        return short_copy(to, from, length);
#endif
    return memory_copy_guarded(to, from, length, placing, true);
}

/* `word` must be aligned. These are atomic against the program's own atomic instructions too. */
bool memory_compare_swap(void *word, uint64_t compare, uint64_t swap, uint64_t *original);
bool memory_fetch_add(void *word, uint64_t add, uint64_t *original);

/*
 * Whether this thread is in the middle of an access to the page of `*address`, or with NULL to any page. A signal
 * handler that interrupts the access may fault too.
 */
bool memory_is_touching(void *const *address);

/* Does not return if this thread faulted inside this module. A handler that calls it needs SA_NODEFER. */
void memory_recover(void);
