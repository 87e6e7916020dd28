/* Speaks netlink through direct system calls: libc's getifaddrs and socket are hooked, by us and by librspreload. */
#include "os/netdev.h"

#include <errno.h>
#include <linux/if.h>
#include <linux/neighbour.h>
#include <linux/rtnetlink.h>
#include <netinet/in.h>

#include "base/bytes.h"
#include "base/util.h"
#include "os/descriptor.h"
#include "os/sys.h"

struct request {
    struct nlmsghdr header;
    union {
        struct ifinfomsg link;
        struct ifaddrmsg address;
        struct rtmsg route;
        struct ndmsg neighbour;
    };
    char room_for_attributes[64];
};

typedef void reply_reader(struct nlmsghdr *reply, void *result);

static void add_attribute(struct request *request, unsigned short type, const void *value, size_t size)
{
    char *end = (char *)request + request->header.nlmsg_len;
    memcpy(end, &(struct rtattr){.rta_len = (unsigned short)RTA_LENGTH(size), .rta_type = type}, sizeof(struct rtattr));
    memcpy(end + RTA_LENGTH(0), value, size);
    request->header.nlmsg_len += (uint32_t)RTA_SPACE(size);
}

static struct rtattr *find_attribute(struct rtattr *attribute, int left, unsigned short type)
{
    for (; RTA_OK(attribute, left); attribute = RTA_NEXT(attribute, left))
        if (attribute->rta_type == type)
            return attribute;
    return NULL;
}

/* Among those that follow the reply's fixed part. */
static struct rtattr *find_in_reply(struct nlmsghdr *reply, size_t fixed_size, unsigned short type)
{
    return find_attribute((void *)((char *)reply + NLMSG_SPACE(fixed_size)), (int)NLMSG_PAYLOAD(reply, fixed_size),
                          type);
}

/* False if the attribute is NULL or not of exactly this size. */
static bool copy_attribute(const struct rtattr *attribute, void *value, size_t size)
{
    if (!attribute || RTA_PAYLOAD(attribute) != size)
        return false;
    memcpy(value, RTA_DATA(attribute), size);
    return true;
}

static bool get_attribute(struct nlmsghdr *reply, size_t fixed_size, unsigned short type, void *value, size_t size)
{
    return copy_attribute(find_in_reply(reply, fixed_size, type), value, size);
}

static bool get_address(struct nlmsghdr *reply, size_t fixed_size, unsigned short type, struct gid *gid)
{
    uint8_t ipv4[4];
    if (!get_attribute(reply, fixed_size, type, ipv4, sizeof ipv4))
        return get_attribute(reply, fixed_size, type, gid, sizeof *gid);
    *gid = gid_from_ipv4(ipv4);
    return true;
}

static int read_replies(int fd, reply_reader *reader, void *result)
{
    union {
        struct nlmsghdr first;
        char space[8192]; /* the size that netlink(7) asks for */
    } buffer;
    for (;;) {
        struct msghdr message = {.msg_iov = &(struct iovec){&buffer, sizeof buffer}, .msg_iovlen = 1};
        ssize_t left = sys_recvmsg(fd, &message, 0);
        if (left < 0 && errno != EINTR)
            return errno;
        if (message.msg_flags & MSG_TRUNC)
            return EMSGSIZE;
        for (struct nlmsghdr *reply = &buffer.first; NLMSG_OK(reply, left); reply = NLMSG_NEXT(reply, left)) {
            if (reply->nlmsg_type == NLMSG_DONE)
                return 0;
            if (reply->nlmsg_type == NLMSG_ERROR)
                return -((struct nlmsgerr *)NLMSG_DATA(reply))->error;
            reader(reply, result);
            if (!(reply->nlmsg_flags & NLM_F_MULTI))
                return 0;
        }
    }
}

static int ask_kernel(struct request *request, reply_reader *reader, void *result)
{
    int fd = sys_socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    if (fd < 0)
        return errno;
    request->header.nlmsg_flags |= NLM_F_REQUEST;
    struct msghdr message = {.msg_iov = &(struct iovec){request, request->header.nlmsg_len}, .msg_iovlen = 1};
    int error = sys_sendmsg(fd, &message, 0) < 0 ? errno : read_replies(fd, reader, result);
    sys_close(fd);
    return error;
}

static void read_link(struct nlmsghdr *reply, void *result)
{
    struct netdev *netdev = result;
    const struct ifinfomsg *link = NLMSG_DATA(reply);
    netdev->index = (unsigned)link->ifi_index;
    /* IFF_RUNNING alone can lag a second behind the carrier. */
    netdev->up = (link->ifi_flags & IFF_UP) && (link->ifi_flags & (IFF_LOWER_UP | IFF_RUNNING));
    netdev->loopback = link->ifi_flags & IFF_LOOPBACK;
    netdev->has_neighbours = !(link->ifi_flags & (IFF_LOOPBACK | IFF_NOARP | IFF_POINTOPOINT));
    struct rtattr *name = find_in_reply(reply, sizeof *link, IFLA_IFNAME);
    if (name)
        memcpy(netdev->name, RTA_DATA(name), MIN(RTA_PAYLOAD(name), sizeof netdev->name - 1));
    get_attribute(reply, sizeof *link, IFLA_MTU, &netdev->mtu, sizeof netdev->mtu);
    get_attribute(reply, sizeof *link, IFLA_ADDRESS, netdev->mac, sizeof netdev->mac);
}

void netdev_add_address(struct netdev *netdev, const struct gid *gid, uint8_t prefix_length)
{
    if (netdev->gid_count && gid_is_link_local(gid) != gid_is_link_local(&netdev->gids[0])) {
        if (gid_is_link_local(gid))
            return;
        netdev->gid_count = 0;
    }
    if (netdev->gid_count == MAX_GIDS)
        return;
    /* Linux lists IPv4 addresses first, but gVisor has no fixed order. */
    unsigned at = netdev->gid_count++;
    for (; at > 0 && gid_is_ipv4(gid) && !gid_is_ipv4(&netdev->gids[at - 1]); at--) {
        netdev->gids[at] = netdev->gids[at - 1];
        netdev->prefix_lengths[at] = netdev->prefix_lengths[at - 1];
    }
    netdev->gids[at] = *gid;
    netdev->prefix_lengths[at] = prefix_length;
}

/* False unless the reply describes an IP address that can be bound. */
static bool get_own_address(struct nlmsghdr *reply, struct gid *gid)
{
    const struct ifaddrmsg *address = NLMSG_DATA(reply);
    if (address->ifa_family != AF_INET && address->ifa_family != AF_INET6)
        return false;
    if (address->ifa_flags & (IFA_F_TENTATIVE | IFA_F_DADFAILED))
        return false;
    /* On a point-to-point link IFA_ADDRESS is the other end's. */
    return get_address(reply, sizeof *address, IFA_LOCAL, gid) || get_address(reply, sizeof *address, IFA_ADDRESS, gid);
}

static void read_address(struct nlmsghdr *reply, void *result)
{
    struct netdev *netdev = result;
    const struct ifaddrmsg *address = NLMSG_DATA(reply);
    struct gid gid;
    if (address->ifa_index == netdev->index && get_own_address(reply, &gid))
        netdev_add_address(netdev, &gid, address->ifa_prefixlen);
}

static int list_addresses(reply_reader *reader, void *result)
{
    struct request request = {.header = {.nlmsg_len = NLMSG_SPACE(sizeof request.address),
                                         .nlmsg_type = RTM_GETADDR,
                                         .nlmsg_flags = NLM_F_DUMP}};
    return ask_kernel(&request, reader, result);
}

struct address_search {
    const struct gid *gid;
    unsigned interface;
    bool found;
};

static void match_address(struct nlmsghdr *reply, void *result)
{
    struct address_search *search = result;
    const struct ifaddrmsg *address = NLMSG_DATA(reply);
    struct gid gid;
    if (search->interface && address->ifa_index != search->interface)
        return;
    if (get_own_address(reply, &gid) && gid_equal(&gid, search->gid)) {
        search->interface = address->ifa_index;
        search->found = true;
    }
}

int netdev_find_address(const struct gid *address, unsigned *interface)
{
    struct address_search search = {.gid = address, .interface = *interface};
    int error = list_addresses(match_address, &search);
    *interface = search.interface;
    if (error)
        return error;
    return search.found ? 0 : EADDRNOTAVAIL;
}

static int query(struct request *link, struct netdev *netdev)
{
    struct netdev found = {0};

    int error = ask_kernel(link, read_link, &found) ?: list_addresses(read_address, &found);
    if (!error)
        *netdev = found;
    return error;
}

int netdev_query_index(unsigned index, struct netdev *netdev)
{
    struct request link = {.header = {.nlmsg_len = NLMSG_SPACE(sizeof link.link), .nlmsg_type = RTM_GETLINK},
                           .link.ifi_index = (int)index};
    return query(&link, netdev);
}

int netdev_query(const char *name, struct netdev *netdev)
{
    size_t size = strlen(name) + 1;
    if (size > IF_NAMESIZE)
        return ENODEV;

    struct request link = {.header = {.nlmsg_len = NLMSG_SPACE(sizeof link.link), .nlmsg_type = RTM_GETLINK}};
    add_attribute(&link, IFLA_IFNAME, name, size);
    int error = query(&link, netdev);
    /* The kernel may know it by another name first. */
    if (!error)
        memcpy(netdev->name, name, size);
    return error;
}

/* Zero unless the first address is IPv4. */
static uint32_t host_mask(const struct netdev *netdev)
{
    if (!netdev->gid_count || !gid_is_ipv4(&netdev->gids[0]) || netdev->prefix_lengths[0] >= 32)
        return 0;
    return UINT32_MAX >> netdev->prefix_lengths[0];
}

uint16_t netdev_lid(const struct netdev *netdev, const struct gid *gid)
{
    uint32_t mask = host_mask(netdev), address = get_be32(gid->raw + 12);
    if (!gid_is_ipv4(gid) || ((address ^ get_be32(netdev->gids[0].raw + 12)) & ~mask))
        return 0;
    return (address & mask) <= LID_MAX_UNICAST ? (uint16_t)(address & mask) : 0;
}

bool netdev_gid_of_lid(const struct netdev *netdev, uint16_t lid, struct gid *gid)
{
    uint32_t mask = host_mask(netdev);
    if (lid == 0 || lid > MIN(mask, LID_MAX_UNICAST))
        return false;
    *gid = netdev->gids[0];
    put_be32(gid->raw + 12, (get_be32(gid->raw + 12) & ~mask) | lid);
    return true;
}

int netdev_monitor(void)
{
    int fd = descriptor_adopt(sys_socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_ROUTE));
    struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
                                 .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    if (fd >= 0 && syscall(SYS_bind, fd, &groups, sizeof groups) == 0)
        return fd;
    descriptor_close(fd);
    return -1;
}

/* That of an IPv4 route, as BGP without addresses installs. */
static bool get_ipv6_gateway(struct nlmsghdr *reply, struct gid *gateway)
{
    uint8_t via[sizeof(struct rtvia) + sizeof *gateway];

    if (!get_attribute(reply, sizeof(struct rtmsg), RTA_VIA, via, sizeof via))
        return false;
    memcpy(gateway, via + sizeof(struct rtvia), sizeof *gateway);
    return true;
}

static void read_route(struct nlmsghdr *reply, void *result)
{
    struct route *route = result;
    const struct rtmsg *entry = NLMSG_DATA(reply);
    route->local = entry->rtm_type == RTN_LOCAL;
    get_attribute(reply, sizeof *entry, RTA_OIF, &route->index, sizeof route->index);
    get_address(reply, sizeof *entry, RTA_PREFSRC, &route->source);
    route->has_gateway =
        get_address(reply, sizeof *entry, RTA_GATEWAY, &route->gateway) || get_ipv6_gateway(reply, &route->gateway);

    struct rtattr *metrics = find_in_reply(reply, sizeof *entry, RTA_METRICS);
    if (metrics)
        copy_attribute(find_attribute(RTA_DATA(metrics), (int)RTA_PAYLOAD(metrics), RTAX_HOPLIMIT), &route->hop_limit,
                       sizeof route->hop_limit);
}

static bool needs_scope(const struct gid *gid)
{
    bool link_multicast = gid->raw[0] == 0xff && (gid->raw[1] & 0xf) <= 2;
    return link_multicast || gid_is_link_local(gid);
}

/* Returns the address's length in bits. */
static uint8_t add_address(struct request *request, unsigned short type, const struct gid *gid)
{
    size_t size = gid_is_ipv4(gid) ? 4 : sizeof *gid;
    add_attribute(request, type, gid->raw + sizeof *gid - size, size);
    return (uint8_t)(size * 8);
}

/* `source` may be NULL, and `interface` 0. */
static int look_up(const struct gid *source, const struct gid *destination, unsigned interface, unsigned flags,
                   struct route *route)
{
    struct request request = {.header = {.nlmsg_len = NLMSG_SPACE(sizeof request.route), .nlmsg_type = RTM_GETROUTE}};
    request.route.rtm_family = gid_is_ipv4(destination) ? AF_INET : AF_INET6;
    request.route.rtm_flags = flags;
    request.route.rtm_dst_len = add_address(&request, RTA_DST, destination);
    if (source)
        request.route.rtm_src_len = add_address(&request, RTA_SRC, source);
    if (interface)
        add_attribute(&request, RTA_OIF, &interface, sizeof interface);
    *route = (struct route){0};
    return ask_kernel(&request, read_route, route);
}

int netdev_route(const struct gid *destination, unsigned scope, struct route *route)
{
    unsigned interface = needs_scope(destination) ? scope : 0;
    int error = look_up(NULL, destination, interface, 0, route);

    /* Linux names a source for every route. gVisor does not, and has no routes of the local kind. */
    if ((!error && !gid_equal(&route->source, &(struct gid){0})) || netdev_find_address(destination, &interface))
        return error;
    *route = (struct route){.source = *destination, .index = interface, .local = true};
    return 0;
}

static bool has_route_through(unsigned interface, const struct gid *source, const struct gid *destination,
                              struct route *route)
{
    /* Given an interface, IPv4 takes any destination to be on its link, unless asked for the table's own entry. */
    if (gid_is_ipv4(destination) && look_up(source, destination, interface, RTM_F_FIB_MATCH, route))
        return false;
    /* IPv6 keeps to the interface only if it is given no source. */
    return look_up(gid_is_ipv4(destination) ? source : NULL, destination, interface, 0, route) == 0 &&
           route->index == interface;
}

int netdev_route_from(const struct gid *source, unsigned interface, const struct gid *destination, struct route *route)
{
    struct route own;

    int error = look_up(source, destination, needs_scope(destination) ? interface : 0, 0, route);
    if (!error && (route->local || route->index == interface))
        return 0;
    if (!has_route_through(interface, source, destination, &own))
        return error;
    *route = own;
    return 0;
}

int netdev_route_through(const struct gid *source, const struct netdev *netdev, const struct gid *destination,
                         struct route *route)
{
    if (!netdev->up)
        return ENETUNREACH;
    if ((netdev->loopback && gid_is_loopback(destination)) ||
        netdev_find_address(destination, &(unsigned){netdev->index}) == 0) {
        *route = (struct route){.source = *source, .index = netdev->index, .local = true};
        return 0;
    }
    if (netdev->loopback)
        return ENODEV;
    int error = look_up(gid_is_ipv4(destination) ? source : NULL, destination, netdev->index, 0, route);
    if (error)
        return error;
    return route->index == netdev->index ? 0 : ENETUNREACH;
}

static void read_neighbour(struct nlmsghdr *reply, void *result)
{
    enum { VALID = NUD_PERMANENT | NUD_NOARP | NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE };
    const struct ndmsg *neighbour = NLMSG_DATA(reply);

    *(bool *)result = !(neighbour->ndm_state & VALID);
}

bool netdev_lacks_neighbour(unsigned interface, const struct gid *address)
{
    struct request request = {
        .header = {.nlmsg_len = NLMSG_SPACE(sizeof request.neighbour), .nlmsg_type = RTM_GETNEIGH},
        .neighbour = {.ndm_family = gid_is_ipv4(address) ? AF_INET : AF_INET6, .ndm_ifindex = (int)interface}};
    bool unresolved = false;

    add_address(&request, NDA_DST, address);
    return ask_kernel(&request, read_neighbour, &unresolved) == ENOENT || unresolved;
}

struct default_route {
    unsigned interface;
    uint32_t metric;
};

static void match_default_route(struct nlmsghdr *reply, void *result)
{
    struct default_route *best = result, found = {0};
    const struct rtmsg *entry = NLMSG_DATA(reply);
    struct rtattr *hops = find_in_reply(reply, sizeof *entry, RTA_MULTIPATH);

    if (entry->rtm_dst_len || entry->rtm_table != RT_TABLE_MAIN || entry->rtm_type != RTN_UNICAST)
        return;
    get_attribute(reply, sizeof *entry, RTA_PRIORITY, &found.metric, sizeof found.metric);
    get_attribute(reply, sizeof *entry, RTA_OIF, &found.interface, sizeof found.interface);
    if (hops && RTA_PAYLOAD(hops) >= sizeof(struct rtnexthop))
        found.interface = (unsigned)((struct rtnexthop *)RTA_DATA(hops))->rtnh_ifindex;
    if (found.interface && (!best->interface || found.metric < best->metric))
        *best = found;
}

int netdev_find_default(unsigned *interface)
{
    static const uint8_t families[] = {AF_INET, AF_INET6};
    struct default_route best = {0};
    int error = 0;

    for (size_t i = 0; i < ARRAY_SIZE(families) && !error && !best.interface; i++) {
        struct request request = {.header = {.nlmsg_len = NLMSG_SPACE(sizeof request.route),
                                             .nlmsg_type = RTM_GETROUTE,
                                             .nlmsg_flags = NLM_F_DUMP},
                                  .route.rtm_family = families[i]};
        error = ask_kernel(&request, match_default_route, &best);
    }
    *interface = best.interface;
    return error;
}

struct address_walk {
    unsigned after, next;
};

static void match_next_interface(struct nlmsghdr *reply, void *result)
{
    struct address_walk *walk = result;
    unsigned index = ((const struct ifaddrmsg *)NLMSG_DATA(reply))->ifa_index;
    struct gid gid;

    if (index > walk->after && (!walk->next || index < walk->next) && get_own_address(reply, &gid) &&
        !gid_is_link_local(&gid))
        walk->next = index;
}

int netdev_find_next(unsigned *interface)
{
    struct address_walk walk = {.after = *interface};

    int error = list_addresses(match_next_interface, &walk);
    *interface = walk.next;
    return error;
}

/* A socket reports the default: the namespace's for IPv4, and for IPv6 that of the interface it is connected by. */
uint8_t netdev_hop_limit(const struct route *route, const struct gid *destination)
{
    if (route->hop_limit)
        return (uint8_t)MIN(route->hop_limit, UINT8_MAX);

    struct sockaddr_storage address;
    socklen_t size = gid_to_sockaddr(&address, destination, ROCE_PORT, route->index);
    int fd = sys_socket(address.ss_family, SOCK_DGRAM, 0), limit = 0;
    if (fd < 0)
        return 0;
    if (address.ss_family == AF_INET) {
        syscall(SYS_getsockopt, fd, IPPROTO_IP, IP_TTL, &limit, &(socklen_t){sizeof limit});
    } else {
        if (!route->local)
            syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_BINDTOIFINDEX, &route->index, sizeof route->index);
        syscall(SYS_connect, fd, &address, size);
        syscall(SYS_getsockopt, fd, IPPROTO_IPV6, IPV6_UNICAST_HOPS, &limit, &(socklen_t){sizeof limit});
    }
    sys_close(fd);
    return (uint8_t)limit;
}

socklen_t gid_to_sockaddr(struct sockaddr_storage *out, const struct gid *gid, uint16_t port, unsigned scope)
{
    if (gid_is_ipv4(gid)) {
        struct sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_port = htons(port)};
        memcpy(&ipv4.sin_addr, gid->raw + 12, sizeof ipv4.sin_addr);
        memcpy(out, &ipv4, sizeof ipv4);
        return sizeof ipv4;
    }
    struct sockaddr_in6 ipv6 = {
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = needs_scope(gid) ? scope : 0};
    memcpy(&ipv6.sin6_addr, gid, sizeof *gid);
    memcpy(out, &ipv6, sizeof ipv6);
    return sizeof ipv6;
}

uint16_t gid_from_sockaddr(struct gid *gid, const struct sockaddr *address)
{
    struct sockaddr_in ipv4;
    memcpy(&ipv4, address, sizeof ipv4);
    if (ipv4.sin_family == AF_INET)
        *gid = gid_from_ipv4(&ipv4.sin_addr);
    else
        memcpy(gid, (const char *)address + offsetof(struct sockaddr_in6, sin6_addr), sizeof *gid);
    return ntohs(ipv4.sin_port); /* in the same place in both families */
}
