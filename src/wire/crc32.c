#include "wire/crc32.h"

#include <libdeflate.h>
#include <stdbool.h>

#include "base/memory_copy.h"

/* Polynomials are bit-reflected: bit 31 is x^0. */
#define POLYNOMIAL 0xedb88320U
#define X_TO_THE_0 0x80000000U
#define X_TO_THE_MINUS_8 0x6567cb95U

#ifdef __x86_64__
#include <immintrin.h>

/* libdeflate cannot copy as it goes, and does not use 256-bit carry-less multiplies. It serves everywhere else. */
#define WIDE __attribute__((target("avx2,pclmul,vpclmulqdq")))
#define WIDE_INLINE WIDE __attribute__((always_inline)) static inline

enum { WIDE_MIN_SIZE = 32 };

/* Multiplying by x^(n + 32) and x^(n - 32) moves the halves of a block n bits ahead. */
#define AHEAD_128 _mm_set_epi64x(0x0ccaa009e, 0x1751997d0)
#define AHEAD_256 _mm_set_epi64x(0x15a546366, 0x0f1da05aa)
#define AHEAD_512 _mm_set_epi64x(0x1c6e41596, 0x154442bd4)
#define AHEAD_1024 _mm_set_epi64x(0x14a7fe880, 0x1e88ef372)
#define AHEAD_2048 _mm_set_epi64x(0x1322d1430, 0x11542778a)

static bool is_wide(size_t size)
{
    return size >= WIDE_MIN_SIZE && __builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2");
}

WIDE_INLINE __m128i fold(__m128i sum, __m128i ahead, __m128i next)
{
    return _mm_clmulepi64_si128(sum, ahead, 0x00) ^ _mm_clmulepi64_si128(sum, ahead, 0x11) ^ next;
}

WIDE_INLINE __m256i fold_two(__m256i sum, __m128i ahead, __m256i next)
{
    __m256i both = _mm256_broadcastsi128_si256(ahead);
    return _mm256_clmulepi64_epi128(sum, both, 0x00) ^ _mm256_clmulepi64_epi128(sum, both, 0x11) ^ next;
}

/* Each byte is read once, so the sum and the copy agree. `to` may be NULL. */
WIDE_INLINE __m128i take(uint8_t *to, const uint8_t *from, size_t at)
{
    __m128i block = _mm_loadu_si128((const void *)(from + at));
    __asm__("" : "+x"(block));
    if (to)
        _mm_storeu_si128((void *)(to + at), block);
    return block;
}

WIDE_INLINE __m256i take_two(uint8_t *to, const uint8_t *from, size_t at)
{
    __m256i blocks = _mm256_loadu_si256((const void *)(from + at));
    __asm__("" : "+x"(blocks));
    if (to)
        _mm256_storeu_si256((void *)(to + at), blocks);
    return blocks;
}

/* From 128 bits to 64 by two more folds, and to the remainder by Barrett's method. */
WIDE_INLINE uint32_t reduce(__m128i sum)
{
    const __m128i low = _mm_set_epi32(0, 0, 0, -1), barrett = _mm_set_epi64x(0x1f7011641, 0x1db710641);

    sum = _mm_clmulepi64_si128(sum, AHEAD_128, 0x10) ^ _mm_srli_si128(sum, 8);
    sum = _mm_clmulepi64_si128(sum & low, _mm_set_epi64x(0, 0x163cd6124), 0x00) ^ _mm_srli_si128(sum, 4);
    __m128i quotient = _mm_clmulepi64_si128(sum & low, barrett, 0x10);
    return (uint32_t)_mm_extract_epi32(_mm_clmulepi64_si128(quotient & low, barrett, 0x00) ^ sum, 1);
}

WIDE_INLINE uint32_t sum_wide(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size)
{
    __m128i sum = take(to, from, 0) ^ _mm_cvtsi32_si128((int)~crc);
    size_t odd = size % 16, at = 16 + odd;

    /* Zeros in front change no sum, so the odd bytes come first and the rest is whole blocks. */
    if (odd) {
        uint8_t head[48] = {0};
        _mm_storeu_si128((void *)(head + 16), sum);
        _mm_storeu_si128((void *)(head + 32), take(to, from, 16));
        sum = fold(take(NULL, head, odd), AHEAD_128, take(NULL, head, 16 + odd));
    }
    if (size - at >= 128) {
        __m256i a = take_two(to, from, at) ^ _mm256_zextsi128_si256(fold(sum, AHEAD_128, _mm_setzero_si128()));
        __m256i b = take_two(to, from, at + 32), c = take_two(to, from, at + 64), d = take_two(to, from, at + 96);
        for (at += 128; size - at >= 128; at += 128) {
            a = fold_two(a, AHEAD_1024, take_two(to, from, at));
            b = fold_two(b, AHEAD_1024, take_two(to, from, at + 32));
            c = fold_two(c, AHEAD_1024, take_two(to, from, at + 64));
            d = fold_two(d, AHEAD_1024, take_two(to, from, at + 96));
        }
        a = fold_two(fold_two(fold_two(a, AHEAD_256, b), AHEAD_256, c), AHEAD_256, d);
        for (; size - at >= 32; at += 32)
            a = fold_two(a, AHEAD_256, take_two(to, from, at));
        sum = fold(_mm256_castsi256_si128(a), AHEAD_128, _mm256_extracti128_si256(a, 1));
    }
    for (; at < size; at += 16)
        sum = fold(sum, AHEAD_128, take(to, from, at));
    return ~reduce(sum);
}

/* Where there is AVX-512, an instruction multiplies twice as much in the same time. */
#define WIDEST __attribute__((target("avx2,avx512f,pclmul,vpclmulqdq")))
#define WIDEST_INLINE WIDEST __attribute__((always_inline)) static inline

enum { WIDEST_STEP = 256, WIDEST_MIN_SIZE = 1024, XOR_OF_THREE = 0x96 };

static bool is_widest(size_t size)
{
    return size >= WIDEST_MIN_SIZE && is_wide(size) && __builtin_cpu_supports("avx512f");
}

WIDEST_INLINE __m512i fold_four(__m512i sum, __m128i ahead, __m512i next)
{
    __m512i all = _mm512_broadcast_i32x4(ahead);
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sum, all, 0x00), _mm512_clmulepi64_epi128(sum, all, 0x11),
                                     next, XOR_OF_THREE);
}

WIDEST_INLINE __m512i take_four(uint8_t *to, const uint8_t *from, size_t at)
{
    __m512i blocks = _mm512_loadu_si512(from + at);
    __asm__("" : "+v"(blocks));
    if (to)
        _mm512_storeu_si512(to + at, blocks);
    return blocks;
}

/* `size` is a multiple of WIDEST_STEP. */
WIDEST_INLINE uint32_t sum_widest(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size)
{
    __m512i a = take_four(to, from, 0) ^ _mm512_zextsi128_si512(_mm_cvtsi32_si128((int)~crc));
    __m512i b = take_four(to, from, 64), c = take_four(to, from, 128), d = take_four(to, from, 192);

    for (size_t at = WIDEST_STEP; at < size; at += WIDEST_STEP) {
        a = fold_four(a, AHEAD_2048, take_four(to, from, at));
        b = fold_four(b, AHEAD_2048, take_four(to, from, at + 64));
        c = fold_four(c, AHEAD_2048, take_four(to, from, at + 128));
        d = fold_four(d, AHEAD_2048, take_four(to, from, at + 192));
    }
    a = fold_four(fold_four(a, AHEAD_1024, c), AHEAD_512, fold_four(b, AHEAD_1024, d));
    __m256i half = fold_two(_mm512_castsi512_si256(a), AHEAD_256, _mm512_extracti64x4_epi64(a, 1));
    return ~reduce(fold(_mm256_castsi256_si128(half), AHEAD_128, _mm256_extracti128_si256(half, 1)));
}

WIDEST static uint32_t update_widest(uint32_t crc, const void *bytes, size_t size)
{
    return sum_widest(crc, NULL, bytes, size);
}

WIDEST __attribute__((nonnull)) static uint32_t copy_widest(uint32_t crc, void *to, const void *from, size_t size)
{
    return sum_widest(crc, to, from, size);
}

WIDE static uint32_t update_wide(uint32_t crc, const void *bytes, size_t size)
{
    return sum_wide(crc, NULL, bytes, size);
}

WIDE __attribute__((nonnull)) static uint32_t copy_wide(uint32_t crc, void *to, const void *from, size_t size)
{
    return sum_wide(crc, to, from, size);
}
#endif

uint32_t crc32_update(uint32_t crc, const void *bytes, size_t size)
{
#ifdef __x86_64__
    if (is_widest(size)) {
        size_t whole = size - size % WIDEST_STEP;
        crc = update_widest(crc, bytes, whole);
        bytes = (const uint8_t *)bytes + whole;
        size -= whole;
    }
    if (is_wide(size))
        return update_wide(crc, bytes, size);
#endif
    return size ? libdeflate_crc32(crc, bytes, size) : crc;
}

uint32_t crc32_copy(uint32_t crc, void *to, const void *from, size_t size)
{
#ifdef __x86_64__
    if (is_widest(size)) {
        size_t whole = size - size % WIDEST_STEP;
        crc = copy_widest(crc, to, from, whole);
        to = (uint8_t *)to + whole;
        from = (const uint8_t *)from + whole;
        size -= whole;
    }
    if (is_wide(size))
        return copy_wide(crc, to, from, size);
#endif
    return size ? crc32_update(crc, memory_copy(to, from, size), size) : crc;
}

static uint32_t multiply(uint32_t a, uint32_t b)
{
    uint32_t product = 0;
    for (; a; a <<= 1) {
        product ^= a >> 31 ? b : 0;
        b = b >> 1 ^ (b & 1 ? POLYNOMIAL : 0);
    }
    return product;
}

uint32_t crc32_rewind(uint32_t difference, size_t size)
{
    /* A stream's packets are mostly of one size. */
    static _Thread_local struct {
        size_t size;
        uint32_t factor;
    } last = {0, X_TO_THE_0};

    if (last.size != size) {
        last.size = size;
        last.factor = X_TO_THE_0;
        for (uint32_t power = X_TO_THE_MINUS_8; size; size >>= 1, power = multiply(power, power))
            if (size & 1)
                last.factor = multiply(last.factor, power);
    }
    return multiply(difference, last.factor);
}
