/* The objects behind librdmacm's IDs and channels. The control lock covers all of them. */
#pragma once

#include <netinet/in.h> /* before the kernel's header */

#include <rdma/rdma_user_cm.h>

#include "cm/cm.h"
#include "cm/ports.h"
#include "os/control.h"
#include "verbs/device.h"

/* rdma_cma.h has these too, but clashes with the kernel's header. */
enum id_event {
    EVENT_ADDR_RESOLVED,
    EVENT_ADDR_ERROR,
    EVENT_ROUTE_RESOLVED,
    EVENT_ROUTE_ERROR,
    EVENT_CONNECT_REQUEST,
    EVENT_CONNECT_RESPONSE,
    EVENT_CONNECT_ERROR,
    EVENT_UNREACHABLE,
    EVENT_REJECTED,
    EVENT_ESTABLISHED,
    EVENT_DISCONNECTED,
    EVENT_DEVICE_REMOVAL,
    EVENT_MULTICAST_JOIN,
    EVENT_ADDR_CHANGE = 14,
    EVENT_TIMEWAIT_EXIT,
    EVENT_USER = 18,
    EVENT_INTERNAL,
};

enum { DEFAULT_QKEY = 0x01234567, DEFAULT_PACKET_LIFETIME = 16 };

enum id_state { ID_IDLE, ID_BOUND, ID_ADDRESS_RESOLVED, ID_ROUTE_RESOLVED, ID_LISTENING, ID_CONNECTING, ID_REMOVED };

/* An address as the program wrote it. */
union address {
    struct sockaddr any;
    struct sockaddr_in ipv4;
    struct sockaddr_in6 ipv6;
};

struct cm_channel {
    struct watch far_end;
    ino_t inode;
    pid_t reader;  /* the thread that took the last event, or 0 */
    bool is_probe; /* librdmacm's own, with which it tries AF_IB when it starts */
    struct list ids, events;
    struct table_node by_inode;
    struct list_node node;
};

struct cm_id {
    uint32_t handle;
    uint64_t context; /* librdmacm's pointer; 0 for a request that has not been accepted */
    bool is_unread;   /* a request whose event is still queued */
    enum id_state state;
    uint16_t space;
    uint8_t qp_type;

    /* Options. */
    uint8_t type_of_service, ack_timeout;
    bool has_ack_timeout, reuse_address, one_family, has_one_family;

    union address source, destination;
    struct cm_binding binding; /* its port is 0 until the broker has it */
    struct device *device;     /* NULL while the source is a wildcard */
    struct gid source_gid, destination_gid;
    bool address_moved; /* and the program has been told */
    uint32_t flow_label;
    uint8_t mtu; /* a code; 0 until there is a route */
    uint8_t packet_lifetime, service_level;
    uint32_t qkey, starting_psn;
    int listener_name; /* a descriptor, or -1 */
    unsigned backlog, waiting_requests;
    struct cm_connection *connection;

    struct cm_channel *channel;
    struct list events, memberships;
    uint32_t events_reported, last_event;
    struct list_node of_channel;
    struct table_node by_handle;
};

struct membership {
    uint32_t handle, events_reported;
    uint64_t context; /* librdmacm's pointer */
    struct cm_id *id;
    struct list_node of_id;
    struct table_node by_handle;
};

/* NULL if there is no memory. */
struct cm_id *id_create(struct cm_channel *channel, uint16_t space, uint8_t qp_type);
void id_destroy(struct cm_id *id);

/* NULL if there is none. */
struct cm_id *id_find(uint32_t handle);

/* Moves an ID and its unread events. */
void id_migrate(struct cm_id *id, struct cm_channel *channel);

/* A number that is not 0 and no key of the table. */
uint32_t handle_allocate(struct table *table);

/* For a forked child, whose IDs are its parent's. */
void ids_forget(void);

static inline bool id_is_datagram(const struct cm_id *id)
{
    return id->qp_type == IBV_QPT_UD;
}
