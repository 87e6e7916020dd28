/* A socket on loopback for each connection, with TCP_NODELAY. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "transport.h"

enum { BATCH = 64 };

static int sockets[MAX_CONNECTIONS], epoll_fd;

static int listen_on_loopback(struct sockaddr_in *address)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0);

    CHECK(listener >= 0);
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    CHECK_OK(bind(listener, (struct sockaddr *)address, sizeof *address));
    CHECK_OK(getsockname(listener, (struct sockaddr *)address, &(socklen_t){sizeof *address}));
    CHECK_OK(listen(listener, MAX_CONNECTIONS));
    return listener;
}

static void tcp_connect(int peer, bool is_server, unsigned connections, int epoll)
{
    struct sockaddr_in address;
    int listener = -1;

    epoll_fd = epoll;
    if (is_server) {
        listener = listen_on_loopback(&address);
        peer_send(peer, &address, sizeof address);
    } else {
        peer_receive(peer, &address, sizeof address);
    }
    for (unsigned i = 0; i < connections; i++) {
        sockets[i] = is_server ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0);
        CHECK(sockets[i] >= 0);
        if (!is_server)
            CHECK_OK(connect(sockets[i], (struct sockaddr *)&address, sizeof address));
        CHECK_OK(setsockopt(sockets[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
        if (epoll >= 0)
            CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, sockets[i], &(struct epoll_event){EPOLLIN, {.u32 = i}}));
    }
    if (is_server)
        close(listener);
}

static void tcp_send(unsigned connection, const void *message)
{
    peer_send(sockets[connection], message, MESSAGE_BYTES);
}

static void receive_from(unsigned connection, message_handler *handle)
{
    uint8_t message[MESSAGE_BYTES];

    peer_receive(sockets[connection], message, sizeof message);
    handle(connection, message);
}

static void tcp_receive(message_handler *handle)
{
    struct epoll_event events[BATCH];

    if (epoll_fd < 0) {
        receive_from(0, handle);
        return;
    }
    int count = epoll_wait(epoll_fd, events, BATCH, -1);
    CHECK(count > 0 || errno == EINTR);
    for (int i = 0; i < count; i++)
        receive_from(events[i].data.u32, handle);
}

const struct transport tcp_transport = {tcp_connect, tcp_send, tcp_receive};
