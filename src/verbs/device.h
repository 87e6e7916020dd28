/* The devices: one for each configured interface, or several on the loopback one. They live as long as the process. */
#pragma once

#include <infiniband/verbs.h>

#include "base/list.h"
#include "link/port.h"
#include "verbs/gid_table.h"

enum { DEFAULT_HOP_LIMIT = 64 };
enum { DEVICE_PORT = 1, DEVICE_VENDOR_ID = 0x027572, DEVICE_PART_ID = 0x7572 };

struct device {
    struct ibv_device ibv;
    /* Vendor libraries look behind `ibv` for libibverbs's private fields, and must find zeros. */
    uint8_t private_to_libibverbs[1024];
    struct port port;
    /* Names the device to other processes: its interface, with ":N" added for the further ones of --devices. */
    char label[IF_NAMESIZE];
    uint64_t guid; /* in host order; differs between hosts and between devices */

    /* The control lock covers the rest. */
    struct netdev netdev;
    struct gid_table gids;
    /* What the program has read from the table, which tells why it gives no GID for a peer. */
    bool read_used_gid, read_empty_gid;
    uint16_t lid; /* 0 on RoCE */
    bool forced_down;
    bool started;
    struct list contexts;
};

/* Starts no thread and does not join the fabric. Logs why if the settings leave no device. */
unsigned device_count(void);
struct device *device_at(unsigned index);

/* The present device that has this address, or NULL. Needs the control lock. `gid_index` may be NULL. */
struct device *device_with_gid(const struct gid *gid, unsigned *gid_index);

/* An entry of the GID table. False, with zeros, for one that is empty. Needs the control lock. */
bool device_gid(const struct device *device, unsigned index, struct gid *gid);

/* Of an entry that is not empty. */
enum ibv_gid_type device_gid_type(const struct device *device, unsigned index);

/* The attributes of the device and of its one port, as they are now. */
void device_attributes(const struct device *device, struct ibv_device_attr *attr);
void device_port_attributes(struct device *device, struct ibv_port_attr *attr);

/* The process's total for one counter. */
uint64_t device_counter(const struct device *device, enum counter counter);

/* Reads the interface again, and raises port events for what has changed. Returns 0 or an errno. Needs the control
 * lock. */
int device_refresh(struct device *device);

/* The port's path MTU in bytes. Needs the control lock. */
uint32_t device_mtu(const struct device *device);

/* For a power of two from 256 to 4096. */
static inline enum ibv_mtu mtu_code(uint32_t bytes)
{
    return IBV_MTU_256 + __builtin_ctz(bytes / 256);
}

/* The path that an address handle with these attributes would use. Returns 0 or an errno; needs the control lock. */
int device_resolve_path(const struct device *device, const struct ibv_ah_attr *attr, struct path *path,
                        const char *verb);

/*
 * Under --adapter, waits as Linux does until the path's next hop has answered on the device's own interface. Returns 0,
 * or refuses. Needs the control lock, which it gives up meanwhile.
 */
int device_await_neighbour(const struct device *device, const struct path *path, const char *verb);

/* Sets what the routing table decides about a path: its interface and hop limit. Needs the control lock. */
void device_follow_route(const struct device *device, struct path *path);

/* The LID of an address on the device's subnet, or 0 if it has none or the link is RoCE. */
uint16_t device_lid_of(const struct device *device, const struct gid *gid);

/*
 * Makes the device reachable: joins the fabric, opens a socket for each of its addresses and starts the background
 * thread, which serves os/control.h's watches. Returns 0 or an errno. Needs the control lock; may be repeated.
 */
int device_start(struct device *device);

/* For a forked child. */
void devices_after_fork(void);

/* Sends a management datagram from QP 1 to QP 1 of the path's destination. The device must have been started. */
void device_send_mad(const struct path *path, const uint8_t mad[256]);
