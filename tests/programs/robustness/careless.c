/* What programs do to descriptors, processes and threads without a thought for the device. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "traffic.h"

enum { FEW_DESCRIPTORS = 1024 };

static void limit_descriptors(rlim_t count)
{
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = count;
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &limit));
}

static void take_every_descriptor(int file)
{
    while (dup(file) >= 0)
        continue;
    CHECK_EQUAL(errno, EMFILE);
}

static void check_untouched(int file)
{
    struct stat status;
    CHECK_OK(fstat(file, &status));
    CHECK(S_ISREG(status.st_mode));
    CHECK_EQUAL(status.st_size, 0);
}

CASE(closing_and_reusing_every_descriptor_harms_neither_side)
{
    struct chatter chatter;
    limit_descriptors(FEW_DESCRIPTORS);
    chatter_start(&chatter);
    for (int fd = STDERR_FILENO + 1; fd < FEW_DESCRIPTORS; fd++)
        close(fd);
    closefrom(STDERR_FILENO + 1);
    CHECK_OK(close_range(STDERR_FILENO + 1, ~0U, 0));

    int file = memfd_create("precious", 0);
    take_every_descriptor(file);
    for (int fd = file + 1; fd < FEW_DESCRIPTORS; fd++)
        CHECK(dup2(file, fd) == fd || errno == EBUSY);
    chatter_stop(&chatter);
    /* This raises an event, although the program has reused the number of async_fd. */
    chatter.a.remote.rkey ^= UNKNOWN_KEY_BITS;
    PERFORM(&chatter.a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_REM_ACCESS_ERR);
    check_untouched(file);
    closefrom(file);
    check_new_connection();
}

static int reused_number;

static void check_reused_number(void)
{
    check_untouched(reused_number);
}

static void use_reused_number_as_epoll(void)
{
    CHECK_OK(epoll_wait(reused_number, &(struct epoll_event){0}, 1, 0));
}

static void use_reused_number_as_counter(void)
{
    eventfd_t count;
    CHECK_OK(eventfd_read(reused_number, &count));
    CHECK_EQUAL(count, 7);
}

CASE(a_child_keeps_a_file_that_took_the_number_of_async_fd)
{
    reused_number = adapter.context->async_fd;
    CHECK_EQUAL(dup2(memfd_create("precious", 0), reused_number), reused_number);
    CHECK_OK(status_of(check_reused_number));
    CHECK_EQUAL(dup2(epoll_create1(0), reused_number), reused_number);
    CHECK_OK(status_of(use_reused_number_as_epoll));
    CHECK_EQUAL(dup2(eventfd(7, EFD_NONBLOCK), reused_number), reused_number);
    CHECK_OK(status_of(use_reused_number_as_counter));
}

CASE(the_standard_streams_may_be_closed_and_their_numbers_stay_free)
{
    int error_stream = dup(STDERR_FILENO);
    struct end a, b;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        close(fd);
    ends_new(IBV_QPT_RC, &a, &b);
    ends_check_send(&a, &b);
    int first = dup(error_stream), second = dup(error_stream), third = dup(error_stream);
    CHECK(first == STDIN_FILENO && second == STDOUT_FILENO && third == STDERR_FILENO);
}

CASE(closing_every_descriptor_through_syscall_harms_neither_side)
{
    pid_t child;
    limit_descriptors(FEW_DESCRIPTORS);
    int peer = start_child(&child, sleep_as_target), file = memfd_create("precious", 0);
    struct end end = end_across(peer);
    use_target(&end);
    for (int fd = file + 1; fd < FEW_DESCRIPTORS; fd++)
        syscall(SYS_close, fd);
    CHECK_OK(syscall(SYS_close_range, file + 1, ~0U, 0));
    for (int fd = file + 1; fd < FEW_DESCRIPTORS; fd++)
        CHECK(syscall(SYS_dup3, file, fd, 0) == fd || errno == EBUSY);
    use_target(&end);
    check_untouched(file);
    kill_child(child);
}

CASE(closing_our_descriptors_by_system_call_fails_requests_and_hangs_nothing)
{
    void *libc = MUST(dlopen("libc.so.6", RTLD_LAZY));
    long (*unhooked_syscall)(long, ...) = MUST(dlsym(libc, "syscall"));
    pid_t child;
    int peer = start_child(&child, sleep_as_target);
    struct end end = end_across(peer);
    use_target(&end);
    for (int fd = peer + 1; fd < FEW_DESCRIPTORS; fd++)
        unhooked_syscall(SYS_close, fd);
    kill_child(child);
    PERFORM(&end, IBV_WR_RDMA_WRITE, MESSAGE_SIZE, IBV_WC_RETRY_EXC_ERR);
    end_free(&end);
}

/* Its QP is ready before the other process has one, so it must take a ring when it has no descriptor for it. */
static void be_target_without_descriptors(int peer)
{
    struct end end = end_new(IBV_QPT_RC);
    limit_descriptors(64);
    take_every_descriptor(peer);
    peer_barrier(peer);
    peer_connect(peer, &adapter, end.qp);
    peer_share(peer, end.mr);
    peer_barrier(peer);
    CHECK_PATTERN(end.mr->addr, MESSAGE_SIZE, 1);
}

CASE(a_target_that_has_run_out_of_descriptors_still_answers)
{
    pid_t child;
    int peer = start_child(&child, be_target_without_descriptors);
    peer_barrier(peer);
    struct end end = end_across(peer);
    use_target(&end);
    peer_barrier(peer);
    peer_join(child);
}

/* The second CQ has a shard of its own, whose ring is mapped when it is first used. */
static void be_target_without_address_space(int peer)
{
    enum { LESS_THAN_A_RING = 256 << 10 };
    char pages[32] = "";

    end_across(peer);
    struct end second = end_across(peer);
    peer_barrier(peer);
    CHECK(read(open("/proc/self/statm", O_RDONLY), pages, sizeof pages - 1) > 0);
    rlim_t limit = strtoull(pages, NULL, 10) * (rlim_t)getpagesize() + LESS_THAN_A_RING;
    CHECK_OK(setrlimit(RLIMIT_AS, &(struct rlimit){limit, RLIM_INFINITY}));
    peer_barrier(peer);
    peer_barrier(peer);
    CHECK_OK(setrlimit(RLIMIT_AS, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}));
    CHECK_PATTERN(second.mr->addr, MESSAGE_SIZE, 1);
}

CASE(a_target_with_no_room_for_another_ring_still_answers)
{
    pid_t child;
    int peer = start_child(&child, be_target_without_address_space);
    struct end first = end_across(peer), second = end_across(peer);
    use_target(&first);
    peer_barrier(peer);
    peer_barrier(peer);
    use_target(&second);
    use_target(&first);
    peer_barrier(peer);
    peer_join(child);
}

static enum { BY_EXIT, BY_IMMEDIATE_EXIT, BY_EXEC, BY_EXIT_IN_HANDLER, WAYS_TO_LEAVE } way_to_leave;

static void *flood_with_reads(void *end)
{
    FAIL("a READ ended with status %d", flood(end, IBV_WR_RDMA_READ));
}

static void exit_in_handler(int number)
{
    _exit(0);
}

static void leave_in_mid_transfer(int peer)
{
    static struct end end;
    pthread_t thread;

    end = end_across(peer);
    signal(SIGUSR1, exit_in_handler);
    CHECK_OK(pthread_create(&thread, NULL, flood_with_reads, &end));
    await_change(end.mr->addr, 0);
    usleep(3000);
    if (way_to_leave == BY_IMMEDIATE_EXIT)
        _exit(0);
    if (way_to_leave == BY_EXEC)
        CHECK_OK(execlp("robustness", "robustness", "a_bad_region_fails_an_unreliable_send", NULL));
    if (way_to_leave == BY_EXIT_IN_HANDLER && !pthread_kill(thread, SIGUSR1))
        pthread_join(thread, NULL);
}

CASE(exit_or_exec_in_mid_transfer_is_clean_and_the_peer_is_told)
{
    for (way_to_leave = 0; way_to_leave < WAYS_TO_LEAVE; way_to_leave++) {
        pid_t child;
        struct end end = end_across(start_child(&child, leave_in_mid_transfer));
        memset(end.mr->addr, 1, REGION_SIZE);
        CHECK_EQUAL(flood(&end, IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
        peer_join(child);
    }
}

/* ThreadSanitizer has a thread of its own, which never ends. */
#ifndef __SANITIZE_THREAD__
enum { STATUS_AFTER_HANDLERS = 42 };

static void use_device_at_exit(void)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    ends_check_send(&a, &b);
    _exit(STATUS_AFTER_HANDLERS);
}

static void *outlive(void *main_thread)
{
    CHECK_OK(pthread_join((pthread_t)main_thread, NULL));
    xrcd_open(adapter.context, memfd_create("domain", 0), O_CREAT);
    CHECK_OK(atexit(use_device_at_exit));
    return NULL;
}

static void end_main_thread_first(void)
{
    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, outlive, (void *)pthread_self()));
    pthread_exit(NULL);
}

CASE(a_process_ends_with_the_last_of_its_own_threads)
{
    CHECK_EQUAL(WEXITSTATUS(status_of(end_main_thread_first)), STATUS_AFTER_HANDLERS);
}

static void end_main_thread_with_no_descriptor_free(void)
{
    adapter_open(0);
    limit_descriptors(FEW_DESCRIPTORS);
    /* pthread_exit needs a descriptor to load this. */
    MUST(dlopen("libgcc_s.so.1", RTLD_NOW));
    take_every_descriptor(STDERR_FILENO);
    pthread_exit(NULL);
}

CASE(a_process_with_no_descriptor_free_ends_with_its_main_thread)
{
    CHECK_OK(status_of(end_main_thread_with_no_descriptor_free));
}
#endif

static void exec_and_count_descriptors(void)
{
    struct chatter chatter;
    chatter_start(&chatter);
    /* The fourth is the folder itself. */
    CHECK_OK(execlp("sh", "sh", "-c", "set -- /proc/self/fd/*; test $# = 4", NULL));
}

CASE(exec_passes_on_no_descriptor)
{
    CHECK_OK(status_of(exec_and_count_descriptors));
}

static struct chatter chatters[2];

static void *churn_objects(void *stop)
{
    while (!*(atomic_bool *)stop) {
        struct end a, b;
        ends_new(IBV_QPT_RC, &a, &b);
        use_target(&a);
        end_free(&a);
        end_free(&b);
    }
    return NULL;
}

static void clean_up_and_start_afresh(void)
{
    struct end a, b;
    ibv_poll_cq(chatters[0].a.cq, 1, &(struct ibv_wc){0});
    CHECK(end_post(&chatters[0].a, IBV_WR_RDMA_WRITE, 0, 0) != 0);
    end_free(&chatters[0].a);
    CHECK_OK(ibv_close_device(chatters[1].a.qp->context));
    ends_new(IBV_QPT_RC, &a, &b);
    ends_check_send(&a, &b);
    exit(0);
}

CASE(a_fork_while_threads_are_in_verbs_leaves_both_processes_working)
{
    atomic_bool stop = false;
    pthread_t churner;

    chatter_start(&chatters[0]);
    chatter_start(&chatters[1]);
    CHECK_OK(pthread_create(&churner, NULL, churn_objects, &stop));
    for (int i = 0; i < 30; i++)
        CHECK_OK(status_of(clean_up_and_start_afresh));
    stop = true;
    CHECK_OK(pthread_join(churner, NULL));
    chatter_stop(&chatters[0]);
    chatter_stop(&chatters[1]);
}

static pthread_mutex_t program_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool lock_is_held, fork_has_begun;

static void lock_for_fork(void)
{
    fork_has_begun = true;
    pthread_mutex_lock(&program_lock);
}

static void unlock_after_fork(void)
{
    pthread_mutex_unlock(&program_lock);
}

/* Before the first verb, and in every case. */
__attribute__((constructor)) static void guard_program_lock(void)
{
    pthread_atfork(lock_for_fork, unlock_after_fork, unlock_after_fork);
}

static void *register_under_program_lock(void *unused)
{
    pthread_mutex_lock(&program_lock);
    lock_is_held = true;
    while (!fork_has_begun)
        sched_yield();
    region_new(adapter.pd, REGION_SIZE, FULL_ACCESS);
    pthread_mutex_unlock(&program_lock);
    return NULL;
}

CASE(a_fork_may_wait_for_a_lock_under_which_the_program_calls_verbs)
{
    pthread_t thread;

    CHECK_OK(pthread_create(&thread, NULL, register_under_program_lock, NULL));
    while (!lock_is_held)
        sched_yield();
    CHECK_OK(status_of(check_new_connection));
    CHECK_OK(pthread_join(thread, NULL));
}

CASE(a_subreaper_does_not_adopt_the_broker)
{
    int is_subreaper = 0;

    CHECK_OK(prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L));
    end_new(IBV_QPT_RC);
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) < 0 && errno == ECHILD);
    CHECK_OK(prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper, 0L, 0L, 0L));
    CHECK(is_subreaper);
}

/* With a cancellation pending throughout, the thread ends at the first cancellation point inside any verb. */
static void *use_verbs_while_cancelled(void *finished)
{
    struct end a, b;

    pthread_cancel(pthread_self());
    struct adapter second = adapter_open(0);
    ends_new(IBV_QPT_RC, &a, &b);
    ends_check_send(&a, &b);
    a.remote.rkey ^= UNKNOWN_KEY_BITS;
    PERFORM(&a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_REM_ACCESS_ERR);
    end_free(&a);
    end_free(&b);
    adapter_close(&second);
    *(bool *)finished = true;
    pthread_testcancel();
    return NULL;
}

CASE(a_cancelled_thread_is_never_cut_off_inside_a_verb)
{
    pthread_t thread;
    bool finished = false;
    void *result;

    CHECK_OK(pthread_create(&thread, NULL, use_verbs_while_cancelled, &finished));
    CHECK_OK(pthread_join(thread, &result));
    CHECK(finished && result == PTHREAD_CANCELED);
    check_new_connection();
}

static void *poll_until_cancelled(void *cq)
{
    for (;; pthread_testcancel())
        ibv_poll_cq(cq, 1, &(struct ibv_wc){0});
    return NULL;
}

CASE(cancelling_the_only_polling_thread_stops_no_traffic)
{
    struct ibv_cq *idle = cq_new(1);
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    for (uint8_t round = 1; round <= 20; round++) {
        pthread_t thread;
        CHECK_OK(pthread_create(&thread, NULL, poll_until_cancelled, idle));
        for (int i = 0; i < 20; i++)
            PERFORM(&a, IBV_WR_RDMA_READ, SMALL_SIZE, IBV_WC_SUCCESS);
        CHECK_OK(pthread_cancel(thread));
        CHECK_OK(pthread_join(thread, NULL));
        memset(a.mr->addr, round, REGION_SIZE);
        CHECK_OK(end_post(&a, IBV_WR_RDMA_WRITE, round, REGION_SIZE));
        await_change(region_at(b.mr, REGION_SIZE - 1), round - 1);
        EXPECT_COMPLETION(a.cq, round, IBV_WC_SUCCESS);
    }
}

static void fail_a_request(void)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    CHECK_OK(mprotect(a.mr->addr, REGION_SIZE, PROT_NONE));
    PERFORM(&a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_LOC_PROT_ERR);
}

static void fail_a_request_with_nobody_reading(void)
{
    int ends[2];
    signal(SIGPIPE, SIG_DFL);
    CHECK_OK(pipe(ends));
    close(ends[0]);
    CHECK_EQUAL(dup2(ends[1], STDERR_FILENO), STDERR_FILENO);
    fail_a_request();
}

static void write_with_no_room(void)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    ends_check_send(&a, &b); /* makes the ring while there is room */
    signal(SIGXFSZ, SIG_DFL);
    CHECK_EQUAL(dup2(memfd_create("log", 0), STDERR_FILENO), STDERR_FILENO);
    CHECK_OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){0}));
    fail_a_request();
    CHECK(open("/sys/class/infiniband/uroce0/node_type", O_RDONLY) < 0 && errno == EFBIG);
}

CASE(our_own_writes_raise_no_signal)
{
    CHECK_OK(status_of(fail_a_request_with_nobody_reading));
    CHECK_OK(status_of(write_with_no_room));
}

static void ignore(int number)
{
}

CASE(a_storm_of_signals_fails_no_verb)
{
    struct sigaction interrupting = {.sa_handler = ignore};
    CHECK_OK(sigaction(SIGALRM, &interrupting, NULL));
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL));
    for (int i = 0; i < 100; i++) {
        struct adapter second = adapter_open(0);
        struct end a, b;
        ends_new(IBV_QPT_RC, &a, &b);
        ends_check_send(&a, &b);
        adapter_close(&second);
    }
}
