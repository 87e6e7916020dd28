#include "cli/lab/netlink.h"

#include <string.h>

#include "cli/lab/refusal.h"

void netlink_open(struct netlink *netlink)
{
    netlink->socket = mnl_socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC);
    lab_require(netlink->socket, "open a netlink socket");
}

void netlink_close(struct netlink *netlink)
{
    mnl_socket_close(netlink->socket);
}

struct nlmsghdr *netlink_begin(struct netlink *netlink, uint16_t type, uint16_t flags, const void *header, size_t size)
{
    struct nlmsghdr *request = mnl_nlmsg_put_header(netlink->buffer);

    request->nlmsg_type = type;
    request->nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    memcpy(mnl_nlmsg_put_extra_header(request, size), header, size);
    return request;
}

bool netlink_finish(struct netlink *netlink, mnl_cb_t read, void *context)
{
    const struct nlmsghdr *request = (struct nlmsghdr *)netlink->buffer;
    int result = mnl_socket_sendto(netlink->socket, request, request->nlmsg_len) < 0 ? MNL_CB_ERROR : MNL_CB_OK;

    while (result == MNL_CB_OK) {
        ssize_t size = mnl_socket_recvfrom(netlink->socket, netlink->buffer, sizeof netlink->buffer);
        result = size < 0 ? MNL_CB_ERROR : mnl_cb_run(netlink->buffer, (size_t)size, 0, 0, read, context);
    }
    return result == MNL_CB_STOP;
}
