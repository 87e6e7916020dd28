/* Requests to the kernel's network stack, one at a time. */
#pragma once

#include <libmnl/libmnl.h>

struct netlink {
    struct mnl_socket *socket;
    _Alignas(struct nlmsghdr) char buffer[8192];
};

/* For the network namespace that we are in now. Exits if it fails. */
void netlink_open(struct netlink *netlink);
void netlink_close(struct netlink *netlink);

/* Starts a request with its fixed part. Attributes are added with libmnl. */
struct nlmsghdr *netlink_begin(struct netlink *netlink, uint16_t type, uint16_t flags, const void *header, size_t size);

/* Sends it, and gives any answer to `read`, which may be NULL. False with errno if the kernel refuses. */
bool netlink_finish(struct netlink *netlink, mnl_cb_t read, void *context);
