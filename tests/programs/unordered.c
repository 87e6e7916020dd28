/*
 * For ThreadSanitizer. One thread moves data, and another then overwrites the buffers, in an order that the sanitizer
 * cannot see. By then it has forgotten the first thread's stacks, so no suppression would hide an access of the device.
 */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "support/verbs.h"

enum { SLOT = 8192, EVENTS_TO_FORGET = 500000 };

static const size_t sizes[] = {1, 31, 1000, 5000};
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static atomic_int stage;

static void await_stage(int wanted)
{
    while (atomic_load_explicit(&stage, memory_order_relaxed) != wanted)
        sched_yield();
}

static void *move_data(void *unused)
{
    static volatile uint64_t busywork[EVENTS_TO_FORGET];

    for (size_t i = 0; i < LENGTH_OF(sizes); i++) {
        struct ibv_sge from = region_sge(mr, 2 * i * SLOT, sizes[i]);
        CHECK_OK(post_request(qp, make_request(IBV_WR_RDMA_WRITE, i, &from, from.addr + SLOT, mr->rkey)));
        EXPECT_COMPLETION(qp->send_cq, i, IBV_WC_SUCCESS);
    }
    for (size_t i = 0; i < LENGTH_OF(busywork); i++)
        busywork[i]++;
    atomic_store_explicit(&stage, 1, memory_order_relaxed);
    await_stage(2);
    return NULL;
}

int main(void)
{
    struct adapter adapter = adapter_open(0);
    pthread_t thread;

    qp = looped_qp_new(&adapter);
    mr = region_new(adapter.pd, 2 * LENGTH_OF(sizes) * SLOT, FULL_ACCESS);

    CHECK_OK(pthread_create(&thread, NULL, move_data, NULL));
    await_stage(1);
    pattern_fill(mr->addr, mr->length, 1);
    atomic_store_explicit(&stage, 2, memory_order_relaxed);
    CHECK_OK(pthread_join(thread, NULL));
    return 0;
}
