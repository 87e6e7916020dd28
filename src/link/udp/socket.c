/* The sockets of local addresses and multicast groups. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/udp.h>

#include "link/udp/udp.h"
#include "os/datagram.h"
#include "os/descriptor.h"
#include "os/netdev.h"
#include "os/settings.h"
#include "os/sys.h"

enum { WANTED_BUFFER = 4 << 20 };

struct udp_socket *udp_find(struct udp_link *udp, const struct gid *address)
{
    for (unsigned i = 0, count = udp_socket_count(udp); i < count; i++)
        if (gid_equal(&udp->sockets[i].address, address))
            return &udp->sockets[i];
    return NULL;
}

static bool set_option(int fd, int level, int name, int value)
{
    return syscall(SYS_setsockopt, fd, level, name, &value, sizeof value) == 0;
}

/* Returns the size as the kernel accounts it, which is twice what it grants. */
static uint32_t size_buffer(int fd, int name)
{
    int size = 0;

    set_option(fd, SOL_SOCKET, name, settings()->receive_buffer ? (int)settings()->receive_buffer : WANTED_BUFFER);
    syscall(SYS_getsockopt, fd, SOL_SOCKET, name, &size, &(socklen_t){sizeof size});
    return (uint32_t)MAX(size, MAX_MTU);
}

/* gVisor lets any option be set, but not read. */
static bool can_segment(int fd)
{
    return set_option(fd, SOL_UDP, UDP_SEGMENT, 0) &&
           syscall(SYS_getsockopt, fd, SOL_UDP, UDP_SEGMENT, &(int){0}, &(socklen_t){sizeof(int)}) == 0;
}

/* An adapter hears only its own interface. The slot's last owner may have left the option on. */
static bool wants_arrival_interface(const struct udp_socket *socket)
{
    return settings()->adapter != ADAPTER_NONE && settings()->link == LINK_ROCE && socket->receives &&
           !gid_is_multicast(&socket->address);
}

/* Only don't-fragment is vital: it fixes the IP ID, which the ICRC covers. */
static bool configure(struct udp_socket *socket)
{
    int fd = socket->fd;

    socket->buffer_size = size_buffer(fd, SO_RCVBUF);
    socket->send_buffer.size = size_buffer(fd, SO_SNDBUF);
    socket->receives = gid_is_multicast(&socket->address) || fabric_socket_is_steered(fd);
    socket->has_gso = can_segment(fd);
    socket->has_gro = socket->receives && set_option(fd, SOL_UDP, UDP_GRO, 1);

    if (gid_is_ipv4(&socket->address)) {
        struct ip_mreqn interface = {.imr_ifindex = (int)socket->scope};
        syscall(SYS_setsockopt, fd, IPPROTO_IP, IP_MULTICAST_IF, &interface, sizeof interface);
        set_option(fd, IPPROTO_IP, IP_MULTICAST_ALL, 0);
        set_option(fd, IPPROTO_IP, IP_RECVTOS, 1);
        set_option(fd, IPPROTO_IP, IP_RECVTTL, 1);
        set_option(fd, IPPROTO_IP, IP_PKTINFO, wants_arrival_interface(socket));
        return set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    }
    set_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_IF, (int)socket->scope);
    set_option(fd, IPPROTO_IPV6, IPV6_RECVTCLASS, 1);
    set_option(fd, IPPROTO_IPV6, IPV6_RECVHOPLIMIT, 1);
    set_option(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, wants_arrival_interface(socket));
    set_option(fd, SOL_UDP, UDP_NO_CHECK6_RX, 1); /* rxe sends no checksum */
    return set_option(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
}

/* Without it packets still leave, though perhaps by another interface. */
static void open_interface_sender(struct udp_socket *socket)
{
    const struct gid *address = &socket->address;

    if (gid_is_ipv4(address) || gid_is_multicast(address) || gid_is_link_local(address) || gid_is_loopback(address))
        return;
    int fd = datagram_open_ipv6_sender(socket->scope, settings()->port);
    if (fd < 0)
        return;
    size_buffer(fd, SO_SNDBUF);
    if (socket->interface_fd < 0) {
        socket->interface_fd = fd;
        return;
    }
    /* A sender may be using the old number, so that must not become free. */
    syscall(SYS_dup3, fd, socket->interface_fd, O_CLOEXEC);
    descriptor_close(fd);
}

static struct udp_socket *free_entry(struct udp_link *udp, bool for_group)
{
    for (unsigned i = 0; for_group && i < udp->socket_count; i++)
        if (udp->sockets[i].fd < 0 && gid_is_multicast(&udp->sockets[i].address))
            return &udp->sockets[i];
    return udp->socket_count < LINK_MAX_ADDRESSES ? &udp->sockets[udp->socket_count] : NULL;
}

static int install(struct udp_link *udp, struct udp_socket *entry, int fd, struct port *port, const struct gid *address,
                   unsigned scope)
{
    *entry = (struct udp_socket){
        .channel = {&udp->link}, .fd = fd, .interface_fd = -1, .address = *address, .port = port, .scope = scope};
    if (!configure(entry)) {
        entry->fd = -1;
        return errno;
    }
    open_interface_sender(entry);
    if (entry == &udp->sockets[udp->socket_count])
        atomic_store_explicit(&udp->socket_count, udp->socket_count + 1, memory_order_release);
    return 0;
}

/* Points an entry at another interface. `fd` may be the one that it has, or a negative errno. */
static int move(struct udp_socket *entry, int fd, unsigned scope)
{
    if (fd < 0)
        return -fd;
    if (!configure(&(struct udp_socket){.fd = fd, .address = entry->address, .scope = scope}))
        return errno;
    entry->scope = scope;
    entry->fd = fd;
    open_interface_sender(entry);
    return 0;
}

int udp_add_address(struct link *link, struct port *port, const struct gid *address, unsigned scope)
{
    struct udp_link *udp = udp_of(link);
    struct udp_socket *known = udp_find(udp, address);
    if (known && known->fd >= 0 && known->port == port && known->scope != scope)
        return move(known, fabric_socket(address, scope), scope);
    if (known)
        return 0;
    struct udp_socket *entry = free_entry(udp, false);
    int fd = entry ? fabric_socket(address, scope) : -ENOMEM;
    return fd < 0 ? -fd : install(udp, entry, fd, port, address, scope);
}

/* Returns a socket or a negative errno. */
static int open_member(const struct gid *group, unsigned scope)
{
    struct sockaddr_storage address;
    struct group_req membership = {.gr_interface = scope};
    socklen_t size = gid_to_sockaddr(&address, group, settings()->port, scope);
    gid_to_sockaddr(&membership.gr_group, group, 0, 0);

    int fd = descriptor_adopt(sys_socket(address.ss_family, SOCK_DGRAM | SOCK_NONBLOCK, 0));
    if (fd >= 0 && set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) && syscall(SYS_bind, fd, &address, size) == 0 &&
        syscall(SYS_setsockopt, fd, gid_is_ipv4(group) ? IPPROTO_IP : IPPROTO_IPV6, MCAST_JOIN_GROUP, &membership,
                sizeof membership) == 0)
        return fd;
    descriptor_close(fd);
    return -errno;
}

int udp_join_group(struct link *link, struct port *port, const struct gid *group, unsigned scope)
{
    struct udp_link *udp = udp_of(link);
    struct udp_socket *entry = free_entry(udp, true);
    int fd = entry ? open_member(group, scope) : -ENOMEM;
    int error = fd < 0 ? -fd : install(udp, entry, fd, port, group, scope);
    if (error)
        descriptor_close(fd);
    return error;
}

void udp_move_groups(struct link *link, struct port *port, unsigned scope)
{
    struct udp_link *udp = udp_of(link);

    for (struct udp_socket *socket = udp->sockets; socket < udp->sockets + udp->socket_count; socket++) {
        if (socket->fd < 0 || socket->port != port || socket->scope == scope || !gid_is_multicast(&socket->address))
            continue;
        int old = socket->fd, fresh = open_member(&socket->address, scope);
        descriptor_close(move(socket, fresh, scope) ? fresh : old);
    }
}

void udp_leave_group(struct link *link, struct port *port, const struct gid *group)
{
    struct udp_link *udp = udp_of(link);

    for (struct udp_socket *socket = udp->sockets; socket < udp->sockets + udp->socket_count; socket++) {
        if (socket->fd >= 0 && socket->port == port && gid_equal(&socket->address, group)) {
            descriptor_close(socket->fd);
            socket->fd = -1;
        }
    }
}
