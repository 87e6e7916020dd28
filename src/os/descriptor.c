#include "os/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "base/util.h"
#include "os/sys.h"

enum { LOWEST = STDERR_FILENO + 1, PREFERRED_FLOOR = 512, DESCRIPTOR_LIMIT = 1 << 20 };

/* One bit a descriptor. Pages that are never written cost nothing. */
static _Atomic uint64_t ours[DESCRIPTOR_LIMIT / 64];
static atomic_int ceiling; /* above every descriptor that was ever ours */

static uint64_t bit_of(int fd)
{
    return 1ULL << fd % 64;
}

/* As high as there is room, and never onto a standard stream. */
static int duplicate_upwards(int fd)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    for (rlim_t floor = MIN(limit.rlim_cur / 2, PREFERRED_FLOOR);; floor /= 2) {
        int copy = (int)syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, MAX(floor, LOWEST));
        if (copy >= 0 || errno != EMFILE || floor <= LOWEST)
            return copy;
    }
}

int descriptor_adopt(int fd)
{
    if (fd < 0)
        return fd;
    int moved = duplicate_upwards(fd), error = errno;
    sys_close(fd);
    if (moved >= DESCRIPTOR_LIMIT) {
        sys_close(moved);
        moved = -1;
        error = EMFILE;
    }
    if (moved < 0) {
        errno = error;
        return -1;
    }
    for (int seen = ceiling; seen <= moved && !atomic_compare_exchange_weak(&ceiling, &seen, moved + 1);)
        continue;
    ours[moved / 64] |= bit_of(moved);
    return moved;
}

void descriptor_close(int fd)
{
    if (fd < 0)
        return;
    /* The bit goes first: once closed, the number may be the program's. */
    if (fd < DESCRIPTOR_LIMIT)
        ours[fd / 64] &= ~bit_of(fd);
    int saved_errno = errno;
    sys_close(fd);
    errno = saved_errno;
}

bool descriptor_is_ours(int fd)
{
    return fd >= 0 && fd < ceiling && (ours[fd / 64] & bit_of(fd));
}

int descriptor_next(int from)
{
    for (int fd = MAX(from, 0); fd < ceiling; fd++)
        if (descriptor_is_ours(fd))
            return fd;
    return -1;
}

void descriptor_close_all(void)
{
    for (int fd = descriptor_next(0); fd >= 0; fd = descriptor_next(fd + 1))
        descriptor_close(fd);
}
