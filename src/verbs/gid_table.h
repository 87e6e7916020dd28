/* Which of an interface's addresses each GID index stands for. The control lock covers a table. */
#pragma once

#include "os/netdev.h"

struct gid_table {
    struct gid_entry {
        struct gid gid; /* stays when the address goes, so that it can return to the same index */
        bool used;
        bool repeats_first; /* the index always shows GID 0 */
    } entries[MAX_GIDS];
};

/* Lists the addresses in order. Scripts assume index 1 or 3, so those up to 3 that are left repeat GID 0. */
void gid_table_init(struct gid_table *table, const struct netdev *netdev);

/* Follows the interface's addresses without moving any, and returns whether the table changed. */
bool gid_table_update(struct gid_table *table, const struct netdev *netdev);

/* NULL for an index that is empty or out of range. */
const struct gid *gid_table_at(const struct gid_table *table, unsigned index);

/* The lowest index of an address, or -1. */
int gid_table_find(const struct gid_table *table, const struct gid *gid);

/* The lowest index of an address with the same IP version as `like`, or -1. */
int gid_table_find_family(const struct gid_table *table, const struct gid *like);

struct gid_indexes_text {
    char text[4 * MAX_GIDS];
};

/* The indexes in use, as "0 to 3, 5" or "none". */
struct gid_indexes_text gid_table_indexes(const struct gid_table *table);
