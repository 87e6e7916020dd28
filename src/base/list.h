/* An intrusive doubly linked list. A zeroed list is empty and a zeroed node is on no list. */
#pragma once

#include "base/util.h"

struct list_node {
    struct list_node *next, *previous;
    bool linked;
};

struct list {
    struct list_node *first, *last;
};

static inline void list_append(struct list *list, struct list_node *node)
{
    *node = (struct list_node){.previous = list->last, .linked = true};
    *(list->last ? &list->last->next : &list->first) = node;
    list->last = node;
}

/* Does nothing to a node that is on no list. */
static inline void list_remove(struct list *list, struct list_node *node)
{
    if (!node->linked)
        return;
    *(node->previous ? &node->previous->next : &list->first) = node->next;
    *(node->next ? &node->next->previous : &list->last) = node->previous;
    node->linked = false;
}

static inline void *list_owner(struct list_node *node, size_t offset)
{
    return node ? (char *)node - offset : NULL;
}

/* The first item, or NULL. */
#define LIST_FIRST_ITEM(list, type, member) ((type *)list_owner((list)->first, offsetof(type, member)))

/* Declares `item` and visits each in order. The body may remove or free `item`, but no other. */
#define LIST_EACH(type, item, list, member)                                                                            \
    for (__typeof__(type) *item = LIST_FIRST_ITEM(list, type, member), *item##_next;                                   \
         (item) && (item##_next = list_owner((item)->member.next, offsetof(type, member)), true);                      \
         (item) = item##_next)
