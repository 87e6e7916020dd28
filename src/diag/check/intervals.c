/* A treap, ordered by start and then by the node's address, whose hash is also its priority. */
#include "diag/check/intervals.h"

#include "base/util.h"

static uint64_t priority(const struct interval *node)
{
    return random_next(&(uint64_t){(uintptr_t)node});
}

static bool precedes(const struct interval *a, const struct interval *b)
{
    return a->start == b->start ? (uintptr_t)a < (uintptr_t)b : a->start < b->start;
}

static struct interval *update(struct interval *node)
{
    node->subtree_end = node->end;
    if (node->left)
        node->subtree_end = MAX(node->subtree_end, node->left->subtree_end);
    if (node->right)
        node->subtree_end = MAX(node->subtree_end, node->right->subtree_end);
    return node;
}

/* All of `left` precedes all of `right`. */
static struct interval *join(struct interval *left, struct interval *right)
{
    if (!left || !right)
        return left ?: right;
    if (priority(left) > priority(right)) {
        left->right = join(left->right, right);
        return update(left);
    }
    right->left = join(left, right->left);
    return update(right);
}

/* Into the nodes that precede `pivot`, and the others. */
static void split(struct interval *node, const struct interval *pivot, struct interval **left, struct interval **right)
{
    if (!node) {
        *left = *right = NULL;
    } else if (precedes(node, pivot)) {
        split(node->right, pivot, &node->right, right);
        *left = update(node);
    } else {
        split(node->left, pivot, left, &node->left);
        *right = update(node);
    }
}

void intervals_add(struct intervals *tree, struct interval *interval)
{
    struct interval *left, *right;

    split(tree->root, interval, &left, &right);
    interval->left = interval->right = NULL;
    tree->root = join(join(left, update(interval)), right);
}

static struct interval *without(struct interval *node, const struct interval *interval)
{
    if (!node)
        return NULL;
    if (node == interval)
        return join(node->left, node->right);
    struct interval **side = precedes(interval, node) ? &node->left : &node->right;
    *side = without(*side, interval);
    return update(node);
}

void intervals_remove(struct intervals *tree, struct interval *interval)
{
    tree->root = without(tree->root, interval);
}

static struct interval *find(struct interval *node, uint64_t start, uint64_t end, interval_visitor *visit, void *data)
{
    for (; node && node->subtree_end > start; node = node->left) {
        if (node->start >= end)
            continue;
        struct interval *found = find(node->right, start, end, visit, data);
        if (found)
            return found;
        if (node->end > start && (!visit || visit(node, data)))
            return node;
    }
    return NULL;
}

struct interval *intervals_find(const struct intervals *tree, uint64_t start, uint64_t end, interval_visitor *visit,
                                void *data)
{
    return start < end ? find(tree->root, start, end, visit, data) : NULL;
}
