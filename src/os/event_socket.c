#include "os/event_socket.h"

#include <errno.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "os/descriptor.h"
#include "os/sys.h"

/* More than a quarter of the smallest send buffer, which is about 4.5 KiB. */
enum { FILLER_SIZE = 2048 };

static bool send_without_waiting(int fd, const void *bytes, size_t size)
{
    return syscall(SYS_sendto, fd, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0) >= 0;
}

/*
 * A local socket is writable while at most a quarter of its send buffer is in use. So it sends a filler that nobody
 * reads. The shutdown makes a stray write fail, where it would otherwise wait for ever.
 */
static void make_unwritable(int fd)
{
    static const char filler[FILLER_SIZE];

    syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_SNDBUF, &(int){0}, sizeof(int));
    send_without_waiting(fd, filler, sizeof filler);
    syscall(SYS_shutdown, fd, SHUT_WR);
}

ino_t event_socket_inode(int fd)
{
    struct stat status;
    return syscall(SYS_fstat, fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

int event_socket_open(struct event_socket *events, int type)
{
    int ends[2];

    if (syscall(SYS_socketpair, AF_UNIX, type | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    int own_fd = descriptor_adopt(ends[1]);
    if (own_fd < 0) {
        int error = errno;
        sys_close(ends[0]);
        return error;
    }
    make_unwritable(ends[0]);
    *events = (struct event_socket){ends[0], own_fd, event_socket_inode(ends[0])};
    return 0;
}

bool event_socket_notify(int own_fd)
{
    int saved_errno = errno;
    bool sent = send_without_waiting(own_fd, "", 1);
    errno = saved_errno;
    return sent;
}

/* A local datagram is charged to its sender until it has been read. */
bool event_socket_has_notice(int own_fd)
{
    int charged = 0;
    return syscall(SYS_ioctl, own_fd, SIOCOUTQ, &charged) == 0 && charged > 0;
}

bool event_socket_take(int program_fd)
{
    int saved_errno = errno;
    bool taken = syscall(SYS_recvfrom, program_fd, &(char){0}, 1, MSG_DONTWAIT, NULL, NULL) > 0;
    errno = saved_errno;
    return taken;
}
