#include "fabric/listeners.h"

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The table moves while it is read, so a socket may come twice. False if there is no memory. */
static bool add_once(struct listeners *found, const struct listener *listener)
{
    for (size_t i = 0; i < found->count; i++)
        if (found->items[i].port == listener->port && strcmp(found->items[i].name, listener->name) == 0)
            return true;
    struct listener *items = reallocarray(found->items, found->count + 1, sizeof *items);
    if (!items)
        return false;
    found->items = items;
    found->items[found->count++] = *listener;
    return true;
}

static bool starts_with_any(const char *name, const char *const *prefixes)
{
    for (; *prefixes; prefixes++)
        if (strncmp(name, *prefixes, strlen(*prefixes)) == 0)
            return true;
    return false;
}

int listeners_find(const char *const *prefixes, struct listeners *found)
{
    FILE *table = fopen("/proc/net/unix", "re");
    int error = 0;

    *found = (struct listeners){0};
    if (!table)
        return errno;
    for (char line[256]; !error && fgets(line, sizeof line, table);) {
        struct listener listener;
        char port[8];
        /* Those flags mark a listener. */
        if (sscanf(line, "%*s %*s %*s 00010000 %*s %*s %*s @uroce/%5[0-9]/%47s", port, listener.name) != 2 ||
            !starts_with_any(listener.name, prefixes))
            continue;
        listener.port = (uint16_t)strtoul(port, NULL, 10);
        if (!add_once(found, &listener))
            error = ENOMEM;
    }
    fclose(table);
    if (error)
        free(found->items);
    return error;
}
