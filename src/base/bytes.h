/* Unaligned integers in a fixed byte order. */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

#define DEFINE_FIELD(order, bits)                                                                                      \
    static inline uint##bits##_t get_##order##bits(const uint8_t *at)                                                  \
    {                                                                                                                  \
        uint##bits##_t value;                                                                                          \
        memcpy(&value, at, sizeof value);                                                                              \
        return order##bits##toh(value);                                                                                \
    }                                                                                                                  \
    static inline void put_##order##bits(uint8_t *at, uint##bits##_t value)                                            \
    {                                                                                                                  \
        value = hto##order##bits(value);                                                                               \
        memcpy(at, &value, sizeof value);                                                                              \
    }

DEFINE_FIELD(be, 16)
DEFINE_FIELD(be, 32)
DEFINE_FIELD(be, 64)
DEFINE_FIELD(le, 32)
DEFINE_FIELD(le, 64)
