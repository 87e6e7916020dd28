/*
 * Devices that fail, go and return while the process runs, as when a driver is unloaded and loaded again. The
 * functions need the control lock, except where they say.
 */
#pragma once

#include "verbs/device.h"

/* Raises IBV_EVENT_DEVICE_FATAL on the open contexts, and flushes their work. Contexts that are opened later work. */
void hotplug_fail(struct device *device);

/* Also ends the device's rdma_cm IDs, disassociates its contexts and hides it. */
void hotplug_remove(struct device *device);

/* Brings back a removed device as a new one with the same name, or reloads one that has failed. Returns 0 or ENOMEM. */
int hotplug_add(struct device *device);

/* These five need no lock. */
bool device_is_present(const struct device *device);
bool hotplug_has_failed_contexts(void);
/* The index by which RDMA netlink and rdma_cm know a device. As on Linux, one that returns gets a new one. */
uint32_t device_kernel_index(const struct device *device);
/* As device_count and device_at, without those that have been removed. `position` may have become too large. */
unsigned present_device_count(void);
struct device *present_device_at(unsigned position);

/* Whether it has failed since it was last added. */
bool device_has_failed(const struct device *device);

/* What ibv_get_device_list gives. librdmacm tells a new device by this pointer. These three need no lock. */
struct ibv_device *device_listing(struct device *device);
/* For any pointer that it has given, however old. */
struct device *device_of_listing(struct ibv_device *ibv);
uint32_t listing_kernel_index(struct ibv_device *ibv);

/* How the connection manager follows the devices. */
struct device_client {
    void (*remove)(struct device *device);
    void (*interfaces_changed)(void);
};
void hotplug_set_client(const struct device_client *client);

/* Call after reading the interfaces again. */
void hotplug_interfaces_changed(void);
