#include "preload/netlink/delivery.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "os/descriptor.h"
#include "os/sys.h"

/* The messages of a long dump that did not fit the queue. A thread sends them as the program makes room. */
struct remainder {
    int fd; /* a socket of its own: a copy of the program's would keep that open, and the thread waiting for ever */
    uint32_t port;
    size_t length;
    char bytes[];
};

/* Returns how many bytes were sent. If that is not all, errno says why. */
static size_t send_messages(int fd, uint32_t port, const char *bytes, size_t length, int flags)
{
    struct sockaddr_nl address = {.nl_family = AF_NETLINK, .nl_pid = port};
    size_t sent = 0;

    while (sent < length) {
        const struct nlmsghdr *header = (const void *)(bytes + sent);
        if (syscall(SYS_sendto, fd, header, (size_t)header->nlmsg_len, flags, &address, sizeof address) < 0)
            break;
        sent += header->nlmsg_len;
    }
    return sent;
}

static void remainder_free(struct remainder *remainder)
{
    descriptor_close(remainder->fd);
    free(remainder);
}

/* Ends early, with ECONNREFUSED, if the program closes its socket. */
static void *send_remainder(void *argument)
{
    struct remainder *remainder = argument;

    send_messages(remainder->fd, remainder->port, remainder->bytes, remainder->length, 0);
    remainder_free(remainder);
    return NULL;
}

/* The thread must take none of the program's signals. */
static int start_thread(struct remainder *remainder)
{
    sigset_t all, before;
    pthread_t thread;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, send_remainder, remainder);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_detach(thread);
    return error;
}

static int send_later(uint32_t port, const char *bytes, size_t length)
{
    struct remainder *remainder = malloc(sizeof *remainder + length);
    if (!remainder)
        return ENOBUFS;
    remainder->port = port;
    remainder->length = length;
    memcpy(remainder->bytes, bytes, length);
    remainder->fd = descriptor_adopt(sys_socket(AF_NETLINK, SOCK_RAW, NETLINK_USERSOCK));
    if (remainder->fd < 0 || start_thread(remainder)) {
        remainder_free(remainder);
        return ENOBUFS;
    }
    return 0;
}

int reply_deliver(int fd, const struct reply *reply)
{
    size_t sent = send_messages(fd, reply->port, reply->bytes, reply->length, MSG_DONTWAIT);
    if (sent == reply->length)
        return 0;
    if (errno != EAGAIN)
        return errno;
    /* A program that asks and never reads must not gain a thread each time. */
    if (sent == 0)
        return ENOBUFS;
    return send_later(reply->port, reply->bytes + sent, reply->length - sent);
}
