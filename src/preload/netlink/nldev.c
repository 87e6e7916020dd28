#include "preload/netlink/nldev.h"

#include <errno.h>
#include <fcntl.h>
#include <rdma/rdma_user_cm.h>
#include <stdio.h>

#include "base/bytes.h"
#include "os/control.h"
#include "os/settings.h"
#include "preload/sysfs.h"
#include "verbs/adapter.h"
#include "verbs/hotplug.h"

enum { NETNS_EXCLUSIVE = 0, UVERBS_DRIVER_ABI = 1 };

struct device *nldev_device(const struct nlmsghdr *request)
{
    uint32_t index;
    if (!request_u32(request, RDMA_NLDEV_ATTR_DEV_INDEX, &index))
        return NULL;
    for (unsigned i = 0; i < device_count(); i++)
        if (device_is_present(device_at(i)) && device_kernel_index(device_at(i)) == index)
            return device_at(i);
    return NULL;
}

void nldev_start(struct reply *reply, const struct nlmsghdr *request, const struct device *device)
{
    reply_start(reply, request);
    reply_u32(reply, RDMA_NLDEV_ATTR_DEV_INDEX, device_kernel_index(device));
    reply_string(reply, RDMA_NLDEV_ATTR_DEV_NAME, device->ibv.name);
}

static int describe_device(const struct nlmsghdr *request, struct device *device, struct reply *reply)
{
    struct ibv_device_attr attr;

    device_attributes(device, &attr);
    nldev_start(reply, request, device);
    reply_u32(reply, RDMA_NLDEV_ATTR_PORT_INDEX, attr.phys_port_cnt);
    reply_u64(reply, RDMA_NLDEV_ATTR_CAP_FLAGS, attr.device_cap_flags);
    reply_string(reply, RDMA_NLDEV_ATTR_FW_VERSION, attr.fw_ver);
    reply_u64(reply, RDMA_NLDEV_ATTR_NODE_GUID, be64toh(attr.node_guid));
    reply_u64(reply, RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, be64toh(attr.sys_image_guid));
    reply_u8(reply, RDMA_NLDEV_ATTR_DEV_NODE_TYPE, (uint8_t)device->ibv.node_type);
    reply_string(reply, RDMA_NLDEV_ATTR_DEV_PROTOCOL, settings()->link == LINK_ROCE ? "roce" : "ib");
    return 0;
}

/* A dump covers every device, and a plain request the one that it names. */
static int for_devices(const struct nlmsghdr *request, struct reply *reply,
                       int (*describe)(const struct nlmsghdr *, struct device *, struct reply *))
{
    if (!request_is_dump(request)) {
        struct device *device = nldev_device(request);
        return device ? describe(request, device, reply) : EINVAL;
    }
    unsigned count = present_device_count();
    int error = 0;
    for (unsigned i = 0; i < count && !error; i++)
        error = describe(request, present_device_at(i), reply);
    return error;
}

static int describe_port(const struct nlmsghdr *request, struct reply *reply)
{
    struct device *device = nldev_device(request);
    uint32_t port = 0;
    struct ibv_port_attr attr;

    request_u32(request, RDMA_NLDEV_ATTR_PORT_INDEX, &port);
    if (!device || (port != DEVICE_PORT && !request_is_dump(request)))
        return EINVAL;

    CONTROL_SCOPE();
    adapter_refresh_if_stopped();
    device_port_attributes(device, &attr);
    nldev_start(reply, request, device);
    reply_u32(reply, RDMA_NLDEV_ATTR_PORT_INDEX, DEVICE_PORT);
    reply_u8(reply, RDMA_NLDEV_ATTR_PORT_STATE, (uint8_t)attr.state);
    reply_u8(reply, RDMA_NLDEV_ATTR_PORT_PHYS_STATE, attr.phys_state);
    if (attr.link_layer == IBV_LINK_LAYER_ETHERNET) {
        reply_u32(reply, RDMA_NLDEV_ATTR_NDEV_INDEX, device->netdev.index);
        reply_string(reply, RDMA_NLDEV_ATTR_NDEV_NAME, device->netdev.name);
        return 0;
    }
    struct gid gid;
    device_gid(device, 0, &gid);
    reply_u64(reply, RDMA_NLDEV_ATTR_CAP_FLAGS, attr.port_cap_flags);
    reply_u64(reply, RDMA_NLDEV_ATTR_SUBNET_PREFIX, get_be64(gid.raw));
    reply_u32(reply, RDMA_NLDEV_ATTR_LID, attr.lid);
    reply_u32(reply, RDMA_NLDEV_ATTR_SM_LID, attr.sm_lid);
    reply_u8(reply, RDMA_NLDEV_ATTR_LMC, attr.lmc);
    return 0;
}

/* A device belongs to its interface's network namespace. Nothing is pinned, so fork needs no care. */
static int describe_system(const struct nlmsghdr *request, struct reply *reply)
{
    reply_start(reply, request);
    reply_u8(reply, RDMA_NLDEV_SYS_ATTR_NETNS_MODE, NETNS_EXCLUSIVE);
    reply_u8(reply, RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, 1);
    return 0;
}

/* librdmacm refuses a file whose number, by fstat, is not the one given here. */
static int describe_file(const struct nlmsghdr *request, const char *name, uint64_t abi, struct reply *reply)
{
    char path[sizeof "/dev/infiniband/" + IBV_SYSFS_NAME_MAX];
    struct node node;
    struct stat status;

    snprintf(path, sizeof path, "/dev/infiniband/%s", name);
    if (!sysfs_lookup(AT_FDCWD, &(const char *){path}, 0, &node) || sysfs_stat(&node, &status) < 0)
        return ENOENT;
    reply_start(reply, request);
    /* libc's encoding and the kernel's agree for every number that the kernel can have. */
    reply_u64(reply, RDMA_NLDEV_ATTR_CHARDEV, status.st_rdev);
    reply_u64(reply, RDMA_NLDEV_ATTR_CHARDEV_ABI, abi);
    reply_string(reply, RDMA_NLDEV_ATTR_CHARDEV_NAME, name);
    return 0;
}

static int describe_character_device(const struct nlmsghdr *request, struct reply *reply)
{
    const char *type = request_string(request, RDMA_NLDEV_ATTR_CHARDEV_TYPE);
    const struct device *device = nldev_device(request);

    if (!type || (!device && request_has(request, RDMA_NLDEV_ATTR_DEV_INDEX)))
        return EINVAL;
    if (strcmp(type, "rdma_cm") == 0)
        return describe_file(request, type, RDMA_USER_CM_ABI_VERSION, reply);
    if (strcmp(type, "uverbs") == 0)
        return device ? describe_file(request, device->ibv.dev_name, UVERBS_DRIVER_ABI, reply) : EINVAL;
    return EOPNOTSUPP;
}

static int carry_out(const struct nlmsghdr *request, struct reply *reply)
{
    if (RDMA_NL_GET_CLIENT(request->nlmsg_type) != RDMA_NL_NLDEV)
        return EOPNOTSUPP;
    if (!request_is_well_formed(request))
        return EINVAL;

    switch (RDMA_NL_GET_OP(request->nlmsg_type)) {
    case RDMA_NLDEV_CMD_GET:
        return for_devices(request, reply, describe_device);
    case RDMA_NLDEV_CMD_PORT_GET:
        return describe_port(request, reply);
    case RDMA_NLDEV_CMD_SYS_GET:
        return describe_system(request, reply);
    case RDMA_NLDEV_CMD_GET_CHARDEV:
        return describe_character_device(request, reply);
    case RDMA_NLDEV_CMD_RES_GET:
        return for_devices(request, reply, nldev_resource_summary);
    default:
        return nldev_resources(request, reply);
    }
}

/* As in Linux, a message that is no request is ignored but for its acknowledgement, and a dump has none. */
static void answer_one(const struct nlmsghdr *request, struct reply *reply)
{
    bool is_request = (request->nlmsg_flags & NLM_F_REQUEST) && request->nlmsg_type >= NLMSG_MIN_TYPE;
    int error = is_request ? carry_out(request, reply) : 0;

    if (is_request && !error && request_is_dump(request))
        reply_done(reply, request);
    else if (error || (request->nlmsg_flags & NLM_F_ACK))
        reply_error(reply, request, error);
}

void nldev_answer(const char *requests, size_t size, struct reply *reply)
{
    for (size_t offset = 0; offset + NLMSG_HDRLEN <= size;) {
        const struct nlmsghdr *request = (const void *)(requests + offset);
        if (request->nlmsg_len < NLMSG_HDRLEN || request->nlmsg_len > size - offset) {
            reply_error(reply, request, EINVAL);
            return;
        }
        answer_one(request, reply);
        offset += NLMSG_ALIGN(request->nlmsg_len);
    }
}
