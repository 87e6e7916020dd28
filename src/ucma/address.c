#include "ucma/address.h"

#include <errno.h>
#include <stdio.h>

#include "diag/refuse.h"
#include "fabric/broker_message.h"
#include "fabric/fabric.h"
#include "fabric/local.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "ucma/channel.h"
#include "ucma/manager.h"
#include "ucma/neighbour.h"
#include "verbs/hotplug.h"
#include "verbs/profile.h"

enum { MAX_BACKLOG = 1024 };

size_t address_size(const union address *address)
{
    if (address->any.sa_family == AF_INET)
        return sizeof address->ipv4;
    return address->any.sa_family == AF_INET6 ? sizeof address->ipv6 : 0;
}

union address address_from_gid(const struct gid *gid, uint16_t port, const struct device *device)
{
    struct sockaddr_storage storage;
    union address address = {.ipv6 = {0}};
    size_t size = gid_to_sockaddr(&storage, gid, port, device->netdev.index);
    memcpy(&address, &storage, size);
    return address;
}

static unsigned scope_of(const union address *address)
{
    return address->any.sa_family == AF_INET6 ? address->ipv6.sin6_scope_id : 0;
}

/* All of 127.0.0.0/8 is this host, and Debian gives the host's own name 127.0.1.1. */
static struct gid gid_of(const union address *address)
{
    struct gid gid;
    gid_from_sockaddr(&gid, &address->any);
    if (gid_is_ipv4(&gid) && gid.raw[12] == IN_LOOPBACKNET && !device_with_gid(&gid, NULL))
        return gid_from_ipv4(&(uint32_t){htonl(INADDR_LOOPBACK)});
    return gid;
}

static const struct device *device_on(unsigned interface)
{
    for (unsigned i = 0; i < device_count(); i++)
        if (device_at(i)->netdev.index == interface)
            return device_at(i);
    return NULL;
}

static void explain_missing_device(enum log_level level, const char *action, const struct gid *address, unsigned index)
{
    static struct log_limit limit;
    char name[IF_NAMESIZE];

    if (!log_enabled(level) || !log_limit_allows(&limit))
        return;
    const struct device *device = device_on(index);
    if (device && !device_is_present(device))
        log_print(level, "cannot %s %s: %s has been removed by `uroce fault`", action, gid_text(address).text,
                  device->ibv.name);
    else if (device)
        log_print(level, "cannot %s %s: the device of %s has no GID for it%s", action, gid_text(address).text,
                  if_indextoname(index, name) ?: "its interface",
                  gid_is_link_local(address)
                      ? ", since an interface with other addresses gets no link-local one; use another address"
                      : "");
    else
        log_print(level, "cannot %s %s: no device has its interface; add --netdev %s", action, gid_text(address).text,
                  if_indextoname(index, name) ?: "NAME");
}

/* The kernel routes every local address through the loopback interface, so the owner must be looked for. */
static unsigned interface_with(const struct gid *address)
{
    unsigned index = 0;

    netdev_find_address(address, &index);
    return index;
}

static int refuse_address(const union address *address, const struct gid *gid)
{
    /* libfabric tries port 0 on every interface, to learn which have a device. */
    enum log_level level = address->ipv4.sin_port ? LOG_WARN : LOG_INFO;
    struct route route;

    if (netdev_route(gid, scope_of(address), &route) || !route.local) {
        log_print(level, "cannot bind %s: it is not an address of this host's, which --netdev would need",
                  gid_text(gid).text);
        return EADDRNOTAVAIL;
    }
    explain_missing_device(level, "bind", gid, log_enabled(level) ? interface_with(gid) : 0);
    return ENODEV;
}

static int claim_port(struct cm_id *id, struct cm_binding binding)
{
    struct broker_message message = {.request = BROKER_BIND, .binding = binding};
    int error = fabric_call(&message);
    if (!error)
        id->binding = message.binding;
    else if (error == ETIMEDOUT && !id->binding.port)
        fabric_send(&(struct broker_message){.request = BROKER_UNBIND, .binding = binding});
    return error;
}

static uint32_t sharing_flags(const struct cm_id *id, const union address *address)
{
    bool one_family = id->has_one_family ? id->one_family : address->any.sa_family == AF_INET;
    return (id->reuse_address ? BINDING_REUSE : 0) | (one_family ? BINDING_ONE_FAMILY : 0);
}

int address_bind(struct cm_id *id, const union address *address)
{
    if (!address_size(address))
        return EAFNOSUPPORT;
    if (id->state != ID_IDLE)
        return EINVAL;
    struct cm_binding binding = {
        .handle = id->handle, .space = id->space, .port = ntohs(address->ipv4.sin_port), .address = gid_of(address)};
    struct device *device = device_with_gid(&binding.address, NULL);
    /* Linux binds a loopback address without choosing a device, and libfabric starts every search that way. */
    if (!device && !gid_is_wildcard(&binding.address) && !gid_is_loopback(&binding.address))
        return refuse_address(address, &binding.address);

    binding.flags = sharing_flags(id, address);
    int error = device_count() ? manager_start(device ?: device_at(0)) : ENODEV;
    if (!error)
        error = claim_port(id, binding);
    if (error)
        return error;
    id->source = *address;
    id->source.ipv4.sin_port = htons(id->binding.port);
    id->source_gid = binding.address;
    id->device = device;
    id->state = ID_BOUND;
    return 0;
}

void address_unbind(struct cm_id *id)
{
    neighbour_cancel(id);
    if (!id->binding.port)
        return;
    descriptor_close(id->listener_name);
    fabric_send(&(struct broker_message){.request = BROKER_UNBIND, .binding = id->binding});
    /* Another process may be told at once that the port is free. An outgoing connection's is of no interest. */
    if (id->state == ID_LISTENING || id->state == ID_BOUND || id->binding.port < FIRST_EPHEMERAL_PORT) {
        id->binding.port = 0;
        fabric_call(&(struct broker_message){.request = BROKER_SYNC});
    }
}

void address_restore(struct cm_id *id)
{
    if (id->binding.port)
        claim_port(id, id->binding);
}

/* The name tells a new broker of this listener. Listening works without it. */
static int hold_listener_name(const struct cm_id *id)
{
    char name[CLAIM_NAME_SIZE];
    snprintf(name, sizeof name, LISTENER_NAME_FORMAT, fabric_slot(), id->space, id->binding.port);
    return local_listen(settings()->port, name);
}

int address_listen(struct cm_id *id, uint32_t backlog)
{
    int error = id->state == ID_IDLE ? address_bind(id, &(union address){.ipv6.sin6_family = AF_INET}) : 0;
    if (!error && (id->state != ID_BOUND || neighbour_is_awaited(id)))
        error = EINVAL;
    if (!error && !id->device && gid_is_loopback(&id->source_gid)) {
        explain_missing_device(LOG_WARN, "listen on", &id->source_gid, interface_with(&id->source_gid));
        error = ENODEV;
    }
    for (unsigned i = 0; !error && !id->device && i < device_count(); i++)
        error = manager_start(device_at(i));
    if (error)
        return error;

    struct cm_binding binding = id->binding;
    binding.flags = sharing_flags(id, &id->source) | BINDING_LISTENING;
    error = claim_port(id, binding);
    if (error)
        return error;
    id->listener_name = hold_listener_name(id);
    id->backlog = backlog && backlog < MAX_BACKLOG ? backlog : MAX_BACKLOG;
    id->state = ID_LISTENING;
    log_print(LOG_INFO, "listening on RDMA port %u of %s", binding.port, gid_text(&binding.address).text);
    return 0;
}

/* For when the routing table does not decide: the device with this interface if there is one, or else the first. */
static int choose_any_source(struct gid *source, const struct gid *destination, unsigned interface)
{
    const struct gid *best = NULL;

    for (unsigned i = 0; i < device_count(); i++) {
        const struct device *device = device_at(i);
        int index = gid_table_find_family(&device->gids, destination);
        if (index >= 0 && device_is_present(device) && (!best || device->netdev.index == interface))
            best = gid_table_at(&device->gids, (unsigned)index);
    }
    if (best)
        *source = *best;
    return best ? 0 : ENODEV;
}

/* Under --adapter the search for the next hop finds the route, through the device's own interface. */
static bool needs_neighbour(const struct gid *destination)
{
    return profile_is_on() && settings()->link == LINK_ROCE && !gid_is_multicast(destination);
}

/* Finds the source if it is a wildcard, and the destination if that is one. */
static int find_route(struct gid *source, struct gid *destination, unsigned scope)
{
    bool has_source = !gid_is_wildcard(source);
    struct route route = {0};

    if (has_source && gid_is_ipv4(source) != gid_is_ipv4(destination))
        return EINVAL;
    if (gid_is_wildcard(destination)) {
        int error = has_source ? 0 : choose_any_source(source, destination, 0);
        *destination = *source;
        return error;
    }
    /* A rule may give the source a routing table of its own. */
    const struct device *device = has_source ? device_with_gid(source, NULL) : NULL;
    if (device &&
        (needs_neighbour(destination) || netdev_route_from(source, device->netdev.index, destination, &route) == 0))
        return 0;
    int error = netdev_route(destination, scope, &route);
    if (gid_is_multicast(destination))
        return has_source ? 0 : choose_any_source(source, destination, route.index);
    if (error || has_source)
        return error;

    const struct gid *own = route.local ? destination : &route.source;
    if (device_with_gid(own, NULL)) {
        *source = *own;
        return 0;
    }
    explain_missing_device(LOG_WARN, "reach", destination, route.local ? interface_with(own) : route.index);
    return ENODEV;
}

/* Keeps the family that the program chose, which may be IPv6 for an IPv4 address. */
static void set_ip(union address *address, const struct gid *gid, const struct device *device)
{
    if (address->any.sa_family == AF_INET) {
        memcpy(&address->ipv4.sin_addr, gid->raw + 12, sizeof address->ipv4.sin_addr);
        return;
    }
    memcpy(&address->ipv6.sin6_addr, gid, sizeof *gid);
    if (gid_is_link_local(gid))
        address->ipv6.sin6_scope_id = device->netdev.index;
}

/* The two ends of an ID's route, and the device at ours. */
struct ends {
    struct gid source, destination;
    struct device *device;
};

static int find_ends(const struct cm_id *id, struct ends *ends)
{
    *ends = (struct ends){.destination = gid_of(&id->destination)};
    if (id->device)
        ends->source = id->source_gid;
    int error = find_route(&ends->source, &ends->destination, scope_of(&id->destination) ?: scope_of(&id->source));
    if (error)
        return error;
    ends->device = device_with_gid(&ends->source, NULL);
    return ends->device ? manager_start(ends->device) : ENODEV;
}

static int announce(struct cm_id *id, const struct ends *ends, int error)
{
    if (error) {
        id->destination = (union address){.ipv6 = {0}};
        return event_post(id, EVENT_ADDR_ERROR, -error) ? 0 : ENOMEM;
    }
    struct gid given = gid_of(&id->destination);
    if (!id->device)
        set_ip(&id->source, &ends->source, ends->device);
    if (gid_is_wildcard(&given))
        set_ip(&id->destination, &ends->destination, ends->device);
    id->device = ends->device;
    id->source_gid = ends->source;
    id->destination_gid = ends->destination;
    id->state = ID_ADDRESS_RESOLVED;
    return event_post(id, EVENT_ADDR_RESOLVED, 0) ? 0 : ENOMEM;
}

static void finish_waiting(struct cm_id *id, int error)
{
    struct ends ends;
    announce(id, &ends, error ?: find_ends(id, &ends));
}

static int refuse_route(struct cm_id *id, const struct ends *ends, int error)
{
    id->destination = (union address){.ipv6 = {0}};
    return refuse(error, "rdma_resolve_addr", "there is no route to %s%s%s: %s", gid_text(&ends->destination).text,
                  ends->device ? " through " : "", ends->device ? ends->device->netdev.name : "", strerror(error));
}

/* In Linux the routing table's refusal is the call's, and a missing device or neighbour is an event. */
static int resolve_as_linux(struct cm_id *id, const struct ends *ends, int error, uint64_t timeout)
{
    struct neighbour_search search;

    if (error == ENETUNREACH || error == EHOSTUNREACH || error == EACCES)
        return refuse_route(id, ends, error);
    if (error)
        return announce(id, ends, error);
    error = neighbour_search_start(&search, &ends->device->netdev, &ends->source, &ends->destination);
    if (error)
        return refuse_route(id, ends, error);
    return search.found ? announce(id, ends, 0) : neighbour_await(id, &search, timeout, finish_waiting);
}

int address_resolve(struct cm_id *id, const union address *source, const union address *destination,
                    uint32_t timeout_ms)
{
    if (!address_size(destination))
        return EAFNOSUPPORT;
    union address wildcard = {.ipv6 = {.sin6_family = destination->any.sa_family}};
    const union address *local = source->any.sa_family ? source : &wildcard;
    int error = id->state == ID_IDLE ? address_bind(id, local) : 0;
    if (error)
        return error;
    if (id->state != ID_BOUND || neighbour_is_awaited(id) || id->source.any.sa_family != destination->any.sa_family)
        return EINVAL;

    struct ends ends;
    id->destination = *destination;
    error = find_ends(id, &ends);
    if (needs_neighbour(&ends.destination))
        return resolve_as_linux(id, &ends, error, MILLISECONDS(timeout_ms));
    return announce(id, &ends, error);
}
