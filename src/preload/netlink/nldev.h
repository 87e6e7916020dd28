/* The device interface of RDMA netlink, as <rdma/rdma_netlink.h> defines it. Nothing can be changed through it. */
#pragma once

#include <rdma/rdma_netlink.h>

#include "preload/netlink/message.h"
#include "verbs/device.h"

/* Answers each request in a datagram. `requests` is aligned. */
void nldev_answer(const char *requests, size_t size, struct reply *reply);

/* The device that a request names, or NULL. */
struct device *nldev_device(const struct nlmsghdr *request);

/* Starts a message with the device's index and name. */
void nldev_start(struct reply *reply, const struct nlmsghdr *request, const struct device *device);

/* resources.c. These return 0 or an errno. */

int nldev_resource_summary(const struct nlmsghdr *request, struct device *device, struct reply *reply);
/* For the RES_*_GET commands. EOPNOTSUPP for any other. */
int nldev_resources(const struct nlmsghdr *request, struct reply *reply);
