#include "base/table.h"

#include <stdlib.h>

enum { SMALL_COUNT = 8, GROWTH = 4 };

static struct list *bucket_of(struct table *table, uint64_t key)
{
    key ^= table->seed;
    return table->buckets ? &table->buckets[random_next(&key) & (table->bucket_count - 1)] : &table->only_bucket;
}

static void grow(struct table *table)
{
    size_t old_count = table->buckets ? table->bucket_count : 1;
    size_t new_count = MAX(old_count, SMALL_COUNT) * GROWTH;
    struct list *allocated = table->buckets, *old = allocated ? allocated : &table->only_bucket;
    struct list *buckets = calloc(new_count, sizeof *buckets);
    if (!buckets)
        return;

    table->buckets = buckets;
    table->bucket_count = new_count;
    for (size_t i = 0; i < old_count; i++)
        LIST_EACH (struct table_node, node, &old[i], link)
            list_append(bucket_of(table, node->key), &node->link);
    table->only_bucket = (struct list){0};
    free(allocated);
}

void table_insert(struct table *table, struct table_node *node, uint64_t key)
{
    if (table->count++ >= MAX(table->bucket_count, SMALL_COUNT))
        grow(table);
    node->key = key;
    list_append(bucket_of(table, key), &node->link);
}

void table_remove(struct table *table, struct table_node *node)
{
    if (!node->link.linked)
        return;
    list_remove(bucket_of(table, node->key), &node->link);
    if (--table->count)
        return;
    free(table->buckets);
    *table = (struct table){.seed = table->seed};
}

static struct table_node *first_with_key(struct list_node *link, uint64_t key)
{
    for (; link; link = link->next)
        if (CONTAINER_OF(link, struct table_node, link)->key == key)
            return CONTAINER_OF(link, struct table_node, link);
    return NULL;
}

struct table_node *table_find(struct table *table, uint64_t key)
{
    return first_with_key(bucket_of(table, key)->first, key);
}

struct table_node *table_find_next(const struct table_node *node)
{
    return first_with_key(node->link.next, node->key);
}
