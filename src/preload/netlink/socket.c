/*
 * NETLINK_RDMA sockets. The kernel's would describe the kernel's devices, so the program gets a NETLINK_USERSOCK one,
 * behind which the kernel has nobody. A request then fails with ECONNREFUSED, and only after that failure do the hooks
 * look at the socket. The answer is sent to the socket's own port, so every way of receiving and polling works.
 */
#include "preload/netlink/socket.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "os/sys.h"
#include "preload/hook.h"
#include "preload/netlink/delivery.h"
#include "preload/netlink/nldev.h"

/* Netlink ignores SO_RCVLOWAT. This value of it marks our sockets, and follows them through dup, fork and exec. */
enum { MARK = 0x52444d41 };

HOOK(int, socket, int domain, int type, int protocol)
{
    if (domain != AF_NETLINK || protocol != NETLINK_RDMA)
        return NEXT(socket)(domain, type, protocol);
    int fd = NEXT(socket)(domain, type, NETLINK_USERSOCK);
    if (fd >= 0 && syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_RCVLOWAT, &(int){MARK}, sizeof(int)) < 0) {
        int error = errno;
        sys_close(fd);
        return hook_fail(error);
    }
    return fd;
}

/* Whether this is one of our sockets, and the message was for the kernel. If so, finds the socket's port. */
static bool is_request(int fd, const struct msghdr *message, uint32_t *port)
{
    int mark = 0;
    struct sockaddr_nl own = {0}, destination = {0};

    if (syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_RCVLOWAT, &mark, &(socklen_t){sizeof mark}) < 0 || mark != MARK)
        return false;
    if (syscall(SYS_getsockname, fd, &own, &(socklen_t){sizeof own}) < 0 || own.nl_family != AF_NETLINK)
        return false;
    if (message->msg_name && message->msg_namelen >= sizeof destination)
        memcpy(&destination, message->msg_name, sizeof destination);
    else if (syscall(SYS_getpeername, fd, &destination, &(socklen_t){sizeof destination}) < 0)
        return false;
    *port = own.nl_pid;
    return destination.nl_pid == 0;
}

/* Joins the message's parts in aligned memory, which the caller frees. NULL if there is none. */
static char *gather(const struct msghdr *message, size_t *size)
{
    *size = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++)
        *size += message->msg_iov[i].iov_len;
    char *bytes = malloc(*size + 1);
    char *end = bytes;
    for (size_t i = 0; bytes && i < message->msg_iovlen; i++)
        if (message->msg_iov[i].iov_len)
            end = mempcpy(end, message->msg_iov[i].iov_base, message->msg_iov[i].iov_len);
    return bytes;
}

static ssize_t answer(int fd, uint32_t port, const struct msghdr *message)
{
    struct reply reply = {.port = port};
    size_t size;

    char *requests = gather(message, &size);
    if (!requests)
        return hook_fail(ENOBUFS);
    nldev_answer(requests, size, &reply);
    free(requests);
    int error = reply.out_of_memory ? ENOBUFS : reply_deliver(fd, &reply);
    free(reply.bytes);
    return error ? hook_fail(error) : (ssize_t)size;
}

/* Follows a send that failed with ECONNREFUSED, so the kernel has checked the program's pointers. */
static ssize_t answer_if_request(int fd, const struct msghdr *message)
{
    uint32_t port;
    int cancel_state;

    if (!is_request(fd, message, &port))
        return hook_fail(ECONNREFUSED);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    ssize_t result = answer(fd, port, message);
    pthread_setcancelstate(cancel_state, NULL);
    return result;
}

static bool was_refused(ssize_t result)
{
    return result < 0 && errno == ECONNREFUSED;
}

HOOK(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
    ssize_t result = NEXT(sendmsg)(fd, message, flags);
    return was_refused(result) ? answer_if_request(fd, message) : result;
}

HOOK(ssize_t, sendto, int fd, const void *data, size_t size, int flags, const void *address, socklen_t address_size)
{
    ssize_t result = NEXT(sendto)(fd, data, size, flags, address, address_size);
    if (!was_refused(result))
        return result;
    struct iovec part = {(void *)data, size};
    struct msghdr message = {
        .msg_name = (void *)address, .msg_namelen = address_size, .msg_iov = &part, .msg_iovlen = 1};
    return answer_if_request(fd, &message);
}

ssize_t netlink_after_send(ssize_t result, int fd, const void *data, size_t size)
{
    if (!was_refused(result))
        return result;
    struct iovec part = {(void *)data, size};
    return answer_if_request(fd, &(struct msghdr){.msg_iov = &part, .msg_iovlen = 1});
}

HOOK(ssize_t, send, int fd, const void *data, size_t size, int flags)
{
    return netlink_after_send(NEXT(send)(fd, data, size, flags), fd, data, size);
}
