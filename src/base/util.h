/* Small helpers that every layer shares. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h> /* now, so that it cannot bring back its MIN and MAX later */

/* Unlike libc's, these read each argument once: a clock or a shared value may change between two readings. */
#undef MIN
#undef MAX
#define MIN(a, b) CHOOSE(a, <, b, __COUNTER__)
#define MAX(a, b) CHOOSE(a, >, b, __COUNTER__)
#define CHOOSE(a, relation, b, id) CHOOSE_WITH_ID(a, relation, b, id)
#define CHOOSE_WITH_ID(a, relation, b, id)                                                                             \
    ({                                                                                                                 \
        __typeof__((a) + (b)) first_##id = (a), second_##id = (b);                                                     \
        first_##id relation second_##id ? first_##id : second_##id;                                                    \
    })

/* For the few functions whose place in or out of a caller decides what a small message costs. */
#define ALWAYS_INLINE __attribute__((always_inline)) inline
#define NOINLINE __attribute__((noinline))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define DIV_ROUND_UP(value, unit) (((value) + (unit)-1) / (unit))

/* Times are nanoseconds on a monotonic clock. */
#define MICROSECONDS(count) ((uint64_t)(count)*1000)
#define MILLISECONDS(count) ((uint64_t)(count)*1000000)
#define NEVER UINT64_MAX

static inline uint32_t round_up_power_of_two(uint32_t value)
{
    return value <= 1 ? 1 : 1U << (32 - __builtin_clz(value - 1));
}

/* SplitMix64: any seed is a good one. Not for secrets. */
static inline uint64_t random_next(uint64_t *state)
{
    uint64_t value = *state += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}
