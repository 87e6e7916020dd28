/* NETLINK_RDMA sockets, for the hook on write. */
#pragma once

#include <sys/types.h>

/* Takes the result of a real send or write. Returns it, unless that was a request, which has now been answered. */
ssize_t netlink_after_send(ssize_t result, int fd, const void *data, size_t size);
