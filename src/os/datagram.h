/* UDP datagrams: ancillary data, and their interfaces. */
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include "wire/path.h"

/* The message's control buffer must be aligned, and have room behind msg_controllen. */
void datagram_add_control(struct msghdr *message, int level, int type, const void *value, size_t size);

enum { DATAGRAM_INTERFACE_SPACE = CMSG_SPACE(sizeof(struct in6_pktinfo)) };

/* Has a datagram leave by this interface and from this address. For IPv6, see below. */
void datagram_choose_interface(struct msghdr *message, const struct gid *source, unsigned interface);

/* The interface that a datagram came by, if this is the control message that tells it; otherwise 0. */
unsigned datagram_arrival_interface(const struct cmsghdr *header);

/*
 * IPv6 lets a chosen interface decide only between routes that are otherwise equal, unless the socket is bound to it.
 * Returns such a socket, which sends from `port` and receives nothing; or -1. It has been adopted.
 */
int datagram_open_ipv6_sender(unsigned interface, uint16_t port);
