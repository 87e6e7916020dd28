#include "fabric/local.h"

#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "fabric/trust.h"
#include "os/descriptor.h"
#include "os/sys.h"

union one_descriptor {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

static int close_and_fail(int fd)
{
    descriptor_close(fd);
    return -1;
}

static size_t make_address(struct sockaddr_un *address, uint16_t port, const char *name)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "uroce/%u/%s", port, name);
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1);
}

int local_socket(void)
{
    return descriptor_adopt(sys_socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0));
}

/* `call` is SYS_bind or SYS_connect. */
static int apply_name(int fd, long call, uint16_t port, const char *name)
{
    struct sockaddr_un address;
    size_t size = make_address(&address, port, name);

    if (fd < 0 || syscall(call, fd, &address, size) < 0)
        return close_and_fail(fd);
    return fd;
}

static int keep_if_trusted(int fd, struct ucred *peer)
{
    struct ucred credentials;
    socklen_t size = sizeof credentials;
    if (fd < 0 || syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0)
        return close_and_fail(fd);
    if (peer)
        *peer = credentials;
    if (trust_peer(fd, &credentials))
        return fd;
    errno = EACCES;
    return close_and_fail(fd);
}

int local_listen_on(int fd, uint16_t port, const char *name)
{
    fd = apply_name(fd, SYS_bind, port, name);
    if (fd < 0 || syscall(SYS_listen, fd, SOMAXCONN) < 0)
        return close_and_fail(fd);
    return fd;
}

int local_listen(uint16_t port, const char *name)
{
    return local_listen_on(local_socket(), port, name);
}

bool local_has_name(int fd, uint16_t port, const char *name)
{
    struct sockaddr_un wanted, found = {0};
    size_t size = make_address(&wanted, port, name);
    return syscall(SYS_getsockname, fd, &found, &(socklen_t){sizeof found}) == 0 && memcmp(&found, &wanted, size) == 0;
}

int local_connect(uint16_t port, const char *name, struct ucred *peer)
{
    return keep_if_trusted(apply_name(local_socket(), SYS_connect, port, name), peer);
}

int local_accept(int listener, struct ucred *peer)
{
    int fd = (int)syscall(SYS_accept4, listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    return keep_if_trusted(descriptor_adopt(fd), peer);
}

int local_send(int fd, const void *message, size_t size, int passed)
{
    union one_descriptor control = {.space = {0}};
    struct msghdr header = {.msg_iov = &(struct iovec){(void *)message, size}, .msg_iovlen = 1};
    if (passed >= 0) {
        control.header =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof passed), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &passed, sizeof passed);
        header.msg_control = &control;
        header.msg_controllen = sizeof control;
    }
    return sys_sendmsg(fd, &header, 0) < 0 ? errno : 0;
}

static ssize_t receive(int fd, void *message, size_t size, int *passed, int flags)
{
    union one_descriptor control;
    struct msghdr header = {.msg_iov = &(struct iovec){message, size}, .msg_iovlen = 1};
    if (!passed)
        return sys_recvmsg(fd, &header, flags);

    /* Without the padding there is room for exactly one descriptor, and the kernel closes any others. */
    header.msg_control = &control;
    header.msg_controllen = CMSG_LEN(sizeof *passed);
    *passed = -1;
    ssize_t received = sys_recvmsg(fd, &header, flags);
    if (received >= 0 && CMSG_FIRSTHDR(&header) && control.header.cmsg_type == SCM_RIGHTS &&
        control.header.cmsg_len == CMSG_LEN(sizeof *passed)) {
        memcpy(passed, CMSG_DATA(&control.header), sizeof *passed);
        *passed = descriptor_adopt(*passed);
    }
    return received;
}

ssize_t local_receive(int fd, void *message, size_t size, int *passed)
{
    return receive(fd, message, size, passed, 0);
}

ssize_t local_peek(int fd, void *message, size_t size, int *passed)
{
    return receive(fd, message, size, passed, MSG_PEEK);
}

bool local_is_hung_up(int fd)
{
    return sys_ppoll(&(struct pollfd){.fd = fd}, 1, &(struct timespec){0}) > 0;
}
