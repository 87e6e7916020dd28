/* Finding the sockets of fabric/local.h that listen in this network namespace. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct listeners {
    struct listener {
        uint16_t port;
        char name[48];
    } * items;
    size_t count;
};

/*
 * Those of any fabric and user whose name starts with one of `prefixes`, which end with NULL. Returns an errno, or 0
 * and `items` to be freed.
 */
int listeners_find(const char *const *prefixes, struct listeners *found);
