/*
 * Which shard of the worker (engine/shard.h) a QP belongs to. Threads that share nothing have CQs of their own,
 * whatever their completion vectors and thread domains say, so a QP follows its CQs and the CQs are spread.
 */
#include "verbs/cq.h"

/* The control lock covers it. */
static unsigned cqs_in_shard[SHARDS];

static unsigned least_used_shard(void)
{
    unsigned least = 0;

    for (unsigned i = 1; i < SHARDS; i++)
        if (cqs_in_shard[i] < cqs_in_shard[least])
            least = i;
    return least;
}

unsigned cq_choose_shard(const struct cq *receive_cq, const struct cq *send_cq)
{
    const struct cq *first = receive_cq ?: send_cq;

    if (!first)
        return 0;
    if (first->has_shard)
        return first->shard;
    if (send_cq && send_cq->has_shard)
        return send_cq->shard;
    return first->vector ? first->vector % SHARDS : least_used_shard();
}

void cq_join_shard(struct cq *cq, unsigned shard)
{
    if (!cq)
        return;
    if (!cq->has_shard) {
        cq->has_shard = true;
        cq->shard = (uint8_t)shard;
        cq->shards = 1U << shard;
        cqs_in_shard[shard]++;
    }
    cq->shards |= 1U << shard;
}

void cq_leave_shards(struct cq *cq)
{
    if (cq->has_shard)
        cqs_in_shard[cq->shard]--;
    cq->has_shard = false;
    cq->shards = 1;
}
