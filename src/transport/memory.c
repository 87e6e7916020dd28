#include "transport/memory.h"

#include <setjmp.h>
#include <string.h>

#include "base/util.h"
#include "wire/crc32.h"

/* The smallest page. A fault's address may lie outside the bytes asked for, but never outside their pages. */
enum { PAGE_BITS = 12 };

struct access {
    sigjmp_buf landing;
    const struct span_part *parts;
    unsigned count;
};

static _Thread_local struct access *volatile current;
static _Thread_local struct placer *diversion;

/* Runs `statement`, which touches these parts, and returns from the enclosing function whether it had no fault. */
#define RETURN_GUARDED(touched, touched_count, statement)                                                              \
    do {                                                                                                               \
        struct access here;                                                                                            \
        here.parts = touched;                                                                                          \
        here.count = touched_count;                                                                                    \
        if (sigsetjmp(here.landing, 0))                                                                                \
            return false;                                                                                              \
        current = &here;                                                                                               \
        atomic_signal_fence(memory_order_seq_cst);                                                                     \
        statement;                                                                                                     \
        atomic_signal_fence(memory_order_seq_cst);                                                                     \
        current = NULL;                                                                                                \
        return true;                                                                                                   \
    } while (0)

/* Without the top byte, where a pointer may have a tag that a fault's address lacks. */
static uint64_t page_of(uint64_t address)
{
    return address << 8 >> (8 + PAGE_BITS);
}

bool memory_is_touching(void *const *address)
{
    const struct access *access = current;
    if (!access || !address)
        return access;
    uint64_t page = page_of((uintptr_t)*address);
    for (unsigned i = 0; i < access->count; i++) {
        uintptr_t start = (uintptr_t)access->parts[i].memory;
        if (page >= page_of(start) && page <= page_of(start + access->parts[i].length - 1))
            return true;
    }
    return false;
}

void memory_recover(void)
{
    struct access *access = current;
    if (!access)
        return;
    current = NULL;
    siglongjmp(access->landing, 1);
}

static bool span_add(struct span *span, struct key_table *table, const struct key_request *request,
                     struct diagnosis *why)
{
    struct key *key = key_pin(table, request, why);
    if (key)
        span->parts[span->count++] =
            (struct span_part){key_memory(key, request->address), (uint32_t)request->length, key};
    return key;
}

enum cause span_of_key(struct span *span, struct key_table *table, const struct key_request *request,
                       struct diagnosis *why)
{
    span->count = 0;
    return request->length == 0 || span_add(span, table, request, why) ? CAUSE_NONE : why->cause;
}

enum cause span_of_sges(struct span *span, struct key_table *table, const struct sge_request *request,
                        struct diagnosis *why)
{
    uint32_t offset = request->offset;

    span->count = 0;
    const struct ibv_sge *sge = request->list;
    for (uint32_t left = request->length; left; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        /* The whole element must be valid, as on an adapter, even if less of it is used. */
        struct key_request whole = {.key = sge->lkey,
                                    .rights = request->rights,
                                    .pd = request->pd,
                                    .address = sge->addr,
                                    .length = sge->length};
        if (!span_add(span, table, &whole, why)) {
            span_release(span);
            return why->cause;
        }
        struct span_part *part = &span->parts[span->count - 1];
        part->memory += offset;
        part->length = MIN(left, sge->length - offset);
        left -= part->length;
        offset = 0;
    }
    return CAUSE_NONE;
}

void span_from(struct span *rest, const struct span *span, uint32_t offset)
{
    rest->count = 0;
    for (const struct span_part *part = span->parts; part < span->parts + span->count; part++) {
        if (offset < part->length)
            rest->parts[rest->count++] = (struct span_part){part->memory + offset, part->length - offset, part->key};
        offset -= MIN(offset, part->length);
    }
}

void span_release(struct span *span)
{
    for (unsigned i = 0; i < span->count; i++)
        if (span->parts[i].key)
            key_unpin(span->parts[i].key);
    span->count = 0;
}

/* The bodies below are not inlined, so that no variable of theirs lives across the sigsetjmp. */
__attribute__((noinline)) static void gather(const struct span_part *part, uint32_t offset, uint8_t *to,
                                             uint32_t length, uint32_t *crc, enum copy_style style)
{
    for (; length; part++) {
        if (offset >= part->length) {
            offset -= part->length;
            continue;
        }
        uint32_t size = MIN(length, part->length - offset);
        if (crc)
            *crc = crc32_copy(*crc, to, part->memory + offset, size);
        else
            copy_bytes(style, to, part->memory + offset, size);
        to += size;
        length -= size;
        offset = 0;
    }
}

bool span_read(const struct span *span, uint32_t offset, void *to, uint32_t length, uint32_t *crc)
{
    RETURN_GUARDED(span->parts, span->count, gather(span->parts, offset, to, length, crc, COPY_ASCENDING));
}

bool span_stream(const struct span *span, uint32_t offset, void *to, uint32_t length)
{
    RETURN_GUARDED(span->parts, span->count, gather(span->parts, offset, to, length, NULL, COPY_PAST_CACHE));
}

typedef uint64_t checksum_block __attribute__((vector_size(16)));
enum { CHECKSUM_BLOCKS = 4 };

static uint64_t mix(uint64_t total, uint64_t word)
{
    total = (total ^ word) * 0x9e3779b97f4a7c15;
    return total ^ total >> 32;
}

/* Fletcher's two sums, for each word of a cache line. */
static uint64_t add_to_checksum(uint64_t total, const uint8_t *bytes, size_t size)
{
    checksum_block sums[CHECKSUM_BLOCKS] = {0}, sums_of_sums[CHECKSUM_BLOCKS] = {0};
    bool has_lines = size >= sizeof sums;
    uint64_t word;

    for (; size >= sizeof sums; size -= sizeof sums) {
#pragma GCC unroll 4
        for (unsigned i = 0; i < CHECKSUM_BLOCKS; i++, bytes += sizeof *sums) {
            checksum_block block;
            memcpy(&block, bytes, sizeof block);
            sums_of_sums[i] += sums[i] += block;
        }
    }
    for (unsigned i = 0; has_lines && i < 2 * CHECKSUM_BLOCKS; i++)
        total = mix(mix(total, sums[i / 2][i % 2]), sums_of_sums[i / 2][i % 2]);
    for (; size >= sizeof word; size -= sizeof word, bytes += sizeof word) {
        memcpy(&word, bytes, sizeof word);
        total = mix(total, word);
    }
    for (; size; size--)
        total = mix(total, *bytes++);
    return total;
}

__attribute__((noinline)) static uint64_t sum_parts(const struct span *span)
{
    uint64_t total = 0;

    for (unsigned i = 0; i < span->count; i++)
        total = add_to_checksum(total, span->parts[i].memory, span->parts[i].length);
    return total;
}

bool span_checksum(const struct span *span, uint64_t *sum)
{
    RETURN_GUARDED(span->parts, span->count, *sum = sum_parts(span));
}

/* Programs poll the last byte or word. Release stores keep it behind the rest, and whole where it is aligned. */
static void copy_last_byte_last(enum copy_style style, uint8_t *to, const uint8_t *from, uint32_t length)
{
    uintptr_t end = (uintptr_t)to + length;
    uint32_t last = end % 8 == 0 && length >= 8 ? 8 : end % 4 == 0 && length >= 4 ? 4 : 1;
    union {
        uint64_t eight;
        uint32_t four;
    } word;

    if (length > last)
        copy_bytes(style, to, from, length - last);
    to += length - last;
    from += length - last;
    if (last == 8) {
        memcpy(&word, from, 8);
        __atomic_store_n((uint64_t *)(void *)to, word.eight, __ATOMIC_RELEASE);
    } else if (last == 4) {
        memcpy(&word, from, 4);
        __atomic_store_n((uint32_t *)(void *)to, word.four, __ATOMIC_RELEASE);
    } else {
        __atomic_store_n(to, *from, __ATOMIC_RELEASE);
    }
}

__attribute__((noinline)) static void scatter(const struct span *span, const uint8_t *from, unsigned placing)
{
    enum copy_style style = placing & PLACE_ANY_ORDER ? COPY_ANY_ORDER : COPY_ASCENDING;

    for (unsigned i = 0; i < span->count; from += span->parts[i++].length) {
        if (placing & PLACE_END_LAST && i == span->count - 1)
            copy_last_byte_last(style, span->parts[i].memory, from, span->parts[i].length);
        else
            copy_bytes(style, span->parts[i].memory, from, span->parts[i].length);
    }
}

bool span_write_now(const struct span *span, const void *from, unsigned placing)
{
    RETURN_GUARDED(span->parts, span->count, scatter(span, from, placing));
}

NOINLINE bool memory_copy_guarded(void *to, const void *from, uint32_t length, unsigned placing, bool writes)
{
    struct span span;

    span_of_own(&span, writes ? to : from, length);
    return writes ? span_write_now(&span, from, placing) : span_read(&span, 0, to, length, NULL);
}

void memory_divert(struct placer *placer)
{
    diversion = placer;
}

bool span_write(const struct span *span, const void *from, unsigned placing)
{
    if (__builtin_expect(diversion != NULL, 0))
        return diversion->place(diversion, span, from, placing);
    return span_write_now(span, from, placing);
}

bool memory_compare_swap(void *word, uint64_t compare, uint64_t swap, uint64_t *original)
{
    const struct span_part part = {word, sizeof *original, NULL};
    RETURN_GUARDED(&part, 1, *original = __sync_val_compare_and_swap((uint64_t *)word, compare, swap));
}

bool memory_fetch_add(void *word, uint64_t add, uint64_t *original)
{
    const struct span_part part = {word, sizeof *original, NULL};
    RETURN_GUARDED(&part, 1, *original = __sync_fetch_and_add((uint64_t *)word, add));
}
