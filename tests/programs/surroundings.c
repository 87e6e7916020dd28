/*
 * surroundings STEP...
 *
 * Takes the steps in order, for tests of what the device costs or inherits in a program that locks its memory, pins
 * its thread or runs in real time. Some steps print what they find.
 */
#include <dirent.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/verbs.h"

enum { ROUNDS = 20 };

static struct adapter adapter;

/* glibc finds room for this in each thread's stack, and so in the background thread's. */
__attribute__((used)) static _Thread_local char thread_local_data[1 << 20];

static void open_device(void)
{
    adapter = adapter_open(0);
}

static void lock_memory(void)
{
    CHECK_OK(mlockall(MCL_CURRENT | MCL_FUTURE));
}

static void pin(void)
{
    cpu_set_t cores;

    CPU_ZERO(&cores);
    CPU_SET(sched_getcpu(), &cores);
    CHECK_OK(sched_setaffinity(0, sizeof cores, &cores));
}

static void become_real_time(void)
{
    CHECK_OK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}));
}

/* Watches memory and makes no call, so only the background thread can place the WRITEs. */
static void spin_on_writes(void)
{
    struct ibv_qp *qp = looped_qp_new(&adapter);
    struct ibv_mr *mr = region_new(adapter.pd, 2, FULL_ACCESS);
    struct ibv_sge source = region_sge(mr, 0, 1);
    volatile uint8_t *target = region_at(mr, 1);
    double limit = now() + TIMEOUT_SECONDS;

    for (int round = 1; round <= ROUNDS; round++) {
        *region_at(mr, 0) = round;
        CHECK_OK(post_request(qp, make_request(IBV_WR_RDMA_WRITE, round, &source, (uintptr_t)target, mr->rkey)));
        while (*target != round)
            CHECK(now() < limit);
        EXPECT_COMPLETION(qp->send_cq, round, IBV_WC_SUCCESS);
    }
}

static void print_status(const char *path, const char *prefix)
{
    FILE *status = MUST(fopen(path, "r"));

    for (char line[512]; fgets(line, sizeof line, status);)
        if (!strncmp(line, prefix, strlen(prefix)))
            fputs(line, stdout);
    fclose(status);
}

static void print_memory(void)
{
    print_status("/proc/self/status", "Vm");
}

static void print_other_threads(void)
{
    DIR *tasks = MUST(opendir("/proc/self/task"));

    for (const struct dirent *task; (task = readdir(tasks));) {
        pid_t thread = atoi(task->d_name);
        cpu_set_t cores;
        if (thread == 0 || thread == gettid())
            continue;
        CHECK_OK(sched_getaffinity(thread, sizeof cores, &cores));
        printf("policy %d cores %d\n", sched_getscheduler(thread), CPU_COUNT(&cores));
    }
    closedir(tasks);
}

/* Each takes a key, and the table of keys grows with them. */
static void register_until_refused(void)
{
    struct ibv_mr *last = NULL;

    for (struct ibv_mr *mr; (mr = ibv_reg_mr(adapter.pd, &adapter, 1, IBV_ACCESS_ON_DEMAND));)
        last = mr;
    CHECK_EQUAL(errno, ENOMEM);
    CHECK_OK(ibv_dereg_mr(MUST(last)));
}

static void *allocate(void *unused)
{
    return malloc(1);
}

/* Prints whether a new thread gets a heap of its own, which lies far from the main one. */
static void print_heap_of_thread(void)
{
    pthread_t thread;
    void *memory;

    CHECK_OK(pthread_create(&thread, NULL, allocate, NULL));
    CHECK_OK(pthread_join(thread, &memory));
    puts(memory < sbrk(0) ? "shared heap" : "own heap");
    free(memory);
}

static void print_sleeps(void)
{
    print_status("/proc/thread-self/status", "voluntary_ctxt_switches");
}

static void poll_empty_cq(void)
{
    CHECK(stays_empty(MUST(ibv_create_cq(adapter.context, 1, NULL, NULL, 0)), 0.1));
}

static void take_step(const char *name)
{
    static const struct {
        const char *name;
        void (*take)(void);
    } steps[] = {{"open", open_device},
                 {"mlockall", lock_memory},
                 {"pin", pin},
                 {"fifo", become_real_time},
                 {"spin", spin_on_writes},
                 {"poll", poll_empty_cq},
                 {"memory", print_memory},
                 {"threads", print_other_threads},
                 {"sleeps", print_sleeps},
                 {"fill", register_until_refused},
                 {"heap", print_heap_of_thread}};

    for (size_t i = 0; i < LENGTH_OF(steps); i++) {
        if (!strcmp(name, steps[i].name)) {
            steps[i].take();
            return;
        }
    }
    FAIL("there is no step %s", name);
}

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        take_step(argv[i]);
    return 0;
}
