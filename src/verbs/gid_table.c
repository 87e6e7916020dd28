#include "verbs/gid_table.h"

#include <errno.h>
#include <stdio.h>

#include "cm/ports.h"

enum { LAST_ASSUMED_INDEX = 3 };

void gid_table_init(struct gid_table *table, const struct netdev *netdev)
{
    *table = (struct gid_table){0};
    for (unsigned i = 0; i < MAX_GIDS; i++) {
        if (i < netdev->gid_count)
            table->entries[i] = (struct gid_entry){.gid = netdev->gids[i], .used = true};
        else
            table->entries[i].repeats_first = i >= 1 && i <= LAST_ASSUMED_INDEX;
    }
}

/* A `struct netdev` leaves some addresses out, so the kernel has the last word. */
static bool has_gone(const struct gid *gid, const struct netdev *netdev)
{
    unsigned interface = netdev->index;

    for (unsigned i = 0; i < netdev->gid_count; i++)
        if (gid_equal(&netdev->gids[i], gid))
            return false;
    return netdev_find_address(gid, &interface) == EADDRNOTAVAIL;
}

/* After a link flap the link-local address returns first, and must leave the others' indexes to them. */
static bool may_take(const struct gid_entry *entry, const struct gid *gid)
{
    if (entry->used || entry->repeats_first)
        return false;
    return !gid_is_link_local(gid) || gid_is_link_local(&entry->gid) || gid_is_wildcard(&entry->gid);
}

/* False if the address is there already, or has no entry to take. */
static bool add(struct gid_table *table, const struct gid *gid, bool only_former_index)
{
    if (gid_table_find(table, gid) >= 0)
        return false;
    for (struct gid_entry *entry = table->entries; entry < table->entries + MAX_GIDS; entry++) {
        if (only_former_index ? gid_equal(&entry->gid, gid) : may_take(entry, gid)) {
            *entry = (struct gid_entry){.gid = *gid, .used = true};
            return true;
        }
    }
    return false;
}

bool gid_table_update(struct gid_table *table, const struct netdev *netdev)
{
    bool changed = false;

    for (struct gid_entry *entry = table->entries; entry < table->entries + MAX_GIDS; entry++) {
        if (entry->used && has_gone(&entry->gid, netdev)) {
            entry->used = false;
            changed = true;
        }
    }
    for (unsigned i = 0; i < netdev->gid_count; i++)
        changed |= add(table, &netdev->gids[i], true);
    for (unsigned i = 0; i < netdev->gid_count; i++)
        changed |= add(table, &netdev->gids[i], false);
    return changed;
}

const struct gid *gid_table_at(const struct gid_table *table, unsigned index)
{
    if (index >= MAX_GIDS)
        return NULL;
    const struct gid_entry *entry = &table->entries[table->entries[index].repeats_first ? 0 : index];
    return entry->used ? &entry->gid : NULL;
}

int gid_table_find(const struct gid_table *table, const struct gid *gid)
{
    for (int i = 0; i < MAX_GIDS; i++)
        if (table->entries[i].used && gid_equal(&table->entries[i].gid, gid))
            return i;
    return -1;
}

int gid_table_find_family(const struct gid_table *table, const struct gid *like)
{
    for (int i = 0; i < MAX_GIDS; i++)
        if (table->entries[i].used && gid_is_ipv4(&table->entries[i].gid) == gid_is_ipv4(like))
            return i;
    return -1;
}

struct gid_indexes_text gid_table_indexes(const struct gid_table *table)
{
    struct gid_indexes_text list = {"none"};
    size_t length = 0;

    for (unsigned index = 0; index < MAX_GIDS; index++) {
        if (!gid_table_at(table, index))
            continue;
        unsigned first = index;
        while (gid_table_at(table, index + 1))
            index++;
        length += (size_t)snprintf(list.text + length, sizeof list.text - length, "%s%u", length ? ", " : "", first);
        if (index > first)
            length += (size_t)snprintf(list.text + length, sizeof list.text - length, " to %u", index);
    }
    return list;
}
