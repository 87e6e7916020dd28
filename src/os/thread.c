#include "os/thread.h"

#include <errno.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "os/wait.h"

/* A real-time thread that keeps yielding leaves this much of its core to ordinary threads. */
#define REAL_TIME_PAUSE MICROSECONDS(100)
#define PAUSE_INTERVAL MILLISECONDS(1)

enum { STACK_SIZE = 512 << 10, SMALL_ADDRESS_SPACE = 1 << 30 };

/* As they were when the library was loaded. */
static struct {
    cpu_set_t cores;
    size_t thread_local_size;
} process;

static int add_thread_local_size(struct dl_phdr_info *module, size_t size, void *unused)
{
    for (unsigned i = 0; i < module->dlpi_phnum; i++)
        if (module->dlpi_phdr[i].p_type == PT_TLS)
            process.thread_local_size += module->dlpi_phdr[i].p_memsz + module->dlpi_phdr[i].p_align;
    return 0;
}

/* Not later, when the program may have pinned this thread, or a fork may have left the loader's lock taken. */
__attribute__((constructor)) static void note_process(void)
{
    sched_getaffinity(0, sizeof process.cores, &process.cores);
    dl_iterate_phdr(add_thread_local_size, NULL);
}

static bool thread_is_real_time(void)
{
    int policy = sched_getscheduler(0) & ~SCHED_RESET_ON_FORK;
    return policy == SCHED_FIFO || policy == SCHED_RR;
}

void thread_yield(void)
{
    static _Thread_local uint64_t next_pause;
    uint64_t now = clock_recent();

    sched_yield();
    if (now < next_pause)
        return;
    next_pause = now + PAUSE_INTERVAL;
    if (thread_is_real_time())
        wait_idly(REAL_TIME_PAUSE);
}

/* A mask of several cores is respected. The kernel keeps any mask within the cpuset. */
static void widen_one_core_mask(pthread_t thread)
{
    cpu_set_t inherited, cores = process.cores;

    if (sched_getaffinity(0, sizeof inherited, &inherited) || CPU_COUNT(&inherited) > 1)
        return;
    if (CPU_COUNT(&cores) <= 1)
        memset(&cores, 0xff, sizeof cores);
    CPU_OR(&cores, &cores, &inherited);
    /* Linux may wake a thread on its waker's core, and never moves one off a core that is isolated. */
    if (thread_is_real_time())
        CPU_XOR(&cores, &cores, &inherited);
    pthread_setaffinity_np(thread, sizeof cores, &cores);
}

/* Whether mlockall(MCL_FUTURE) is in force. msync refuses to invalidate a page that is locked. */
static bool new_memory_is_locked(void)
{
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return errno == EAGAIN;
    bool locked = syscall(SYS_msync, page, 1, MS_INVALIDATE) && errno == EBUSY;
    munmap(page, 1);
    return locked;
}

/*
 * glibc reserves 64 MiB for the heap of each thread that allocates. Only a setting for the whole process prevents it,
 * so that is left alone unless the reservation would count against a limit and the user has made no choice.
 */
static void share_heap_if_memory_is_limited(void)
{
    const char *tunables = getenv("GLIBC_TUNABLES");
    struct rlimit address_space = {.rlim_cur = RLIM_INFINITY};

    if (getenv("MALLOC_ARENA_MAX") || (tunables && strstr(tunables, "arena_max")))
        return;
    getrlimit(RLIMIT_AS, &address_space);
    if (address_space.rlim_cur < SMALL_ADDRESS_SPACE || new_memory_is_locked())
        mallopt(M_ARENA_MAX, 1);
}

static int create(pthread_t *thread, void *(*run)(void *), void *argument)
{
    pthread_attr_t attr;
    sigset_t blocked, before;

    /* A fault that is blocked kills the process, so those two stay open for the memory guard. */
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_attr_init(&attr);
    pthread_attr_setdetachstate(&attr, PTHREAD_CREATE_DETACHED);
    /* glibc takes the whole program's thread-local variables out of the stack. */
    pthread_attr_setstacksize(&attr, STACK_SIZE + process.thread_local_size);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(thread, &attr, run, argument);
    /* A tunable or a sanitizer can make it take more still. */
    if (error == EINVAL && !(error = pthread_create(thread, NULL, run, argument)))
        pthread_detach(*thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attr);
    return error;
}

int thread_start(void *(*run)(void *), void *argument)
{
    pthread_t thread;

    share_heap_if_memory_is_limited();
    int error = create(&thread, run, argument);
    if (error)
        return error;
    /* Done from here, since the thread may not get the core to do it. As attributes, a sandbox's refusal would be
     * fatal. */
    widen_one_core_mask(thread);
    if (thread_is_real_time())
        pthread_setschedparam(thread, SCHED_OTHER, &(struct sched_param){0});
    return 0;
}
