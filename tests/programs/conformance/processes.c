/* Forking, exiting, sleeping and very large messages. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "case.h"

CASE(a_target_that_makes_no_calls_still_answers)
{
    pid_t child;
    int peer = start_child(&child, sleep_as_target);
    struct end end = end_across(peer);
    for (int i = 0; i < 100; i++)
        use_target(&end);
    peer_barrier(peer);
    peer_join(child);
}

enum { ROUND_TRIPS = 800, SENT = 1, RECEIVED };

static size_t reply_size(int trip)
{
    return (size_t[]){0, 2, SMALL_SIZE, MESSAGE_SIZE}[trip * 4 / ROUND_TRIPS];
}

static void echo(int peer)
{
    struct end end = end_across(peer);
    CHECK_OK(end_receive(&end, RECEIVED, MESSAGE_SIZE));
    for (int trip = 0; trip < ROUND_TRIPS; trip++) {
        EXPECT_COMPLETION(end.cq, RECEIVED, IBV_WC_SUCCESS);
        CHECK_OK(end_receive(&end, RECEIVED, MESSAGE_SIZE));
        CHECK_OK(end_post(&end, IBV_WR_SEND, SENT, reply_size(trip)));
        EXPECT_COMPLETION(end.cq, SENT, IBV_WC_SUCCESS);
    }
}

/* The specification does not promise this, but adapters behave so and programs rely on it. */
CASE(a_send_completes_before_its_reply_arrives)
{
    pid_t child;
    struct end end = end_across(start_child(&child, echo));
    for (int trip = 0; trip < ROUND_TRIPS; trip++) {
        CHECK_OK(end_receive(&end, RECEIVED, MESSAGE_SIZE));
        CHECK_OK(end_post(&end, IBV_WR_SEND, SENT, SMALL_SIZE));
        EXPECT_COMPLETION(end.cq, SENT, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(end.cq, RECEIVED, IBV_WC_SUCCESS);
    }
    peer_join(child);
}

static void leave_at_once(int peer)
{
    adapter_close(&adapter);
}

CASE(children_that_come_and_go_leave_the_parent_connected)
{
    pid_t target, child;
    int peer = start_child(&target, sleep_as_target);
    struct end end = end_across(peer), a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    for (int i = 0; i < 10; i++) {
        CHECK_OK(end_post(&end, IBV_WR_RDMA_READ, 1, MESSAGE_SIZE));
        close(start_child(&child, leave_at_once));
        EXPECT_COMPLETION(end.cq, 1, IBV_WC_SUCCESS);
        use_target(&end);
        peer_join(child);
        CHECK_OK(system("true"));
        ends_check_send(&a, &b);
    }
    peer_barrier(peer);
    peer_join(target);
}

CASE(a_child_that_destroys_inherited_objects_harms_only_itself)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    pid_t child;
    peer_fork(&child);
    if (!child) {
        ibv_destroy_qp(b.qp);
        ibv_dereg_mr(b.mr);
        ibv_close_device(adapter.context);
        exit(0);
    }
    peer_join(child);
    ends_check_send(&a, &b);
}

CASE(a_child_can_make_qps_on_an_inherited_context)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    pid_t child;
    int peer = peer_fork(&child);
    if (!child) {
        adapter.pd = MUST(ibv_alloc_pd(adapter.context));
        sleep_as_target(peer);
        exit(0);
    }
    struct end end = end_across(peer);
    use_target(&end);
    peer_barrier(peer);
    peer_join(child);
}

CASE(a_killed_peer_exhausts_the_retries)
{
    pid_t child;
    struct end end = end_across(start_child(&child, sleep_as_target));
    use_target(&end);
    CHECK_OK(kill(child, SIGKILL));
    CHECK_EQUAL(waitpid(child, NULL, 0), child);
    PERFORM(&end, IBV_WR_RDMA_WRITE, MESSAGE_SIZE, IBV_WC_RETRY_EXC_ERR);
}

static unsigned receivers_started;

static void receive_and_exit(int peer)
{
    struct end end = end_across(peer);
    CHECK_OK(end_receive(&end, 1, SMALL_SIZE));
    peer_barrier(peer);
    EXPECT_COMPLETION(end.cq, 1, IBV_WC_SUCCESS);
    if (receivers_started % 5 == 1)
        CHECK_OK(ibv_destroy_qp(end.qp));
    if (receivers_started % 5 == 2)
        qp_move(end.qp, IBV_QPS_RESET);
    if (receivers_started % 5 == 3)
        CHECK_OK(ibv_close_device(adapter.context));
    if (receivers_started % 5 == 4)
        _exit(0);
}

CASE(a_thousand_receivers_exit_straight_after_their_completion)
{
    for (; receivers_started < 1000; receivers_started++) {
        pid_t child;
        int peer = start_child(&child, receive_and_exit);
        struct end end = end_across(peer);
        peer_barrier(peer);
        CHECK_OK(end_post(&end, IBV_WR_SEND, receivers_started, SMALL_SIZE));
        peer_join(child);
        EXPECT_COMPLETION(end.cq, receivers_started, IBV_WC_SUCCESS);
        CHECK_OK(ibv_destroy_qp(end.qp));
        CHECK_OK(ibv_destroy_cq(end.cq));
        region_free(end.mr);
        close(peer);
    }
}

static double processor_seconds(const struct rusage *usage)
{
    struct timeval total;
    timeradd(&usage->ru_utime, &usage->ru_stime, &total);
    return (double)total.tv_sec + (double)total.tv_usec / 1e6;
}

CASE(an_idle_process_stays_asleep)
{
    pid_t child;
    int peer = start_child(&child, sleep_as_target);
    struct end end = end_across(peer);
    use_target(&end);
    /* Timers that the traffic set may still fire. */
    usleep(300000);
    struct rusage before, after;
    CHECK_OK(getrusage(RUSAGE_SELF, &before));
    sleep(1);
    CHECK_OK(getrusage(RUSAGE_SELF, &after));
    CHECK(after.ru_nvcsw - before.ru_nvcsw <= 5);
    CHECK(processor_seconds(&after) - processor_seconds(&before) < 0.01);
    peer_barrier(peer);
    peer_join(child);
}

static void ignore_signal(int number)
{
}

static void *wait_for_event(void *channel)
{
    CHECK(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}) == -1 && errno == EINTR);
    return NULL;
}

CASE(waiting_for_an_event_can_be_cancelled_or_interrupted)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, wait_for_event, channel));
    CHECK(stays_empty(a.cq, QUIET_SECONDS));
    CHECK_OK(pthread_cancel(thread));
    CHECK_OK(pthread_join(thread, NULL));

    CHECK_OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL));
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL));
    wait_for_event(channel);
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
    ends_check_send(&a, &b);
}

static const size_t largest_message = 1UL << 31;

/* The source is zeros with a stamp now and then, so that only the destination takes up memory. */
enum { STAMP_SPACING = (1 << 20) + 4099, STAMP_SIZE = 64 };

/* Finding that much memory can take a busy machine minutes. */
static void expect_largest_message(struct ibv_cq *cq)
{
    struct ibv_wc completion = completion_within(cq, 6 * TIMEOUT_SECONDS);

    CHECK_EQUAL(completion.status, IBV_WC_SUCCESS);
    CHECK_EQUAL(completion.byte_len, largest_message);
}

static void receive_largest_message(int peer)
{
    struct end end = end_across(peer);
    end.mr = region_new(adapter.pd, largest_message, FULL_ACCESS);
    madvise(end.mr->addr, largest_message, MADV_HUGEPAGE);
    CHECK_OK(end_receive(&end, 1, largest_message));
    expect_largest_message(end.cq);
    peer_barrier(peer);
    for (size_t left = largest_message; left >= STAMP_SPACING; left -= STAMP_SPACING) {
        CHECK_PATTERN(region_at(end.mr, left - STAMP_SIZE), STAMP_SIZE, left);
        CHECK(all_bytes_are(region_at(end.mr, left - STAMP_SPACING), STAMP_SPACING - STAMP_SIZE, 0));
    }
}

CASE(a_message_may_be_2_gib_and_no_larger)
{
    pid_t child;
    int peer = start_child(&child, receive_largest_message);
    struct end end = end_across(peer);
    CHECK_EQUAL(adapter.port.max_msg_sz, largest_message);
    void *memory = map_memory(largest_message + 1);
    madvise(memory, largest_message, MADV_NOHUGEPAGE);
    end.mr = MUST(ibv_reg_mr(adapter.pd, memory, largest_message + 1, 0));
    for (size_t left = largest_message; left >= STAMP_SPACING; left -= STAMP_SPACING)
        pattern_fill(region_at(end.mr, left - STAMP_SIZE), STAMP_SIZE, left);
    CHECK_OK(end_post(&end, IBV_WR_SEND, 1, largest_message));
    expect_largest_message(end.cq);
    peer_barrier(peer);
    peer_join(child);

    /* Adapters refuse this either at once or in the completion. */
    if (end_post(&end, IBV_WR_SEND, 2, largest_message + 1) != EINVAL)
        EXPECT_COMPLETION(end.cq, 2, IBV_WC_LOC_LEN_ERR);
}

static void connect_late_and_sleep(int peer)
{
    struct end end = end_new(IBV_QPT_RC);
    struct qp_address ours = qp_address(&adapter, end.qp), theirs;
    peer_share(peer, end.mr);
    peer_exchange(peer, &ours, &theirs, sizeof ours);
    qp_connect(&adapter, end.qp, &theirs);
    peer_barrier(peer);
}

/* The target sets up its end at the very time that the first packets arrive, and then makes no more calls. */
CASE(a_target_that_connects_under_traffic_still_answers)
{
    for (int i = 0; i < 100; i++) {
        pid_t child;
        int peer = start_child(&child, connect_late_and_sleep);
        struct end end = end_new(IBV_QPT_RC);
        struct qp_address ours = qp_address(&adapter, end.qp), theirs;
        end.remote = peer_share(peer, end.mr);
        peer_exchange(peer, &ours, &theirs, sizeof ours);
        qp_connect(&adapter, end.qp, &theirs);
        use_target(&end);
        peer_barrier(peer);
        peer_join(child);
        close(peer);
    }
}

static void *destroy_while_cancelled(void *qp)
{
    pthread_cancel(pthread_self());
    ibv_destroy_qp(qp);
    return NULL;
}

static void run_until_cancelled(void *(*work)(void *), void *argument)
{
    pthread_t thread;
    void *result;

    CHECK_OK(pthread_create(&thread, NULL, work, argument));
    CHECK_OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

CASE(a_destroy_that_is_cancelled_while_it_waits_may_be_repeated)
{
    enum { ROUNDS = 40 };
    struct end end = end_with_srq(srq_new(DEPTH));
    struct ibv_async_event event;

    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_INIT);
    qp_move(end.qp, IBV_QPS_ERR);
    CHECK_OK(ibv_get_async_event(adapter.context, &event));
    for (int i = 0; i < ROUNDS; i++)
        run_until_cancelled(destroy_while_cancelled, end.qp);
    ibv_ack_async_event(&event);
    CHECK_OK(ibv_destroy_qp(end.qp));
    for (int i = 0; i < ROUNDS; i++)
        qp_new(adapter.pd, IBV_QPT_RC, end.cq, 1);
}

static void *overlap_receives_while_cancelled(void *end)
{
    pthread_cancel(pthread_self());
    end_receive(end, 1, SMALL_SIZE);
    end_receive(end, 2, SMALL_SIZE);
    pthread_testcancel();
    return NULL;
}

/* test_why.py runs this under --check, which has a finding to print. */
CASE(posting_is_no_cancellation_point)
{
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    run_until_cancelled(overlap_receives_while_cancelled, &b);
    qp_move(b.qp, IBV_QPS_ERR);
    EXPECT_COMPLETION(b.cq, 1, IBV_WC_WR_FLUSH_ERR);
    EXPECT_COMPLETION(b.cq, 2, IBV_WC_WR_FLUSH_ERR);
}

static struct end builder;
static pthread_t poller;

/* Writes of `first` to `last` bytes, with their sizes as ids. The last is signalled, and the batch is left open. */
static struct ibv_qp_ex *build_writes(size_t first, size_t last)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(builder.qp);

    ibv_wr_start(qp);
    for (size_t size = first; size <= last; size++) {
        qp->wr_id = size;
        qp->wr_flags = size == last ? IBV_SEND_SIGNALED : 0;
        ibv_wr_rdma_write(qp, builder.remote.rkey, builder.remote.address);
        ibv_wr_set_sge(qp, builder.mr->lkey, (uintptr_t)builder.mr->addr, size);
    }
    return qp;
}

static void *poll_first_batch(void *unused)
{
    EXPECT_COMPLETION(builder.cq, 3, IBV_WC_SUCCESS);
    return NULL;
}

/* Runs inside a verb, which under --check holds the poller up between freeing the slots and examining them. */
static void *refill_queue(struct ibv_pd *pd, void *context, size_t size, size_t alignment, uint64_t type)
{
    CHECK_OK(pthread_create(&poller, NULL, poll_first_batch, NULL));
    while (ibv_wr_complete(build_writes(4, 4)) == ENOMEM)
        sched_yield();
    build_writes(5, 6);
    return IBV_ALLOCATOR_USE_DEFAULT;
}

static void free_nothing(struct ibv_pd *pd, void *context, void *memory, uint64_t type)
{
}

/* test_why.py runs this under --check, which must find nothing. */
CASE(slots_may_be_refilled_before_their_poll_returns)
{
    struct end target = end_new(IBV_QPT_RC);
    struct ibv_parent_domain_init_attr hook = {.pd = adapter.pd,
                                               .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
                                               .alloc = refill_queue,
                                               .free = free_nothing};

    builder = end_new(IBV_QPT_RC);
    builder.qp = builder_qp_new(adapter.pd, builder.cq, 3, IBV_QP_EX_WITH_RDMA_WRITE);
    ends_connect(&builder, &target);
    PERFORM(&builder, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_SUCCESS);
    pattern_fill(builder.mr->addr, SMALL_SIZE, 1);
    CHECK_OK(ibv_wr_complete(build_writes(1, 3)));
    struct ibv_pd *parent = MUST(ibv_alloc_parent_domain(adapter.context, &hook));
    MUST(ibv_create_srq(parent, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1}}));
    CHECK_OK(pthread_join(poller, NULL));
    CHECK_OK(ibv_wr_complete(ibv_qp_to_qp_ex(builder.qp)));
    EXPECT_COMPLETION(builder.cq, 4, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(builder.cq, 6, IBV_WC_SUCCESS);
}
