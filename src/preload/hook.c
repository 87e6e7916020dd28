#include "preload/hook.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "os/control.h"

static pid_t owner;

void *hook_find_next(void *_Atomic *next, const char *name)
{
    void *found = dlsym(RTLD_NEXT, name);
    atomic_store_explicit(next, found, memory_order_relaxed);
    return found;
}

static void note_owner(void)
{
    owner = getpid();
}

__attribute__((constructor)) static void follow_forks(void)
{
    note_owner();
    pthread_atfork(NULL, NULL, note_owner);
    /* We allocate under the control lock, so an allocator's handlers must precede ours. Its first use adds them. */
    void *volatile block = malloc(1);
    free(block);
    control_follow_forks();
}

bool hook_in_borrowed_process(void)
{
    return owner && owner != getpid();
}

int hook_fail(int error)
{
    errno = error;
    return -1;
}
