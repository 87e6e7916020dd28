/* The kernel's network interfaces, addresses and routes. Functions that return int give 0 or an errno. */
#pragma once

#include <net/if.h>
#include <sys/socket.h>

#include "wire/path.h"

enum { MAX_GIDS = 16 };

struct netdev {
    char name[IF_NAMESIZE];
    unsigned index;
    uint32_t mtu;
    bool up; /* administratively up, with a carrier */
    bool loopback;
    bool has_neighbours; /* it needs a link address for each next hop */
    uint8_t mac[6];
    /* IPv4 addresses, then IPv6. Link-local ones are listed only if there is no other. */
    struct gid gids[MAX_GIDS];
    uint8_t prefix_lengths[MAX_GIDS]; /* in the address's own family */
    unsigned gid_count;
};

/* ENODEV if there is no such interface. */
int netdev_query(const char *name, struct netdev *netdev);
int netdev_query_index(unsigned index, struct netdev *netdev);

/* Adds to `gids`, keeping their order. */
void netdev_add_address(struct netdev *netdev, const struct gid *gid, uint8_t prefix_length);

/* Sets the index of the interface with the best default route, IPv4's before IPv6's, or 0 if there is none. */
int netdev_find_default(unsigned *interface);

/* Moves an index, 0 at first, to the next interface with an address that is not link-local; to 0 after the last. */
int netdev_find_next(unsigned *interface);

/* Looks for an address on `*interface`, or if that is 0 on all, and then sets it. EADDRNOTAVAIL if it is not there. */
int netdev_find_address(const struct gid *address, unsigned *interface);

/* A LID is the host part of an address on the subnet of the interface's first IPv4 address. 0 if `gid` has none. */
uint16_t netdev_lid(const struct netdev *netdev, const struct gid *gid);

/* The inverse. False if no address on the subnet has this LID. */
bool netdev_gid_of_lid(const struct netdev *netdev, uint16_t lid, struct gid *gid);

/* A non-blocking descriptor, already adopted, that gets a message whenever a link or address changes; or -1. */
int netdev_monitor(void);

struct route {
    struct gid source; /* the address that the kernel would send from */
    struct gid gateway;
    bool has_gateway;
    unsigned index;     /* of the outgoing interface */
    uint32_t hop_limit; /* 0 unless the route has one of its own */
    bool local;         /* the destination is an address of this network namespace */
};

/* Asks the kernel's routing table, and sends nothing. `scope` is the interface of a link-local destination. */
int netdev_route(const struct gid *destination, unsigned scope, struct route *route);

/* The route from an address of `interface`: through that interface if it has one, or else the kernel's choice. */
int netdev_route_from(const struct gid *source, unsigned interface, const struct gid *destination, struct route *route);

/*
 * The route through this interface and no other, as Linux finds it for an adapter. IPv4 takes a destination without a
 * route to be on the link. ENODEV if the interface is the loopback one, and the destination is not.
 */
int netdev_route_through(const struct gid *source, const struct netdev *netdev, const struct gid *destination,
                         struct route *route);

/* Whether the kernel says that it has no link address for a next hop. A sandbox's kernel may not say. */
bool netdev_lacks_neighbour(unsigned interface, const struct gid *address);

/* The hop limit that the kernel gives packets on a route, or 0 if it cannot be asked. */
uint8_t netdev_hop_limit(const struct route *route, const struct gid *destination);

/* Returns the address's size. `scope` is used only where the address needs one. */
socklen_t gid_to_sockaddr(struct sockaddr_storage *out, const struct gid *gid, uint16_t port, unsigned scope);

/* For AF_INET and AF_INET6. Returns the port in host order. */
uint16_t gid_from_sockaddr(struct gid *gid, const struct sockaddr *address);
