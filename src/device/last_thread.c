#include "device/last_thread.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/control.h"
#include "os/descriptor.h"
#include "os/wait.h"

#define LOOK_INTERVAL MILLISECONDS(50)

/* The main thread, which stays as a zombie, the background thread and the waiter. */
enum { THREADS_AT_END = 3 };

static pthread_key_t main_key;
static bool main_has_ended, background_runs;
static int status_file;
static sigset_t program_mask;

static bool program_has_ended(void)
{
    char text[512] = "", state;
    int threads;

    syscall(SYS_pread64, status_file, text, sizeof text - 1, 0L);
    const char *after_name = strrchr(text, ')');
    return after_name &&
           sscanf(after_name, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %d", &state,
                  &threads) == 2 &&
           state == 'Z' && threads <= THREADS_AT_END;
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
    status_file = descriptor_adopt((int)syscall(SYS_openat, AT_FDCWD, "/proc/self/stat", O_RDONLY | O_CLOEXEC));
    if (status_file < 0)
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
