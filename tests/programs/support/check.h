/* Checks that end the program with a message, and data whose every byte can be checked. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line, const char *format, ...);
void check_equal_at(const char *file, int line, const char *text, long long value, long long expected);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false (errno: %m)", #condition))
#define CHECK_EQUAL(value, expected) check_equal_at(__FILE__, __LINE__, #value, (value), (expected))
#define CHECK_OK(call) CHECK_EQUAL(call, 0)

/* Evaluates to a pointer that must not be NULL. */
#define MUST(call)                                                                                                     \
    ({                                                                                                                 \
        __auto_type made = (call);                                                                                     \
        if (!made)                                                                                                     \
            FAIL("%s failed: %m", #call);                                                                              \
        made;                                                                                                          \
    })

/* The call must return NULL and set errno. */
#define CHECK_REFUSED(call, error)                                                                                     \
    do {                                                                                                               \
        errno = 0;                                                                                                     \
        CHECK(!(call));                                                                                                \
        check_equal_at(__FILE__, __LINE__, "errno of " #call, errno, error);                                           \
    } while (0)

#define LENGTH_OF(array) (sizeof(array) / sizeof *(array))

/* Seconds on the monotonic clock. */
double now(void);

/* How long a program waits for something that must happen. */
enum { TIMEOUT_SECONDS = 40 };

/* Zeroed, page-aligned memory that takes no room until it is touched. */
void *map_memory(size_t size);

/* Bytes that differ with both seed and position, so that misplaced, stale and repeated data all show. */
void pattern_fill(void *memory, size_t size, uint64_t seed);

/* The offset of the first byte that differs from the pattern, or `size`. */
size_t pattern_match(const void *memory, size_t size, uint64_t seed);

#define CHECK_PATTERN(memory, size, seed) CHECK_EQUAL(pattern_match(memory, size, seed), size)

bool all_bytes_are(const void *memory, size_t size, uint8_t value);
