/* What the shared-memory link may cost in system calls and memory. These cases are for that link alone. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../support/calls.h"
#include "sleeping.h"

enum { STRETCH = 200, BURST = 1000, CALLS_PER_BURST = 50, MANY_QPS = 300 };

/* In every thread. Left out are yields, the background thread's sleep, a clock without a vDSO and the counting itself.
 */
static void start_counting_calls(void)
{
    static const int left_out[] = {SCMP_SYS(sched_yield), SCMP_SYS(ppoll), SCMP_SYS(clock_gettime), SCMP_SYS(ioctl)};
    scmp_filter_ctx filter = MUST(seccomp_init(SCMP_ACT_NOTIFY));

    for (size_t i = 0; i < LENGTH_OF(left_out); i++)
        CHECK_OK(seccomp_rule_add(filter, SCMP_ACT_ALLOW, left_out[i], 0));
    count_calls(filter, NULL);
    getppid();
    CHECK(counted_calls > 0);
}

static void perform(struct end *end, enum ibv_wr_opcode opcode)
{
    CHECK_OK(end_post(end, opcode, 0, SMALL_SIZE));
    CHECK_EQUAL(next_completion(end->cq).status, IBV_WC_SUCCESS);
}

/* A thread that loses its core no longer polls, and must be woken. So this looks for one stretch where none did. */
CASE(polling_both_ends_makes_no_system_call)
{
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    start_counting_calls();
    double deadline = now() + TIMEOUT_SECONDS;
    for (unsigned quiet = 0, before; quiet < STRETCH; quiet = counted_calls == before ? quiet + 1 : 0) {
        CHECK(now() < deadline);
        before = counted_calls;
        CHECK_OK(end_receive(&b, 1, SMALL_SIZE));
        perform(&a, IBV_WR_SEND);
        CHECK_EQUAL(next_completion(b.cq).status, IBV_WC_SUCCESS);
        perform(&b, IBV_WR_RDMA_WRITE);
        perform(&a, IBV_WR_RDMA_READ);
    }
}

/* Two processes on a busy machine may never poll at once. A stopped one at least cannot go back to sleep. */
CASE(a_burst_for_another_process_takes_no_system_call_for_each_message)
{
    pid_t child;
    int peer = start_child(&child, sleep_as_target);
    struct end end = {.cq = cq_new(BURST), .mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS)};

    end.qp = qp_new(adapter.pd, IBV_QPT_RC, end.cq, BURST);
    peer_connect(peer, &adapter, end.qp);
    end.remote = peer_share(peer, end.mr);
    use_target(&end);
    stop_child(child);
    start_counting_calls();
    for (int i = 0; i < BURST; i++)
        CHECK_OK(end_post(&end, IBV_WR_RDMA_WRITE, 0, SMALL_SIZE));
    unsigned made = counted_calls;
    CHECK_OK(kill(child, SIGCONT));
    CHECK(made <= CALLS_PER_BURST);
    for (int i = 0; i < BURST; i++)
        CHECK_EQUAL(next_completion(end.cq).status, IBV_WC_SUCCESS);
    peer_barrier(peer);
    peer_join(child);
}

static size_t committed_part(uintptr_t start, size_t size)
{
    size_t page = (size_t)getpagesize(), pages = size / page, total = 0;
    unsigned char *present = MUST(malloc(pages));

    CHECK_OK(mincore((void *)start, size, present));
    for (size_t i = 0; i < pages; i++)
        total += present[i] & 1 ? page : 0;
    free(present);
    return total;
}

static size_t measure_rings(bool only_committed)
{
    FILE *maps = MUST(fopen("/proc/self/maps", "r"));
    size_t total = 0;

    for (char line[256], *rest; fgets(line, sizeof line, maps);) {
        uintptr_t start = strtoull(line, &rest, 16);
        size_t size = strtoull(rest + 1, NULL, 16) - start;
        if (strstr(line, "uroce-ring"))
            total += only_committed ? committed_part(start, size) : size;
    }
    fclose(maps);
    return total;
}

static size_t ring_bytes(void)
{
    return measure_rings(false);
}

static void be_target_of_many(int peer)
{
    for (int i = 0; i < MANY_QPS; i++)
        end_across(peer);
    peer_barrier(peer);
}

static size_t ring_bytes_with_another_qp(int peer)
{
    struct end end = end_across(peer);
    use_target(&end);
    return ring_bytes();
}

/* Each QP here has a CQ of its own, so the first few bring one shard after another into use. */
CASE(rings_grow_with_peer_processes_and_not_with_qps)
{
    enum { SHARDS = 8 };
    pid_t first, second;
    int peer = start_child(&first, be_target_of_many);
    size_t one_ring = ring_bytes_with_another_qp(peer), all_rings = 0;

    CHECK(one_ring > 0 && one_ring < 2 << 20);
    for (int i = 1; i < SHARDS; i++)
        all_rings = ring_bytes_with_another_qp(peer);
    CHECK(all_rings < SHARDS * one_ring);
    for (int i = SHARDS; i < MANY_QPS; i++)
        CHECK_EQUAL(ring_bytes_with_another_qp(peer), all_rings);
    size_t second_peer = ring_bytes_with_another_qp(start_child(&second, sleep_as_target)) - all_rings;
    CHECK(second_peer > 0 && second_peer < 2 * one_ring);
    kill_child(first);
    kill_child(second);
    for (double deadline = now() + TIMEOUT_SECONDS; ring_bytes(); usleep(1000))
        CHECK(now() < deadline);
}

CASE(a_pair_commits_few_pages_unless_it_has_just_carried_much)
{
    /* For each direction: the first pages of a ring, and one of the table of delivered messages. */
    const size_t few = 2 * ((24 << 10) + 3 * (size_t)getpagesize());
    pid_t child;
    int peer = start_child(&child, sleep_as_target);

    CHECK_OK(mlockall(MCL_FUTURE));
    struct end end = end_across(peer);
    CHECK_OK(munlockall());
    for (int i = 0; i < 20 * BURST; i++)
        perform(&end, IBV_WR_RDMA_WRITE);
    CHECK(measure_rings(true) <= few);
    for (int i = 0; i < 20; i++) {
        PERFORM(&end, IBV_WR_RDMA_WRITE, REGION_SIZE, IBV_WC_SUCCESS);
        PERFORM(&end, IBV_WR_RDMA_READ, REGION_SIZE, IBV_WC_SUCCESS);
    }
    for (double deadline = now() + TIMEOUT_SECONDS; measure_rings(true) > few; usleep(10000))
        CHECK(now() < deadline);
    use_target(&end);
    peer_barrier(peer);
    peer_join(child);
}

/* How often the process's threads but this one have slept. */
static long other_threads_sleeps(void)
{
    struct rusage all, own;

    CHECK_OK(getrusage(RUSAGE_SELF, &all));
    CHECK_OK(getrusage(RUSAGE_THREAD, &own));
    return all.ru_nvcsw - own.ru_nvcsw;
}

/* The background thread also wakes by its timer, so this looks for a stretch in which messages came faster than that.
 */
CASE(a_message_wakes_a_sleeping_program_and_not_its_background_thread)
{
    enum { MESSAGES = 8 };
    struct sleeper sleeper = sleeper_start();
    double deadline = now() + TIMEOUT_SECONDS;

    for (long sleeps = MESSAGES; sleeps > 1;) {
        CHECK(now() < deadline);
        sleeps = -other_threads_sleeps();
        for (int i = 0; i < MESSAGES; i++)
            sleeper_take_message(&sleeper, false);
        sleeps += other_threads_sleeps();
    }
    sleeper_stop(&sleeper);
}
