#include "broker/group.h"

#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#include "broker/fd_store.h"
#include "broker/router.h"
#include "broker/steering.h"
#include "fabric/trust.h"
#include "os/clock.h"
#include "os/datagram.h"
#include "os/descriptor.h"
#include "os/netdev.h"
#include "os/settings.h"
#include "os/sys.h"

enum { READ_BUDGET = 64, OWN_BUFFER = 2 << 20, MAX_QUEUED_DATAGRAMS = 1 << 14, ASSUMED_HOP_LIMIT = 64 };

static struct list groups;

static int set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value);
}

static int open_socket(const struct scoped_address *address, bool shared)
{
    struct sockaddr_storage name;
    socklen_t size = gid_to_sockaddr(&name, &address->gid, settings()->port, address->scope);
    int fd = sys_socket(name.ss_family, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    /* The address may still be tentative, or have just gone. */
    set_option(fd, IPPROTO_IP, IP_FREEBIND, 1);
    set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    set_option(fd, IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);
    if (set_option(fd, SOL_SOCKET, SO_REUSEPORT, shared) == 0 && bind(fd, (struct sockaddr *)&name, size) == 0)
        return fd;
    descriptor_close(fd);
    return -1;
}

static int append_member(int store, const struct scoped_address *address)
{
    int member = open_socket(address, true);
    int error = member < 0 ? errno : fd_store_append(store, member);
    descriptor_close(member);
    return error;
}

static int steer(const struct group *group)
{
    return group->steered ? steering_attach(group->own_socket.fd, fd_store_count(group->store)) : 0;
}

static int grow(int store, const struct scoped_address *address, uint8_t slot)
{
    int error = 0;
    for (unsigned count = fd_store_count(store); count <= slot && !error; count++)
        error = append_member(store, address);
    return error;
}

static int copy_member(const struct group *group, uint8_t slot)
{
    return group->steered ? fd_store_copy(group->store, slot) : descriptor_adopt(dup(group->store));
}

/* Returns a store with member 0 in it, or without steering that socket itself; or -1 with errno. */
static int create_store(const struct scoped_address *address)
{
    if (gid_is_wildcard(&address->gid) || gid_is_multicast(&address->gid)) {
        errno = EINVAL;
        return -1;
    }
    /* A shared socket would quietly join another program's group. One that is not shared is refused. */
    int probe = open_socket(address, false);
    if (probe < 0)
        return -1;
    int error = steering_check();
    if (error == EOPNOTSUPP)
        return probe;
    descriptor_close(probe);

    int store = error ? -1 : fd_store_create();
    if (!error)
        error = store < 0 ? errno : append_member(store, address);
    /* Only the user who made a group can add to it, and the next broker may be another user's. */
    if (!error && trust_group() != NO_GROUP)
        grow(store, address, LAST_SLOT);
    if (!error)
        return store;
    descriptor_close(store);
    errno = error;
    return -1;
}

/* This socket never asks for UDP_GRO, so the kernel splits batches for it. */
static void read_own_socket(const struct group *group, unsigned budget)
{
    struct broker_datagram datagram = {.destination = group->address.gid, .hop_limit = ASSUMED_HOP_LIMIT};

    for (unsigned i = 0; i < budget; i++) {
        struct sockaddr_storage sender;
        ssize_t size = recvfrom(group->own_socket.fd, datagram.frame, sizeof datagram.frame, MSG_TRUNC | MSG_DONTWAIT,
                                (struct sockaddr *)&sender, &(socklen_t){sizeof sender});
        if (size < 0)
            return;
        datagram.udp = (struct udp_fields){.source_port = gid_from_sockaddr(&datagram.source, (void *)&sender),
                                           .destination_port = settings()->port};
        if (size <= MAX_FRAME_SIZE)
            router_route(&datagram, (size_t)size);
    }
}

static void own_socket_ready(struct watch *watch)
{
    read_own_socket(CONTAINER_OF(watch, struct group, own_socket), READ_BUDGET);
}

void groups_pass_on(void)
{
    LIST_EACH (struct group, group, &groups, node)
        if (!group->steered)
            read_own_socket(group, MAX_QUEUED_DATAGRAMS);
}

static void close_group(struct group *group)
{
    list_remove(&groups, &group->node);
    watch_close(&group->own_socket);
    descriptor_close(group->store);
    free(group);
}

static struct group *open_group(const struct scoped_address *address, int store)
{
    struct group *group = store < 0 ? NULL : calloc(1, sizeof *group);
    if (!group) {
        descriptor_close(store);
        return NULL;
    }
    group->address = *address;
    group->store = store;
    group->steered = is_fd_store(store);
    group->own_socket = (struct watch){copy_member(group, 0), own_socket_ready};
    int error = group->own_socket.fd < 0 ? errno : steer(group);
    if (!error)
        error = watch_add(&group->own_socket);
    if (error) {
        close_group(group);
        errno = error;
        return NULL;
    }
    set_option(group->own_socket.fd, SOL_SOCKET, SO_RCVBUF, OWN_BUFFER);
    list_append(&groups, &group->node);
    return group;
}

static bool has_lost_interface(const struct group *group)
{
    struct ifreq request = {.ifr_ifindex = (int)group->address.scope};
    return ioctl(group->own_socket.fd, SIOCGIFNAME, &request) < 0 && errno == ENODEV;
}

/* A link-local address has a group for each interface that it was used on. */
struct group *group_find(const struct gid *address)
{
    struct group *found = NULL;
    LIST_EACH (struct group, group, &groups, node)
        if (gid_equal(&group->address.gid, address) && (!found || has_lost_interface(found)))
            found = group;
    return found;
}

static struct group *find_or_open(const struct scoped_address *address, int store)
{
    LIST_EACH (struct group, group, &groups, node) {
        if (scoped_address_equal(&group->address, address)) {
            descriptor_close(store);
            return group;
        }
    }
    return open_group(address, store >= 0 ? store : create_store(address));
}

struct group *group_join(const struct scoped_address *address, uint8_t slot, int store)
{
    struct group *group = find_or_open(address, store);
    if (group && !group->used_by[slot]) {
        group->used_by[slot] = true;
        group->user_count++;
    }
    return group;
}

int group_socket(struct group *group, uint8_t slot)
{
    int error = group->steered ? grow(group->store, &group->address, slot) : 0;
    if (!error)
        error = steer(group);
    errno = error;
    return error ? -1 : copy_member(group, slot);
}

/* As a device does, the broker sends through its address's own interface if that has a route. 0 if it has none. */
static unsigned own_interface_to(const struct group *group, const struct gid *destination)
{
    unsigned interface = group->address.scope;
    struct route route;

    if (group_find(destination) || netdev_find_address(&group->address.gid, &interface) ||
        netdev_route_from(&group->address.gid, interface, destination, &route))
        return 0;
    return !route.local && route.index == interface ? interface : 0;
}

void group_send(const struct group *group, const struct gid *destination, uint8_t *frame, size_t size)
{
    struct sockaddr_storage name;
    _Alignas(struct cmsghdr) char control[DATAGRAM_INTERFACE_SPACE];
    struct msghdr message = {.msg_name = &name,
                             .msg_namelen = gid_to_sockaddr(&name, destination, settings()->port, group->address.scope),
                             .msg_iov = &(struct iovec){frame, size},
                             .msg_iovlen = 1,
                             .msg_control = control};
    unsigned interface = own_interface_to(group, destination);
    int sender = interface && !gid_is_ipv4(destination) ? datagram_open_ipv6_sender(interface, settings()->port) : -1;

    if (interface)
        datagram_choose_interface(&message, &group->address.gid, interface);
    sendmsg(sender >= 0 ? sender : group->own_socket.fd, &message, MSG_DONTWAIT);
    descriptor_close(sender);
}

void groups_forget(uint8_t slot)
{
    LIST_EACH (struct group, group, &groups, node) {
        if (!group->used_by[slot])
            continue;
        group->used_by[slot] = false;
        group->user_count--;
        group->unused_since = clock_now();
    }
}

uint64_t groups_close_unused(uint64_t now, uint64_t linger)
{
    uint64_t deadline = NEVER;
    LIST_EACH (struct group, group, &groups, node) {
        if (group->user_count)
            continue;
        if (now >= group->unused_since + linger)
            close_group(group);
        else
            deadline = MIN(deadline, group->unused_since + linger);
    }
    return deadline;
}
