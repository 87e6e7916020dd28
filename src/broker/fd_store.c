#include "broker/fd_store.h"

#include <errno.h>
#include <sys/ioctl.h>

#include "fabric/local.h"
#include "os/descriptor.h"

/* The kernel charges most of a kilobyte for each message. */
enum { PARK_BUFFER = 1 << 20 };

static int peek(int park, int position)
{
    char byte;
    int fd = -1;
    if (setsockopt(park, SOL_SOCKET, SO_PEEK_OFF, &position, sizeof position) == 0 &&
        local_peek(park, &byte, sizeof byte, &fd) >= 0 && fd < 0)
        errno = EMFILE;
    return fd;
}

int park_create(void)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) != 0)
        return -1;
    setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){PARK_BUFFER}, sizeof(int));
    int error = local_send(ends[1], "", 1, ends[1]);
    descriptor_close(ends[1]);
    if (!error)
        return ends[0];
    descriptor_close(ends[0]);
    errno = error;
    return -1;
}

bool is_park(int fd)
{
    int type = 0;
    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return type != SOCK_DGRAM;
}

int park_append(int park, int fd)
{
    int writer = peek(park, 0);
    int error = writer < 0 ? errno : local_send(writer, "", 1, fd);
    descriptor_close(writer);
    return error == EAGAIN ? ENOBUFS : error;
}

unsigned park_count(int park)
{
    int bytes;
    return ioctl(park, FIONREAD, &bytes) == 0 && bytes > 0 ? (unsigned)bytes - 1 : 0;
}

int park_copy(int park, unsigned index)
{
    return peek(park, (int)index + 1);
}
