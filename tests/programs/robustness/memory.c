/* Memory that goes bad while it is registered, and the program's own handling of faults. */
#include <fenv.h>
#include <limits.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "traffic.h"

enum damage { UNMAPPED, PROTECTED, READ_ONLY, TRUNCATED };
enum side { REQUESTER, RESPONDER };

static const struct access {
    enum ibv_wr_opcode opcode;
    enum side side;
    bool writes;
    enum ibv_wc_status status;
} accesses[] = {
    {IBV_WR_SEND, REQUESTER, false, IBV_WC_LOC_PROT_ERR},
    {IBV_WR_RDMA_WRITE, REQUESTER, false, IBV_WC_LOC_PROT_ERR},
    {IBV_WR_RDMA_READ, REQUESTER, true, IBV_WC_LOC_PROT_ERR},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, REQUESTER, true, IBV_WC_LOC_PROT_ERR},
    {IBV_WR_SEND, RESPONDER, true, IBV_WC_REM_OP_ERR},
    {IBV_WR_RDMA_WRITE, RESPONDER, true, IBV_WC_REM_ACCESS_ERR},
    {IBV_WR_RDMA_READ, RESPONDER, false, IBV_WC_REM_ACCESS_ERR},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, RESPONDER, true, IBV_WC_REM_ACCESS_ERR},
};

/* Damages `size` bytes at the end of the region. */
static void damage_region(const struct ibv_mr *mr, enum damage damage, size_t size)
{
    void *tail = region_at(mr, mr->length - size);

    if (damage == UNMAPPED) {
        CHECK_OK(munmap(tail, size));
    } else if (damage == TRUNCATED) {
        int file = memfd_create("region", 0);
        CHECK_OK(ftruncate(file, (off_t)size));
        CHECK(mmap(tail, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == tail);
        CHECK_OK(ftruncate(file, 0));
        close(file);
    } else {
        CHECK_OK(mprotect(tail, size, damage == READ_ONLY ? PROT_READ : PROT_NONE));
    }
}

static void check_access(const struct access *access, enum damage damage, size_t damaged)
{
    struct end ends[2];
    bool atomic = access->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;

    /* The traffic comes first, so that the library maps nothing into the hole. */
    ends_new(IBV_QPT_RC, &ends[REQUESTER], &ends[RESPONDER]);
    ends_check_send(&ends[REQUESTER], &ends[RESPONDER]);
    CHECK_OK(end_receive(&ends[RESPONDER], 1, REGION_SIZE));
    damage_region(ends[access->side].mr, damage, atomic ? REGION_SIZE : damaged);
    PERFORM(&ends[REQUESTER], access->opcode, atomic ? 8 : REGION_SIZE,
            damage == READ_ONLY && !access->writes ? IBV_WC_SUCCESS : access->status);
}

static void check_damage(enum damage damage)
{
    for (size_t i = 0; i < LENGTH_OF(accesses); i++) {
        check_access(&accesses[i], damage, REGION_SIZE);
        check_access(&accesses[i], damage, (size_t)getpagesize());
    }
}

CASE(an_unmapped_region_fails_the_request)
{
    check_damage(UNMAPPED);
}

CASE(a_protected_region_fails_the_request)
{
    check_damage(PROTECTED);
}

CASE(a_region_made_read_only_fails_only_what_writes_it)
{
    check_damage(READ_ONLY);
}

CASE(a_truncated_file_fails_the_request)
{
    check_damage(TRUNCATED);
}

CASE(a_truncated_file_fails_a_small_request)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    damage_region(a.mr, TRUNCATED, REGION_SIZE);
    PERFORM(&a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_LOC_PROT_ERR);
}

CASE(a_thread_that_blocks_every_signal_survives_a_bad_region)
{
    sigset_t all;
    sigfillset(&all);
    CHECK_OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
    check_damage(PROTECTED);
    check_damage(TRUNCATED);
}

CASE(a_first_post_with_every_signal_blocked_survives_a_bad_region)
{
    struct end a, b;
    sigset_t all;

    ends_new(IBV_QPT_RC, &a, &b);
    sigfillset(&all);
    CHECK_OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
    damage_region(a.mr, PROTECTED, REGION_SIZE);
    PERFORM(&a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_LOC_PROT_ERR);
}

static void *resume_sending(void *qp)
{
    sigset_t mask;

    sigfillset(&mask);
    CHECK_OK(pthread_sigmask(SIG_BLOCK, &mask, NULL));
    qp_move(qp, IBV_QPS_RTS);
    CHECK_OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
    CHECK(sigismember(&mask, SIGSEGV));
    return NULL;
}

CASE(a_thread_that_blocks_every_signal_and_never_posts_survives_a_bad_region)
{
    struct end a, b;
    pthread_t thread;

    ends_new(IBV_QPT_RC, &a, &b);
    qp_move(a.qp, IBV_QPS_SQD);
    CHECK_OK(end_post(&a, IBV_WR_RDMA_WRITE, 1, SMALL_SIZE));
    damage_region(a.mr, PROTECTED, REGION_SIZE);
    CHECK_OK(pthread_create(&thread, NULL, resume_sending, a.qp));
    CHECK_OK(pthread_join(thread, NULL));
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_LOC_PROT_ERR);
}

CASE(a_bad_region_leaves_the_rounding_mode_alone)
{
    volatile double tiny = 1e-30;

    CHECK_OK(fesetround(FE_UPWARD));
    check_damage(PROTECTED);
    CHECK_EQUAL(fegetround(), FE_UPWARD);

    /* x86 reports an address that is not canonical as another kind of fault. */
    struct end a, b;
    struct ibv_mr *everything = MUST(ibv_reg_mr(adapter.pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND));
    struct ibv_sge wild = {0xdeadbeefdeadbe00, SMALL_SIZE, everything->lkey};
    ends_new(IBV_QPT_RC, &a, &b);
    CHECK_OK(post_request(a.qp, make_request(IBV_WR_RDMA_WRITE, 1, &wild, (uintptr_t)b.mr->addr, b.mr->rkey)));
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_LOC_PROT_ERR);
    CHECK_EQUAL(fegetround(), FE_UPWARD);
    CHECK(1 + tiny > 1);
}

#ifdef __x86_64__
CASE(a_bad_region_leaves_protection_keys_and_the_alternate_stack_alone)
{
    static char memory[1 << 16];
    stack_t stack = {memory, INT_MIN /* SS_AUTODISARM */, sizeof memory};
    int key = pkey_alloc(0, 0);
    struct end a, b;

    CHECK_OK(sigaltstack(&stack, NULL));
    CHECK_OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = _exit, .sa_flags = SA_ONSTACK}, NULL));
    ends_new(IBV_QPT_RC, &a, &b);
    ends_check_send(&a, &b);
    damage_region(a.mr, PROTECTED, REGION_SIZE);
    PERFORM(&a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_LOC_PROT_ERR);
    CHECK_OK(sigaltstack(NULL, &stack));
    CHECK(!(stack.ss_flags & SS_DISABLE));
    /* Not every processor has them. */
    CHECK(key < 0 || pkey_get(key) == 0);
}
#endif

CASE(a_bad_region_fails_an_unreliable_send)
{
    struct end a, b;
    ends_new(IBV_QPT_UC, &a, &b);
    damage_region(a.mr, PROTECTED, REGION_SIZE);
    PERFORM(&a, IBV_WR_SEND, MESSAGE_SIZE, IBV_WC_LOC_PROT_ERR);
}

static void protect_under_traffic(int peer)
{
    struct end end = end_across(peer);
    await_change(end.mr->addr, 0);
    damage_region(end.mr, PROTECTED, REGION_SIZE);
    peer_barrier(peer);
}

CASE(a_sleeping_target_survives_protecting_a_region_under_traffic)
{
    pid_t child;
    int peer = start_child(&child, protect_under_traffic);
    struct end end = end_across(peer);
    memset(end.mr->addr, 1, REGION_SIZE);
    CHECK_EQUAL(flood(&end, IBV_WR_RDMA_WRITE), IBV_WC_REM_ACCESS_ERR);
    peer_barrier(peer);
    peer_join(child);
}

static volatile uint8_t *trap;
static volatile sig_atomic_t faults;

static void set_trap(void)
{
    trap = map_memory(1);
    CHECK_OK(mprotect((void *)trap, 1, PROT_NONE));
}

/* As a garbage collector's write barrier does. */
static void open_trap(int number, siginfo_t *info, void *context)
{
    if (info->si_addr != trap || mprotect((void *)trap, 1, PROT_WRITE))
        _exit(3);
    faults++;
}

static void check_own_handler(void)
{
    struct sigaction seen;

    check_damage(PROTECTED);
    CHECK_EQUAL(faults, 0);
    set_trap();
    *trap = 1;
    CHECK_EQUAL(faults, 1);
    CHECK_OK(sigaction(SIGSEGV, NULL, &seen));
    CHECK(seen.sa_sigaction == open_trap);
}

static const struct sigaction own_handler = {.sa_sigaction = open_trap, .sa_flags = SA_SIGINFO};

CASE(a_handler_set_before_ours_gets_only_its_own_faults)
{
    CHECK_OK(sigaction(SIGSEGV, &own_handler, NULL));
    check_own_handler();
}

CASE(a_handler_set_after_ours_gets_only_its_own_faults)
{
    struct sigaction before;
    end_new(IBV_QPT_RC);
    CHECK_OK(sigaction(SIGSEGV, &own_handler, &before));
    CHECK(before.sa_handler == SIG_DFL);
    check_own_handler();
}

/* Python's subprocess module does this. */
CASE(a_vfork_child_that_resets_the_handler_leaves_its_parent_alone)
{
    end_new(IBV_QPT_RC);
    CHECK_OK(sigaction(SIGSEGV, &own_handler, NULL));
    pid_t child = vfork();
    if (!child)
        _exit(signal(SIGSEGV, SIG_DFL) != own_handler.sa_handler);
    peer_join(child);
    check_own_handler();
}

static volatile sig_atomic_t ticks;

static void spring_trap(int number)
{
    ticks++;
    mprotect((void *)trap, 1, PROT_NONE);
    *trap = 1;
}

/* A profiler's handler may fault on purpose while it walks the stack. */
CASE(a_fault_in_a_handler_that_interrupts_our_copy_is_the_programs)
{
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    set_trap();
    CHECK_OK(sigaction(SIGSEGV, &own_handler, NULL));
    CHECK_OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = spring_trap, .sa_flags = SA_RESTART}, NULL));
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL));
    while (ticks < 200)
        PERFORM(&a, IBV_WR_RDMA_WRITE, REGION_SIZE, IBV_WC_SUCCESS);
    signal(SIGALRM, SIG_IGN);
    CHECK_EQUAL(faults, ticks);
}

static sigjmp_buf escape;

static void jump_out(int number)
{
    siglongjmp(escape, 1);
}

static void *overflow_stack(void *unused)
{
    enum { SIGNAL_STACK_SIZE = 1 << 16 };
    CHECK_OK(sigaltstack(&(stack_t){.ss_sp = map_memory(SIGNAL_STACK_SIZE), .ss_size = SIGNAL_STACK_SIZE}, NULL));
    if (!sigsetjmp(escape, 1))
        for (;;)
            *(volatile char *)alloca(256) = 0;
    return NULL;
}

CASE(a_stack_overflow_reaches_the_handler_on_its_own_stack)
{
    pthread_t thread;
    end_new(IBV_QPT_RC);
    CHECK_OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = jump_out, .sa_flags = SA_ONSTACK}, NULL));
    CHECK_OK(pthread_create(&thread, NULL, overflow_stack, NULL));
    CHECK_OK(pthread_join(thread, NULL));
    check_damage(PROTECTED);
}

static void fault_after_recovering(void)
{
    check_access(&accesses[0], PROTECTED, REGION_SIZE);
    set_trap();
    *trap = 1;
}

static void raise_bus_error(void)
{
    end_new(IBV_QPT_RC);
    raise(SIGBUS);
}

CASE(a_fault_without_a_handler_still_kills_the_program)
{
    CHECK_EQUAL(WTERMSIG(status_of(fault_after_recovering)), SIGSEGV);
    CHECK_EQUAL(WTERMSIG(status_of(raise_bus_error)), SIGBUS);
}
