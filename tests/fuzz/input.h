/* A fuzzer's input as a list of choices. Past its end, every choice is 0. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static struct input {
    const uint8_t *at;
    size_t left;
} input;

static inline void take_bytes(void *out, size_t size)
{
    size_t present = MIN(size, input.left);
    memset(out, 0, size);
    if (present)
        memcpy(out, input.at, present);
    input.at += present;
    input.left -= present;
}

/* A number below `bound`, from as few bytes as that needs. */
static inline uint32_t take(uint32_t bound)
{
    uint32_t value = 0;
    take_bytes(&value, bound <= 1 << 8 ? 1 : bound <= 1 << 16 ? 2 : 4);
    return value % bound;
}

#define TAKE_FROM(array) ((array)[take(ARRAY_SIZE(array))])

/* Changes a few bytes. */
static inline void take_damage(void *bytes, size_t size)
{
    for (uint32_t left = size ? 1 + take(4) : 0; left; left--) {
        uint32_t offset = take((uint32_t)size);
        ((uint8_t *)bytes)[offset] ^= (uint8_t)take(256);
    }
}

#define REQUIRE(condition)                                                                                             \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition), abort()))
