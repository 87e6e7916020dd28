#include "engine/timers.h"

#include <stdlib.h>

#include "engine/thread.h"

struct entry {
    uint64_t time;
    struct queue_pair *pair;
};

static struct lock lock;
static struct entry *heap; /* from index 1; a QP with `timer_index` 0 is not in it */
static uint32_t used, reserved, capacity;
static _Atomic uint64_t earliest = NEVER;

static void place(uint32_t index, struct entry entry)
{
    heap[index] = entry;
    entry.pair->timer_index = index;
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

static void take_out(struct queue_pair *pair)
{
    uint32_t index = pair->timer_index;

    pair->timer_index = 0;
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

bool timers_add(struct queue_pair *pair)
{
    lock_take(&lock);
    bool fits = reserved + 1 < capacity || grow();
    reserved += fits;
    lock_give(&lock);
    pair->armed_for = NEVER;
    return fits;
}

void timers_remove(struct queue_pair *pair)
{
    lock_take(&lock);
    take_out(pair);
    reserved--;
    lock_give(&lock);
}

void timers_arm(struct queue_pair *pair, uint64_t deadline)
{
    pair->armed_for = deadline;
    lock_take(&lock);
    settle(pair->timer_index ? pair->timer_index : ++used, (struct entry){deadline, pair});
    earliest = heap[1].time;
    lock_give(&lock);
    background_wake_by(deadline);
}

uint64_t timers_earliest(void)
{
    return earliest;
}

struct queue_pair *timers_take_due(uint64_t now)
{
    if (now < earliest)
        return NULL;
    lock_take(&lock);
    struct queue_pair *pair = used && heap[1].time <= now ? heap[1].pair : NULL;
    if (pair)
        take_out(pair);
    lock_give(&lock);
    return pair;
}

void timers_after_fork(void)
{
    lock_reset(&lock);
    used = reserved = 0;
    earliest = NEVER;
}
