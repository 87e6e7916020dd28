#include "verbs/last_thread.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "os/control.h"
#include "os/wait.h"

#define LOOK_INTERVAL MILLISECONDS(50)

/* The main thread, which stays as a zombie, the background thread and the waiter. */
enum { THREADS_AT_END = 3 };

static pthread_key_t main_key;
static bool main_has_ended, background_runs;
static sigset_t program_mask;

/*
 * This takes no descriptor, since none may be free. The folder of tasks has two links and one for each thread, and the
 * executable's link goes with the main thread.
 */
static bool program_has_ended(void)
{
    struct stat tasks;
    char name;

    return syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/task", &tasks, 0) == 0 &&
           tasks.st_nlink <= 2 + THREADS_AT_END && syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", &name, 1) < 0;
}

/* The background thread cannot call exit itself, because the program's exit handlers may need it. */
static void *await_end(void *unused)
{
    while (!program_has_ended())
        wait_idly(LOOK_INTERVAL);
    pthread_sigmask(SIG_SETMASK, &program_mask, NULL);
    exit(0);
}

static void start_waiter_if_needed(void)
{
    pthread_t waiter;
    sigset_t all, before;

    if (!main_has_ended || !background_runs)
        return;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    program_mask = before;
    if (pthread_create(&waiter, NULL, await_end, NULL) == 0)
        pthread_detach(waiter);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void note_end_of_main(void *unused)
{
    CONTROL_SCOPE();
    main_has_ended = true;
    start_waiter_if_needed();
}

/* In a forked child, the thread that forked is the main one. */
static void mark_main(void)
{
    main_has_ended = background_runs = false;
    pthread_setspecific(main_key, &main_key);
}

__attribute__((constructor)) static void follow_main(void)
{
    if (pthread_key_create(&main_key, note_end_of_main))
        return;
    pthread_setspecific(main_key, &main_key);
    pthread_atfork(NULL, NULL, mark_main);
}

void last_thread_watch(void)
{
    background_runs = true;
    start_waiter_if_needed();
}
