/* Random choices that follow from a seed, and failures that name it. */
#pragma once

#include "base/util.h"

extern uint64_t sim_random;

/* Reads [FIRST [COUNT]]. With neither, it is 300 seeds from 1. */
bool seeds_parse(int argc, char **argv, uint64_t *first, uint64_t *count);

void seed_begin(uint64_t seed);

/* Each simulator supplies this. It ends the line "seed N failed", and says how to repeat the run. */
void seed_describe(uint64_t seed);

__attribute__((noreturn, format(printf, 1, 2))) void sim_fail(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : sim_fail(__VA_ARGS__))

static inline uint32_t below(uint64_t limit)
{
    return (uint32_t)(random_next(&sim_random) % limit);
}

static inline bool chance(unsigned thousandths)
{
    return thousandths && below(1000) < thousandths;
}

#define ONE_OF(...) ((const uint32_t[]){__VA_ARGS__}[below(sizeof((uint32_t[]){__VA_ARGS__}) / sizeof(uint32_t))])
