/* Which of an interface's addresses each GID index stands for. The control lock covers a table. */
#pragma once

#include "os/netdev.h"

/* A card gives two indexes to its link-local GID, and two to each address. */
enum { MAX_GID_INDEXES = 2 * (1 + MAX_GIDS) };

struct gid_table {
    struct gid_entry {
        struct gid gid; /* stays when the address goes, so that it can return to the same index */
        bool used;
        uint8_t owner;   /* the index whose address this one has: its own, unless it repeats another */
        bool link_local; /* it shows that address in its link-local form */
        bool roce_v1;    /* it is listed as RoCE v1, though its packets are v2 like all others */
    } entries[MAX_GID_INDEXES];
    unsigned size; /* the indexes that can be in use */
};

/* Lists the addresses in order. Scripts assume index 1 or 3, so those up to 3 that are left repeat GID 0. */
void gid_table_init(struct gid_table *table, const struct netdev *netdev);

/*
 * Lays the table out as Linux does: a link-local GID, then the addresses, each with `per_address` indexes of which the
 * last is for RoCE v2. The link-local GID is another name for the first address, so it works without IPv6.
 */
void gid_table_init_as_linux(struct gid_table *table, const struct netdev *netdev, unsigned per_address,
                             unsigned length);

/* Follows the interface's addresses without moving any, and returns whether the table changed. */
bool gid_table_update(struct gid_table *table, const struct netdev *netdev);

/* The address that packets have. NULL for an index that is empty or out of range. */
const struct gid *gid_table_at(const struct gid_table *table, unsigned index);

/* The GID that programs see. False, with zeros, for an index that is empty or out of range. */
bool gid_table_show(const struct gid_table *table, unsigned index, struct gid *gid);

/* The IPv4 address that a link-local GID of such a table stands for, or else `gid` itself. */
struct gid gid_behind_link_local(const struct gid *gid);

/* An address's own index, or -1. */
int gid_table_find(const struct gid_table *table, const struct gid *gid);

/* The own index of the first address with the same IP version as `like`, or -1. */
int gid_table_find_family(const struct gid_table *table, const struct gid *like);

struct gid_indexes_text {
    char text[4 * MAX_GID_INDEXES];
};

/* The indexes in use, as "0 to 3, 5" or "none". */
struct gid_indexes_text gid_table_indexes(const struct gid_table *table);
