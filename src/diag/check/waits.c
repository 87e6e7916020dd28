#include "diag/check/waits.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/uio.h>

#include "base/util.h"
#include "os/sys.h"

static FILE *open_of_thread(pid_t thread, const char *name)
{
    char path[96];

    snprintf(path, sizeof path, "/proc/self/task/%d/%s", thread, name);
    return fopen(path, "re");
}

/* The thread may have woken and freed the memory since. */
static bool read_memory(pid_t thread, uintptr_t address, void *to, size_t size)
{
    struct iovec local = {to, size}, remote = {(void *)address, size};
    return syscall(SYS_process_vm_readv, thread, &local, 1L, &remote, 1L, 0L) == (long)size;
}

static bool poll_has(pid_t thread, uintptr_t list, size_t count, int fd)
{
    struct pollfd entry;

    for (; count && read_memory(thread, list, &entry, sizeof entry); count--, list += sizeof entry)
        if (entry.fd == fd && entry.events & POLLIN)
            return true;
    return false;
}

static bool select_has(pid_t thread, int count, uintptr_t set, int fd)
{
    unsigned long word;
    unsigned bits = 8 * sizeof word;

    return fd < count && set && read_memory(thread, set + fd / bits * sizeof word, &word, sizeof word) &&
           word >> fd % bits & 1;
}

static bool epoll_has(pid_t thread, int epoll, int fd)
{
    char name[32], line[256];
    bool found = false;

    snprintf(name, sizeof name, "fdinfo/%d", epoll);
    FILE *file = open_of_thread(thread, name);
    if (!file)
        return false;
    while (!found && fgets(line, sizeof line, file)) {
        int watched;
        unsigned events;
        found = sscanf(line, "tfd: %d events: %x", &watched, &events) == 2 && watched == fd && events & EPOLLIN;
    }
    fclose(file);
    return found;
}

bool thread_waits_for(pid_t thread, int fd)
{
    FILE *file = open_of_thread(thread, "syscall");
    unsigned long first, second;
    long call;

    if (!file)
        return false;
    /* One that is running has no numbers. */
    bool is_in_call = fscanf(file, "%ld %lx %lx", &call, &first, &second) == 3;
    fclose(file);
    if (!is_in_call)
        return false;
    switch (call) {
    case SYS_read:
        return (int)first == fd;
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_ppoll:
        return poll_has(thread, first, second, fd);
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6:
        return select_has(thread, (int)first, second, fd);
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
#ifdef SYS_epoll_pwait2
    case SYS_epoll_pwait2:
#endif
    case SYS_epoll_pwait:
        return epoll_has(thread, (int)first, fd);
    default:
        return false;
    }
}

pid_t thread_that_waits_for(int fd)
{
    DIR *threads = opendir("/proc/self/task");
    pid_t found = 0;

    if (!threads)
        return 0;
    for (struct dirent *entry; !found && (entry = readdir(threads));) {
        pid_t thread = atoi(entry->d_name);
        if (thread && thread_waits_for(thread, fd))
            found = thread;
    }
    closedir(threads);
    return found;
}
