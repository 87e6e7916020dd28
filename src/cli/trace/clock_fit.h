/* Finds how far one clock is ahead of another, from packets that were timed by both. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* One packet in two files. Times are from 0 to INT64_MAX / 2. */
struct anchor {
    int64_t times[2];
    uint32_t ends; /* its two addresses, in either order */
    uint16_t files[2];
    bool is_reversed; /* tells the two directions apart, without saying which is which */
    bool was_resent;  /* so that the two times may be of different transmissions */
};

/* The offset is linear between knots, and constant beyond them. With no knot it is 0. */
struct clock_map {
    struct knot {
        int64_t time, offset;
    } * knots; /* from malloc */
    size_t count;
};

int64_t clock_map_offset(const struct clock_map *map, int64_t time);

/*
 * Makes the map for `side` of the anchors, given that of the other side. They are of one pair of addresses, in order of
 * time. `sends` is believed if they all go one way. False when out of memory.
 */
bool clock_fit(struct clock_map *map, const struct anchor *anchors, size_t count, unsigned side,
               const struct clock_map *other, bool sends);
