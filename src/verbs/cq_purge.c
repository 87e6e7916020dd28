/*
 * Removing the completions of QPs that have gone. Thousands of QPs may go in a row, so in a long queue they are only
 * marked, and one sweep serves them all before the queue is next used.
 */
#include <stdlib.h>

#include "verbs/cq.h"
#include "verbs/placement.h"

enum { SHORT_QUEUE = 256, QPS_PER_SLOT = 1 << 16 };

struct purged_qps {
    uint8_t slot;
    uint8_t marks[QPS_PER_SLOT / 8];
};

static bool is_marked(const struct purged_qps *purged, uint32_t qp_number)
{
    uint32_t index = qp_number % QPS_PER_SLOT;
    return purged && qpn_slot(qp_number) == purged->slot && purged->marks[index / 8] >> index % 8 & 1;
}

void cq_sweep(struct cq *cq, uint32_t qp_number)
{
    struct purged_qps *purged = cq->purged;
    uint32_t kept = 0, count = cq->count;

    for (uint32_t i = 0; i < count; i++) {
        const struct cq_entry *entry = &cq->entries[(cq->first + i) & cq->mask];
        if (entry->wc.qp_num != qp_number && !is_marked(purged, entry->wc.qp_num))
            cq->entries[(cq->first + kept++) & cq->mask] = *entry;
    }
    atomic_store_explicit(&cq->count, kept, memory_order_relaxed);
    LIST_EACH (struct late_bytes, late, &cq->late_bytes, node) {
        if (late->access.qp_number != qp_number && !is_marked(purged, late->access.qp_number))
            continue;
        list_remove(&cq->late_bytes, &late->node);
        free(late);
    }
    cq->purged = NULL;
    free(purged);
}

void cq_purge(struct cq *cq, uint32_t qp_number)
{
    uint32_t index = qp_number % QPS_PER_SLOT;

    if (!cq)
        return;
    lock_take(&cq->lock);
    if (!cq->purged && cq->count > SHORT_QUEUE) {
        cq->purged = calloc(1, sizeof *cq->purged);
        if (cq->purged)
            cq->purged->slot = qpn_slot(qp_number);
    }
    /* A forked child has QPs of its parent's slot too. */
    if (cq->purged && cq->purged->slot == qpn_slot(qp_number))
        cq->purged->marks[index / 8] |= (uint8_t)(1 << index % 8);
    else
        cq_sweep(cq, qp_number);
    lock_give(&cq->lock);
}
