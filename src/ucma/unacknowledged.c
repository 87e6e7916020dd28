#include "ucma/unacknowledged.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>

#include "os/clock.h"
#include "os/log.h"
#include "os/sys.h"

/* Another thread may still be working on an event. */
#define WARNING_DELAY MILLISECONDS(2000)

/* librdmacm's objects are at least this large, and have their condition variables within this many bytes. */
enum { ID_EXTENT = 576, MEMBERSHIP_EXTENT = 128 };

/* One thread's last call that may wait. */
struct wait {
    const char *verb;
    uint64_t object; /* librdmacm's pointer */
    size_t extent;
    uint32_t events, last_event;
    /* If the call frees the object, its first words show later whether the memory has gone to another use. */
    bool frees_object;
    uint64_t first_words[2];
    pid_t thread;
    uint64_t due;
    struct list_node node;
};

/* In the order of `due`. */
static struct list waits;

/* The program chooses the address, so the kernel does the reading. */
static bool read_first_words(uint64_t object, uint64_t words[2])
{
    struct iovec to = {words, 2 * sizeof *words}, from = {(void *)(uintptr_t)object, to.iov_len};
    return syscall(SYS_process_vm_readv, getpid(), &to, 1UL, &from, 1UL, 0UL) == (long)to.iov_len;
}

static void end_wait(struct wait *wait)
{
    list_remove(&waits, &wait->node);
    free(wait);
}

static void begin_wait(struct wait wait)
{
    if (!wait.events || !log_enabled(LOG_WARN))
        return;
    wait.thread = gettid();
    wait.due = clock_now() + WARNING_DELAY;
    LIST_EACH (struct wait, earlier, &waits, node)
        if (earlier->thread == wait.thread || earlier->object == wait.object)
            end_wait(earlier);
    if (wait.frees_object && !read_first_words(wait.object, wait.first_words))
        return;
    struct wait *kept = malloc(sizeof *kept);
    if (!kept)
        return;
    *kept = wait;
    list_append(&waits, &kept->node);
}

void unacknowledged_destroying(const struct cm_id *id)
{
    begin_wait((struct wait){"rdma_destroy_id", id->context, ID_EXTENT, id->events_reported, id->last_event,
                             .frees_object = true});
}

void unacknowledged_migrating(const struct cm_id *id)
{
    begin_wait((struct wait){"rdma_migrate_id", id->context, ID_EXTENT, id->events_reported, id->last_event,
                             .frees_object = false});
}

void unacknowledged_leaving(const struct membership *membership)
{
    begin_wait((struct wait){"rdma_leave_multicast", membership->context, MEMBERSHIP_EXTENT,
                             membership->events_reported, EVENT_MULTICAST_JOIN, .frees_object = true});
}

uint64_t unacknowledged_deadline(void)
{
    const struct wait *first = LIST_FIRST_ITEM(&waits, struct wait, node);
    return first ? first->due : NEVER;
}

/* The address of the futex that a thread sleeps on, or 0. */
static uint64_t futex_of(pid_t thread)
{
    char path[64], line[64] = "", *arguments;

    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", thread);
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    sys_read(fd, line, sizeof line - 1);
    sys_close(fd);
    return strtol(line, &arguments, 10) == SYS_futex ? strtoull(arguments, NULL, 16) : 0;
}

static bool is_still_waiting(const struct wait *wait)
{
    uint64_t futex = futex_of(wait->thread), words[2];

    if (futex < wait->object || futex - wait->object >= wait->extent)
        return false;
    if (!wait->frees_object)
        return true;
    return read_first_words(wait->object, words) && memcmp(words, wait->first_words, sizeof words) == 0;
}

static const char *event_name(uint32_t event)
{
#define NAME(event) [EVENT_##event] = #event
    static const char *const names[] = {
        NAME(ADDR_RESOLVED),    NAME(ADDR_ERROR),     NAME(ROUTE_RESOLVED), NAME(ROUTE_ERROR), NAME(CONNECT_REQUEST),
        NAME(CONNECT_RESPONSE), NAME(CONNECT_ERROR),  NAME(UNREACHABLE),    NAME(REJECTED),    NAME(ESTABLISHED),
        NAME(DISCONNECTED),     NAME(MULTICAST_JOIN), NAME(TIMEWAIT_EXIT),  NAME(USER),        NAME(INTERNAL)};
#undef NAME
    /* librdmacm renames this one for an ID that has a QP. */
    if (event == EVENT_CONNECT_RESPONSE)
        return "ESTABLISHED or CONNECT_RESPONSE";
    return event < ARRAY_SIZE(names) && names[event] ? names[event] : "(unknown)";
}

void unacknowledged_review(uint64_t now)
{
    static struct log_limit limit;

    LIST_EACH (struct wait, wait, &waits, node) {
        if (now < wait->due)
            return;
        if (is_still_waiting(wait) && log_limit_allows(&limit))
            log_print(LOG_WARN,
                      "%s is stuck: an event is not acknowledged (%u taken, the last RDMA_CM_EVENT_%s). Call "
                      "rdma_ack_cm_event for each one first.",
                      wait->verb, wait->events, event_name(wait->last_event));
        end_wait(wait);
    }
}

void unacknowledged_forget(void)
{
    waits = (struct list){0};
}
