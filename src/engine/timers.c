#include "engine/timers.h"

#include "engine/background.h"
#include "engine/scheduler.h"

enum { TIMERS_PER_ROUND = 64 };

bool timers_reserve(struct timers *timers, size_t count)
{
    lock_take(&timers->lock);
    bool reserved = heap_reserve(&timers->heap, count);
    lock_give(&timers->lock);
    return reserved;
}

static void publish_and_unlock(struct timers *timers)
{
    timers->earliest = heap_first_due(&timers->heap);
    lock_give(&timers->lock);
}

void timers_arm(struct engine_qp *eqp, uint64_t deadline)
{
    struct timers *timers = &eqp->worker->timers;

    assert(lock_is_held(&eqp->lock));
    eqp->armed_for = deadline;
    lock_take(&timers->lock);
    heap_set(&timers->heap, &eqp->timer, deadline);
    publish_and_unlock(timers);
    background_wake_by(eqp->worker, deadline);
}

void timers_remove(struct engine_qp *eqp)
{
    struct timers *timers = &eqp->worker->timers;

    lock_take(&timers->lock);
    heap_remove(&timers->heap, &eqp->timer);
    publish_and_unlock(timers);
}

static struct engine_qp *take_due(struct timers *timers, uint64_t now)
{
    if (now < timers->earliest)
        return NULL;
    lock_take(&timers->lock);
    struct heap_node *first = now >= heap_first_due(&timers->heap) ? heap_first(&timers->heap) : NULL;
    if (first)
        heap_remove(&timers->heap, first);
    publish_and_unlock(timers);
    return first ? CONTAINER_OF(first, struct engine_qp, timer) : NULL;
}

void timers_run(struct worker *worker, uint64_t now)
{
    struct engine_qp *eqp;

    for (unsigned i = 0; i < TIMERS_PER_ROUND && (eqp = take_due(&worker->timers, now)); i++) {
        lock_take(&eqp->lock);
        eqp->armed_for = NEVER;
        if (now >= qp_deadline(&eqp->qp)) {
            qp_expire(&eqp->qp, now);
            round_note_unsent(&worker->round, scheduler_probe(eqp));
            engine_qp_transmit(eqp, now);
        }
        worker->ops->report(worker, &(struct engine_event){.type = ENGINE_TIMER, .eqp = eqp});
        timers_update(eqp);
        lock_give(&eqp->lock);
    }
}
