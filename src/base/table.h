/* An intrusive hash table from 64-bit keys to nodes. Keys may repeat. A zeroed table is empty. */
#pragma once

#include "base/list.h"

struct table_node {
    struct list_node link;
    uint64_t key;
};

struct table {
    struct list *buckets;
    struct list only_bucket; /* stands in until there is memory for more */
    size_t bucket_count, count;
    uint64_t seed; /* set it while the table is empty, if a peer chooses the keys */
};

/* Cannot fail: without memory the table only gets slower. */
void table_insert(struct table *table, struct table_node *node, uint64_t key);

/* Does nothing to a node that is in no table. A table that becomes empty holds no memory. */
void table_remove(struct table *table, struct table_node *node);

/* The first node with this key, and the one after a node; or NULL. */
struct table_node *table_find(struct table *table, uint64_t key);
struct table_node *table_find_next(const struct table_node *node);

/* Folds one more value into a key. The caller must then compare the values themselves. */
static inline uint64_t table_key_add(uint64_t key, uint64_t value)
{
    return random_next(&key) ^ value;
}

static inline void *table_owner(struct table_node *node, size_t offset)
{
    return node ? (char *)node - offset : NULL;
}

/* The first item with this key, or NULL. */
#define TABLE_FIND(table, key, type, member) ((type *)table_owner(table_find(table, key), offsetof(type, member)))

/* Declares `item` and visits each with this key. The body must not change the table and then go on. */
#define TABLE_EACH(type, item, table, key, member)                                                                     \
    for (__typeof__(type) *item = TABLE_FIND(table, key, type, member); (item);                                        \
         (item) = table_owner(table_find_next(&(item)->member), offsetof(type, member)))
