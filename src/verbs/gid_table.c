#include "verbs/gid_table.h"

#include <errno.h>
#include <stdio.h>

#include "base/util.h"
#include "cm/ports.h"

enum { LAST_ASSUMED_INDEX = 3 };

/* ISATAP's form of a link-local address (RFC 5214), which ends with an IPv4 address. */
static const uint8_t link_local_prefix[12] = {0xfe, 0x80, [10] = 0x5e, 0xfe};

void gid_table_init(struct gid_table *table, const struct netdev *netdev)
{
    *table = (struct gid_table){.size = MAX_GIDS};
    for (unsigned i = 0; i < table->size; i++)
        table->entries[i].owner = (uint8_t)(i >= netdev->gid_count && i <= LAST_ASSUMED_INDEX ? 0 : i);
    gid_table_update(table, netdev);
}

void gid_table_init_as_linux(struct gid_table *table, const struct netdev *netdev, unsigned per_address,
                             unsigned length)
{
    *table = (struct gid_table){.size = MIN(length, per_address * (1 + MAX_GIDS))};
    for (unsigned i = 0; i < table->size; i++) {
        unsigned position = i / per_address;
        table->entries[i] = (struct gid_entry){.owner = (uint8_t)((MAX(position, 1) + 1) * per_address - 1),
                                               .link_local = position == 0,
                                               .roce_v1 = i % per_address < per_address - 1};
    }
    gid_table_update(table, netdev);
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
static bool may_take(const struct gid_table *table, const struct gid_entry *entry, const struct gid *gid)
{
    if (entry->used || &table->entries[entry->owner] != entry)
        return false;
    return !gid_is_link_local(gid) || gid_is_link_local(&entry->gid) || gid_is_wildcard(&entry->gid);
}

/* False if the address is there already, or has no entry to take. */
static bool add(struct gid_table *table, const struct gid *gid, bool only_former_index)
{
    if (gid_table_find(table, gid) >= 0)
        return false;
    for (struct gid_entry *entry = table->entries; entry < table->entries + table->size; entry++) {
        if (only_former_index ? gid_equal(&entry->gid, gid) : may_take(table, entry, gid)) {
            entry->gid = *gid;
            entry->used = true;
            return true;
        }
    }
    return false;
}

bool gid_table_update(struct gid_table *table, const struct netdev *netdev)
{
    bool changed = false;

    for (struct gid_entry *entry = table->entries; entry < table->entries + table->size; entry++) {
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
    if (index >= table->size)
        return NULL;
    const struct gid_entry *entry = &table->entries[table->entries[index].owner];
    return entry->used ? &entry->gid : NULL;
}

bool gid_table_show(const struct gid_table *table, unsigned index, struct gid *gid)
{
    const struct gid *address = gid_table_at(table, index);

    *gid = address ? *address : (struct gid){0};
    if (address && table->entries[index].link_local && gid_is_ipv4(address))
        memcpy(gid->raw, link_local_prefix, sizeof link_local_prefix);
    return address;
}

struct gid gid_behind_link_local(const struct gid *gid)
{
    if (memcmp(gid->raw, link_local_prefix, sizeof link_local_prefix) != 0)
        return *gid;
    return gid_from_ipv4(gid->raw + sizeof link_local_prefix);
}

int gid_table_find(const struct gid_table *table, const struct gid *gid)
{
    for (int i = 0; i < (int)table->size; i++)
        if (table->entries[i].used && gid_equal(&table->entries[i].gid, gid))
            return i;
    return -1;
}

int gid_table_find_family(const struct gid_table *table, const struct gid *like)
{
    for (int i = 0; i < (int)table->size; i++)
        if (table->entries[i].used && gid_is_ipv4(&table->entries[i].gid) == gid_is_ipv4(like))
            return i;
    return -1;
}

struct gid_indexes_text gid_table_indexes(const struct gid_table *table)
{
    struct gid_indexes_text list = {"none"};
    size_t length = 0;

    for (unsigned index = 0; index < table->size; index++) {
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
