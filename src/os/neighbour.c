#include "os/neighbour.h"

#include <errno.h>
#include <netinet/in.h>

#include "base/util.h"
#include "os/clock.h"
#include "os/sys.h"

enum { DISCARD_PORT = 9 };

/* Asking through netlink needs CAP_NET_ADMIN, but anyone's packet has the same effect. */
static void solicit(const struct neighbour_search *search)
{
    struct sockaddr_storage address;
    socklen_t size = gid_to_sockaddr(&address, &search->source, 0, search->interface);
    bool ipv4 = address.ss_family == AF_INET;
    int fd = sys_socket(address.ss_family, SOCK_DGRAM | SOCK_NONBLOCK, 0), one_hop = 1;

    if (fd < 0)
        return;
    syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_BINDTOIFINDEX, &search->interface, sizeof search->interface);
    syscall(SYS_setsockopt, fd, ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_TTL : IPV6_UNICAST_HOPS, &one_hop,
            sizeof one_hop);
    syscall(SYS_bind, fd, &address, size);
    size = gid_to_sockaddr(&address, &search->destination, DISCARD_PORT, search->interface);
    sys_sendmsg(fd, &(struct msghdr){.msg_name = &address, .msg_namelen = size}, 0);
    sys_close(fd);
}

int neighbour_search_start(struct neighbour_search *search, const struct netdev *netdev, const struct gid *source,
                           const struct gid *destination)
{
    struct route route;

    int error = netdev_route_through(source, netdev, destination, &route);
    if (error)
        return error;
    *search = (struct neighbour_search){.source = *source,
                                        .destination = *destination,
                                        .next_hop = route.has_gateway ? route.gateway : *destination,
                                        .interface = netdev->index,
                                        .found = route.local || !netdev->has_neighbours};
    if (!neighbour_search_poll(search))
        solicit(search);
    return 0;
}

bool neighbour_search_poll(struct neighbour_search *search)
{
    search->found = search->found || !netdev_lacks_neighbour(search->interface, &search->next_hop);
    return search->found;
}

bool neighbour_search_wait(struct neighbour_search *search, uint64_t timeout)
{
    uint64_t deadline = clock_now() + timeout;

    while (!neighbour_search_poll(search) && clock_now() < deadline)
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = NEIGHBOUR_POLL_INTERVAL}, NULL);
    return search->found;
}
