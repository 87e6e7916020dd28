/* What carries the requests and replies. Each process uses one transport, with the same connections as its peer. */
#pragma once

#include "support/peer.h"

enum { MAX_CONNECTIONS = 1024, MESSAGE_BYTES = 64 };

typedef void message_handler(unsigned connection, const void *message);

struct transport {
    /* Makes the connections, talking to the other process over `peer`. With `epoll` at -1 there is only one, and
     * `receive` sleeps in a blocking call. Otherwise it sleeps in that epoll instance. */
    void (*connect)(int peer, bool is_server, unsigned connections, int epoll);
    /* A connection has at most one message under way. */
    void (*send)(unsigned connection, const void *message);
    /* Sleeps once, and hands over the messages that came, if any. */
    void (*receive)(message_handler *handle);
};

extern const struct transport tcp_transport, verbs_transport;
