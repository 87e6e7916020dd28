#include "features.h"

#include <fcntl.h>
#include <string.h>

static struct adapter adapter;
static struct ibv_device_attr_ex device;
static struct ibv_cq *cq;

static int error_of(const void *made)
{
    return made ? 0 : errno;
}

static int create_qp(enum ibv_qp_type type, struct ibv_qp_cap cap)
{
    return error_of(ibv_create_qp(
        adapter.pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = type}));
}

static int many_elements(bool asks_first)
{
    uint32_t elements = asks_first && device.orig_attr.max_sge < 16 ? device.orig_attr.max_sge : 16;
    return create_qp(IBV_QPT_RC, (struct ibv_qp_cap){1, 1, elements, elements, 0});
}

/* Only trying tells how deep a queue or how long inline data may be. */
static int deep_queue(bool asks_first)
{
    int error;
    for (uint32_t depth = 16384; (error = create_qp(IBV_QPT_RC, (struct ibv_qp_cap){depth, 1, 1, 1, 0})) && asks_first;)
        depth /= 2;
    return error;
}

static int long_inline(bool asks_first)
{
    int error;
    for (uint32_t size = 256; (error = create_qp(IBV_QPT_RC, (struct ibv_qp_cap){1, 1, 1, 1, size})) && asks_first;)
        size /= 2;
    return error;
}

static int unreliable_connection(bool asks_first)
{
    struct ibv_qp_cap cap = {1, 1, 1, 1, 0};
    int error = create_qp(IBV_QPT_UC, cap);
    return error == EOPNOTSUPP && asks_first ? create_qp(IBV_QPT_RC, cap) : error;
}

static int builders(bool asks_first)
{
    struct ibv_qp_init_attr_ex init = {.send_cq = cq,
                                       .recv_cq = cq,
                                       .cap = {1, 1, 1, 1, 0},
                                       .qp_type = IBV_QPT_RC,
                                       .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .pd = adapter.pd,
                                       .send_ops_flags = IBV_QP_EX_WITH_SEND};
    int error = error_of(ibv_create_qp_ex(adapter.context, &init));
    return error == EOPNOTSUPP && asks_first ? create_qp(IBV_QPT_RC, init.cap) : error;
}

static int xrc(bool asks_first)
{
    struct ibv_xrcd_init_attr init = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};

    if (asks_first && !(device.orig_attr.device_cap_flags & IBV_DEVICE_XRC))
        return 0;
    return error_of(ibv_open_xrcd(adapter.context, &init));
}

static int shared_queue(bool asks_first)
{
    if (asks_first && !device.orig_attr.max_srq)
        return 0;
    return error_of(ibv_create_srq(adapter.pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}));
}

static int device_memory(bool asks_first)
{
    size_t length = asks_first && device.max_dm_size < 256 << 10 ? device.max_dm_size : 256 << 10;
    return length ? error_of(ibv_alloc_dm(adapter.context, &(struct ibv_alloc_dm_attr){.length = length})) : 0;
}

static int large_group(bool asks_first)
{
    int members = asks_first && device.orig_attr.max_mcast_qp_attach < 9 ? device.orig_attr.max_mcast_qp_attach : 9;
    const union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 0, 0, 1}};
    int error = 0;

    for (int i = 0; i < members && !error; i++) {
        struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_UD, cq, 1);
        error = ibv_attach_mcast(qp, &group, 0);
        if (!error)
            CHECK_OK(ibv_attach_mcast(qp, &group, 0));
    }
    return error;
}

static int alternate_path(bool asks_first)
{
    if (asks_first && !(device.orig_attr.device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG))
        return 0;
    struct ibv_qp *qp = looped_qp_new(&adapter);
    struct qp_address self = qp_address(&adapter, qp);
    struct ibv_qp_attr attr = {.alt_ah_attr = address_vector(&adapter, &self), .alt_port_num = 1};
    return ibv_modify_qp(qp, &attr, IBV_QP_ALT_PATH);
}

/* The twin stops its QP in the way that every adapter has. */
static int drain(bool asks_first)
{
    struct ibv_qp_attr attr = {.qp_state = asks_first ? IBV_QPS_ERR : IBV_QPS_SQD};
    return ibv_modify_qp(looped_qp_new(&adapter), &attr, IBV_QP_STATE);
}

/* Scripts written for a ConnectX take index 3. The twin looks for the IPv4 address of RoCE v2. */
static int gid_index(bool asks_first)
{
    struct ibv_gid_entry entry;

    for (int index = asks_first ? 0 : 3; index < (asks_first ? adapter.port.gid_tbl_len : 4); index++)
        if (ibv_query_gid_ex(adapter.context, 1, index, &entry, 0) == 0 && entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
            entry.gid.raw[11] == 0xff)
            return 0;
    return ENODATA;
}

int feature_use(const char *name, bool asks_first)
{
#define FEATURE(function)                                                                                              \
    {                                                                                                                  \
#function, function                                                                                            \
    }
    static const struct {
        const char *name;
        int (*use)(bool asks_first);
    } features[] = {
        FEATURE(many_elements),         FEATURE(deep_queue),    FEATURE(long_inline),
        FEATURE(unreliable_connection), FEATURE(builders),      FEATURE(xrc),
        FEATURE(shared_queue),          FEATURE(device_memory), FEATURE(large_group),
        FEATURE(alternate_path),        FEATURE(drain),         FEATURE(gid_index),
    };

    adapter = adapter_open(0);
    cq = MUST(ibv_create_cq(adapter.context, 1, NULL, NULL, 0));
    CHECK_OK(ibv_query_device_ex(adapter.context, NULL, &device));
    for (size_t i = 0; i < LENGTH_OF(features); i++)
        if (strcmp(name, features[i].name) == 0)
            return features[i].use(asks_first);
    FAIL("there is no feature %s", name);
}
