#include "ucma/resources.h"

#include "ucma/id.h"

/* librdmacm cannot use a larger one. */
enum { MAX_ID_HANDLE = 65535 };

/* Linux's enum rdma_cm_state, which is in no header for programs. */
enum {
    RDMA_CM_IDLE = 0,
    RDMA_CM_ADDR_RESOLVED = 2,
    RDMA_CM_ROUTE_RESOLVED = 4,
    RDMA_CM_CONNECT = 5,
    RDMA_CM_DISCONNECT = 6,
    RDMA_CM_ADDR_BOUND = 7,
    RDMA_CM_LISTEN = 8,
};

static uint8_t state_of_id(const struct cm_id *id)
{
    switch (id->state) {
    case ID_BOUND:
        return RDMA_CM_ADDR_BOUND;
    case ID_ADDRESS_RESOLVED:
        return RDMA_CM_ADDR_RESOLVED;
    case ID_ROUTE_RESOLVED:
        return RDMA_CM_ROUTE_RESOLVED;
    case ID_LISTENING:
        return RDMA_CM_LISTEN;
    case ID_CONNECTING:
        return id->connection && id->connection->was_disconnected ? RDMA_CM_DISCONNECT : RDMA_CM_CONNECT;
    default:
        return RDMA_CM_IDLE;
    }
}

static bool add_id(const struct cm_id *id, struct resources *list)
{
    struct resource resource = {
        .kind = RESOURCE_CM_ID,
        .number = resource_number(id->handle),
        .port = id->device ? DEVICE_PORT : 0,
        .cm_id = {.source = id->source.ipv6,
                  .destination = id->destination.ipv6,
                  .qp_number = id->connection ? cm_local_qpn(id->connection) : 0,
                  .port_space = id->space,
                  .qp_type = id->qp_type,
                  .state = state_of_id(id)},
    };
    return resources_add(list, &resource);
}

bool resources_of_ids(struct device *device, struct resources *list)
{
    for (uint32_t handle = 1; handle <= MAX_ID_HANDLE; handle++) {
        const struct cm_id *id = id_find(handle);
        if (!id)
            continue;
        /* A listener on the wildcard address is on every device. */
        bool is_on_device = id->device ? id->device == device : id->state == ID_LISTENING;
        if (is_on_device && !add_id(id, list))
            return false;
    }
    return true;
}
