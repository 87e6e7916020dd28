#include "ucma/query.h"

#include <infiniband/ib.h>

#include "ucma/address.h"
#include "ucma/route.h"
#include "verbs/hotplug.h"

/* librdmacm's value for none. It tells a device that has been added again by its new index. */
#define NO_DEVICE_INDEX UINT32_MAX

static void describe_device(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response)
{
    response->ibdev_index = NO_DEVICE_INDEX;
    if (!id->device)
        return;
    response->node_guid = htobe64(id->device->guid);
    response->ibdev_index = device_kernel_index(id->device);
    response->port_num = DEVICE_PORT;
    response->pkey = DEFAULT_PKEY;
}

void query_address(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response)
{
    describe_device(id, response);
    response->src_size = (uint16_t)address_size(&id->source);
    response->dst_size = (uint16_t)address_size(&id->destination);
    memcpy(&response->src_addr, &id->source, response->src_size);
    memcpy(&response->dst_addr, &id->destination, response->dst_size);
}

static uint16_t write_gid(void *out, const struct cm_id *id, const struct gid *gid, const union address *address)
{
    struct sockaddr_ib result = {.sib_family = AF_IB,
                                 .sib_pkey = DEFAULT_PKEY,
                                 .sib_sid = htobe64(cm_service_id(id->space, ntohs(address->ipv4.sin_port)))};
    if (id->device)
        memcpy(&result.sib_addr, gid, sizeof *gid);
    memcpy(out, &result, sizeof result);
    return sizeof result;
}

void query_gid(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response)
{
    describe_device(id, response);
    response->src_size = write_gid(&response->src_addr, id, &id->source_gid, &id->source);
    response->dst_size = write_gid(&response->dst_addr, id, &id->destination_gid, &id->destination);
}

void query_path(const struct cm_id *id, struct path_response *response)
{
    if (!id->mtu)
        return;
    struct ibv_path_record record = route_record(id);
    response->count = 1;
    response->path.flags = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;
    memcpy(response->path.path_rec, &record, sizeof record);
}

void query_route(const struct cm_id *id, struct rdma_ucm_query_route_resp *response)
{
    response->ibdev_index = NO_DEVICE_INDEX;
    response->src_addr = id->source.ipv6;
    response->dst_addr = id->destination.ipv6;
    if (!id->device)
        return;
    response->node_guid = htobe64(id->device->guid);
    response->ibdev_index = device_kernel_index(id->device);
    response->port_num = DEVICE_PORT;
    response->num_paths = id->mtu != 0;
    response->ib_route[0] = route_user_record(id);
}
