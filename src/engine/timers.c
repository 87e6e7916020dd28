#include "engine/timers.h"

#include <stdlib.h>

#include "engine/thread.h"

struct entry {
    uint64_t time;
    struct verbs_qp *vqp;
};

static struct lock lock;
static struct entry *heap; /* from index 1; a QP with `timer_index` 0 is not in it */
static uint32_t used, reserved, capacity;
static _Atomic uint64_t earliest = NEVER;

static void place(uint32_t index, struct entry entry)
{
    heap[index] = entry;
    entry.vqp->timer_index = index;
}

/* Puts `entry` where it belongs, starting from a hole at `index`. */
static void settle(uint32_t index, struct entry entry)
{
    for (; index > 1 && heap[index / 2].time > entry.time; index /= 2)
        place(index, heap[index / 2]);
    for (uint32_t child; (child = index * 2) <= used; index = child) {
        child += child < used && heap[child + 1].time < heap[child].time;
        if (heap[child].time >= entry.time)
            break;
        place(index, heap[child]);
    }
    place(index, entry);
}

static void take_out(struct verbs_qp *vqp)
{
    uint32_t index = vqp->timer_index;

    vqp->timer_index = 0;
    if (index && index <= --used)
        settle(index, heap[used + 1]);
    earliest = used ? heap[1].time : NEVER;
}

static bool grow(void)
{
    uint32_t wanted = capacity * 2 + 64;
    struct entry *larger = reallocarray(heap, wanted, sizeof *heap);

    if (!larger)
        return false;
    heap = larger;
    capacity = wanted;
    return true;
}

bool timers_add(struct verbs_qp *vqp)
{
    lock_take(&lock);
    bool fits = reserved + 1 < capacity || grow();
    reserved += fits;
    lock_give(&lock);
    vqp->armed_for = NEVER;
    return fits;
}

void timers_remove(struct verbs_qp *vqp)
{
    lock_take(&lock);
    take_out(vqp);
    reserved--;
    lock_give(&lock);
}

void timers_arm(struct verbs_qp *vqp, uint64_t deadline)
{
    vqp->armed_for = deadline;
    lock_take(&lock);
    settle(vqp->timer_index ? vqp->timer_index : ++used, (struct entry){deadline, vqp});
    earliest = heap[1].time;
    lock_give(&lock);
    background_wake_by(deadline);
}

uint64_t timers_earliest(void)
{
    return earliest;
}

struct verbs_qp *timers_take_due(uint64_t now)
{
    if (now < earliest)
        return NULL;
    lock_take(&lock);
    struct verbs_qp *vqp = used && heap[1].time <= now ? heap[1].vqp : NULL;
    if (vqp)
        take_out(vqp);
    lock_give(&lock);
    return vqp;
}

void timers_after_fork(void)
{
    lock_reset(&lock);
    used = reserved = 0;
    earliest = NEVER;
}
