#include "broker/fd_store.h"

#include <errno.h>
#include <sys/ioctl.h>

#include "fabric/local.h"
#include "os/descriptor.h"

/* The kernel charges most of a kilobyte for each message. */
enum { STORE_BUFFER = 1 << 20 };

static int peek(int store, int position)
{
    char byte;
    int fd = -1;
    if (setsockopt(store, SOL_SOCKET, SO_PEEK_OFF, &position, sizeof position) == 0 &&
        local_peek(store, &byte, sizeof byte, &fd) >= 0 && fd < 0)
        errno = EMFILE;
    return fd;
}

int fd_store_create(void)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) != 0)
        return -1;
    setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){STORE_BUFFER}, sizeof(int));
    int error = local_send(ends[1], "", 1, ends[1]);
    descriptor_close(ends[1]);
    if (!error)
        return ends[0];
    descriptor_close(ends[0]);
    errno = error;
    return -1;
}

bool is_fd_store(int fd)
{
    int type = 0;
    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return type != SOCK_DGRAM;
}

int fd_store_append(int store, int fd)
{
    int writer = peek(store, 0);
    int error = writer < 0 ? errno : local_send(writer, "", 1, fd);
    descriptor_close(writer);
    return error == EAGAIN ? ENOBUFS : error;
}

unsigned fd_store_count(int store)
{
    int bytes;
    return ioctl(store, FIONREAD, &bytes) == 0 && bytes > 0 ? (unsigned)bytes - 1 : 0;
}

int fd_store_copy(int store, unsigned index)
{
    return peek(store, (int)index + 1);
}
