/* Signal handlers that call verbs while their thread is inside one. */
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "traffic.h"

enum { PROCESSES = 12, INTERRUPTIONS = 500, CLEANED_UP = 42, PAYLOAD = 1234 };

static struct end a, b;
static volatile sig_atomic_t handled;

/* No allocation happens here, which a handler that frees would meet half done. */
static void write_and_poll(void)
{
    if (end_post(&a, IBV_WR_RDMA_WRITE, 0, MESSAGE_SIZE) == 0)
        next_completion(a.cq);
}

/* NOLINTBEGIN(bugprone-signal-handler): it is what programs do */
static void clean_up(int number)
{
    qp_move(a.qp, IBV_QPS_ERR);
    end_free(&a);
    end_free(&b);
    adapter_close(&adapter);
    exit(CLEANED_UP);
}
/* NOLINTEND(bugprone-signal-handler) */

static void work_until_interrupted(int peer)
{
    ends_new(IBV_QPT_RC, &a, &b);
    write_and_poll();
    /* Each of the two has flags of its own, and the second is for one use. */
    CHECK((getpid() % 2 ? signal(SIGINT, clean_up) : sysv_signal(SIGINT, clean_up)) != SIG_ERR);
    peer_barrier(peer);
    for (;;)
        write_and_poll();
}

CASE(a_sigint_handler_may_destroy_everything_and_exit)
{
    for (int i = 0; i < PROCESSES; i++) {
        pid_t child;
        int status, peer = start_child(&child, work_until_interrupted);

        peer_barrier(peer);
        usleep(1000 + 100 * i);
        CHECK_OK(kill(child, SIGINT));
        CHECK(readable_within(peer, TIMEOUT_SECONDS * 1000));
        CHECK_EQUAL(waitpid(child, &status, 0), child);
        CHECK_EQUAL(status, CLEANED_UP << 8);
    }
}

static timer_t start_interrupting(int number)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number, .sigev_value.sival_int = PAYLOAD};
    timer_t timer;

    CHECK_OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    CHECK_OK(timer_settime(timer, 0, &(struct itimerspec){{0, 200000}, {0, 200000}}, NULL));
    return timer;
}

static void use_the_same_qp(int number, siginfo_t *info, void *context)
{
    CHECK_EQUAL(info->si_code, SI_TIMER);
    CHECK_EQUAL(info->si_value.sival_int, PAYLOAD);
    CHECK_EQUAL(qp_state(a.qp), IBV_QPS_RTS);
    qp_move(a.qp, IBV_QPS_RTS);
    CHECK_EQUAL(ibv_poll_cq(b.cq, 1, &(struct ibv_wc){0}), 0);
    handled++;
}

static bool is_blocked(int number)
{
    sigset_t mask;

    CHECK_OK(sigprocmask(SIG_BLOCK, NULL, &mask));
    return sigismember(&mask, number);
}

CASE(a_handler_may_use_the_qp_that_it_interrupted_and_return)
{
    struct sigaction action = {.sa_sigaction = use_the_same_qp, .sa_flags = SA_SIGINFO | SA_RESTART};

    ends_new(IBV_QPT_RC, &a, &b);
    write_and_poll();
    CHECK_OK(sigaction(SIGUSR1, &action, NULL));
    timer_t timer = start_interrupting(SIGUSR1);
    while (handled < INTERRUPTIONS) {
        write_and_poll();
        CHECK(!is_blocked(SIGUSR1));
    }
    CHECK_OK(timer_delete(timer));
}

static void take_in_order(int number, siginfo_t *info, void *context)
{
    CHECK_EQUAL(info->si_value.sival_int, handled++);
    CHECK_EQUAL(qp_state(a.qp), IBV_QPS_RTS);
}

CASE(real_time_signals_all_come_and_in_order)
{
    pid_t child;

    ends_new(IBV_QPT_RC, &a, &b);
    write_and_poll();
    CHECK_OK(sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = take_in_order, .sa_flags = SA_SIGINFO}, NULL));
    peer_fork(&child);
    for (int i = 0; !child && i < INTERRUPTIONS; i++) {
        CHECK_OK(sigqueue(getppid(), SIGRTMIN, (union sigval){.sival_int = i}));
        if (i % 20 == 0)
            usleep(100);
    }
    if (!child)
        return;
    for (double deadline = now() + TIMEOUT_SECONDS; handled < INTERRUPTIONS; write_and_poll())
        CHECK(now() < deadline);
    peer_join(child);
}

static sigjmp_buf landing;

static void jump_away(int number)
{
    handled++;
    siglongjmp(landing, 1);
}

CASE(a_handler_may_jump_out_of_a_poll)
{
    ends_new(IBV_QPT_RC, &a, &b);
    CHECK(signal(SIGALRM, jump_away) != SIG_ERR);
    sigsetjmp(landing, 1);
    if (handled < INTERRUPTIONS) {
        CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 50}}, NULL));
        for (;;)
            ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0});
    }
    ends_check_send(&a, &b);
}

static void count(int number)
{
    handled++;
}

CASE(a_signal_is_handled_at_once_in_an_open_poll_and_after_a_fork)
{
    struct ibv_cq_ex *cq = MUST(ibv_create_cq_ex(adapter.context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH}));
    pid_t child;

    a = (struct end){.cq = ibv_cq_ex_to_cq(cq), .mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS)};
    a.qp = qp_new(adapter.pd, IBV_QPT_RC, a.cq, DEPTH);
    b = end_new(IBV_QPT_RC);
    ends_connect(&a, &b);
    CHECK(signal(SIGUSR1, count) != SIG_ERR);
    CHECK_OK(end_post(&a, IBV_WR_RDMA_WRITE, 0, SMALL_SIZE));
    while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
        continue;
    raise(SIGUSR1);
    CHECK_EQUAL(handled, 1);
    ibv_end_poll(cq);

    peer_fork(&child);
    raise(SIGUSR1);
    CHECK_EQUAL(handled, 2);
    if (child)
        peer_join(child);
}

CASE(a_program_reads_back_the_handlers_that_it_set)
{
    struct sigaction plain = {.sa_handler = count, .sa_flags = SA_ONSTACK}, old;
    struct sigaction with_info = {.sa_sigaction = use_the_same_qp, .sa_flags = SA_SIGINFO};

    sigaddset(&plain.sa_mask, SIGHUP);
    CHECK_OK(sigaction(SIGTERM, &plain, NULL));
    CHECK_OK(sigaction(SIGTERM, &with_info, &old));
    CHECK(old.sa_handler == count && sigismember(&old.sa_mask, SIGHUP));
    CHECK_EQUAL(old.sa_flags & (SA_ONSTACK | SA_SIGINFO | SA_RESTART), SA_ONSTACK);
    CHECK_OK(sigaction(SIGTERM, &plain, &old));
    CHECK(old.sa_sigaction == use_the_same_qp && old.sa_flags & SA_SIGINFO);
    CHECK(signal(SIGTERM, jump_away) == count);
    CHECK(sysv_signal(SIGTERM, count) == jump_away);
    raise(SIGTERM);
    CHECK_EQUAL(handled, 1);
    CHECK(signal(SIGTERM, SIG_IGN) == SIG_DFL);
    CHECK_EQUAL(sigaction(NSIG, &plain, NULL), -1);
    CHECK(signal(SIGKILL, count) == SIG_ERR);
}
