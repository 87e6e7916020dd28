/* What the device says about itself. */
#include "verbs/query.h"

#include <stdio.h>

#include "engine/multicast.h"
#include "os/clock.h"
#include "os/settings.h"
#include "transport/qp.h"
#include "verbs/adapter.h"
#include "verbs/context.h"
#include "verbs/profile.h"

enum { WIDTH_4X = 2, SPEED_25_GBPS = 32, PHYSICAL_DISABLED = 3, PHYSICAL_LINK_UP = 5, ACK_DELAY_CODE = 15 };

/* Capabilities that are newer than the oldest headers that we build with. */
#define DEVICE_FLUSH_GLOBAL (1ULL << 38)
#define DEVICE_FLUSH_PERSISTENT (1ULL << 39)
#define DEVICE_ATOMIC_WRITE (1ULL << 40)
enum { ODP_SUPPORT_FLUSH = 1 << 6, ODP_SUPPORT_ATOMIC_WRITE = 1 << 7 };

static uint64_t if_offered(enum property feature, uint64_t value)
{
    return profile_get(feature) ? value : 0;
}

static unsigned capability_flags(void)
{
    enum { WINDOWS = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B };

    return IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_CURR_QP_STATE_MOD |
           IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
           IBV_DEVICE_MEM_MGT_EXTENSIONS | if_offered(PROFILE_PATH_MIGRATION, IBV_DEVICE_AUTO_PATH_MIG) |
           if_offered(PROFILE_SRQ, IBV_DEVICE_SRQ_RESIZE) | if_offered(PROFILE_XRC, IBV_DEVICE_XRC) |
           if_offered(PROFILE_MEMORY_WINDOWS, WINDOWS) | if_offered(PROFILE_ADVERTISES_WINDOWS, WINDOWS);
}

static enum ibv_atomic_cap atomic_capability(void)
{
    if (!profile_get(PROFILE_ATOMICS))
        return IBV_ATOMIC_NONE;
    return profile_get(PROFILE_GLOBAL_ATOMICS) ? IBV_ATOMIC_GLOB : IBV_ATOMIC_HCA;
}

void device_attributes(const struct device *device, struct ibv_device_attr *attr)
{
    int groups = (int)if_offered(PROFILE_MULTICAST, MAX_MULTICAST_GROUPS);
    int group_members = (int)if_offered(PROFILE_MULTICAST, profile_get(PROFILE_MAX_MCAST_QP_ATTACH));

    *attr = (struct ibv_device_attr){
        .fw_ver = UROCE_VERSION,
        .node_guid = htobe64(device->guid),
        .sys_image_guid = htobe64(device->guid),
        .max_mr_size = profile_get(PROFILE_MAX_MR_SIZE),
        .page_size_cap = ~(uint64_t)0xfff,
        .vendor_id = (uint32_t)profile_get(PROFILE_VENDOR_ID),
        .vendor_part_id = (uint32_t)profile_get(PROFILE_PART_ID),
        .max_qp = LIMIT_QP,
        .max_qp_wr = (int)profile_get(PROFILE_MAX_QP_WR),
        .device_cap_flags = capability_flags(),
        .max_sge = (int)profile_get(PROFILE_MAX_SGE),
        .max_sge_rd = (int)profile_get(PROFILE_MAX_SGE),
        .max_cq = LIMIT_CQ,
        .max_cqe = (int)profile_get(PROFILE_MAX_CQE),
        .max_mr = LIMIT_MR,
        .max_pd = LIMIT_PD,
        .max_qp_rd_atom = (int)profile_get(PROFILE_MAX_QP_RD_ATOM),
        .max_res_rd_atom = (int)profile_get(PROFILE_MAX_QP_RD_ATOM) * LIMIT_QP,
        .max_qp_init_rd_atom = (int)profile_get(PROFILE_MAX_QP_INIT_RD_ATOM),
        .atomic_cap = atomic_capability(),
        .max_mw = capability_flags() & IBV_DEVICE_MEM_WINDOW ? LIMIT_MW : 0,
        .max_mcast_grp = groups,
        .max_mcast_qp_attach = group_members,
        .max_total_mcast_qp_attach = groups * group_members,
        .max_ah = LIMIT_AH,
        .max_srq = (int)if_offered(PROFILE_SRQ, LIMIT_SRQ),
        .max_srq_wr = (int)if_offered(PROFILE_SRQ, profile_get(PROFILE_MAX_SRQ_WR)),
        .max_srq_sge = (int)if_offered(PROFILE_SRQ, profile_get(PROFILE_MAX_SRQ_SGE)),
        .max_pkeys = 1,
        .local_ca_ack_delay = ACK_DELAY_CODE,
        .phys_port_cnt = 1,
    };
}

void device_port_attributes(struct device *device, struct ibv_port_attr *attr)
{
    CONTROL_SCOPE();
    bool roce = settings()->link == LINK_ROCE;

    *attr = (struct ibv_port_attr){
        .state = device->port.down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = mtu_code(device_mtu(device)),
        .gid_tbl_len = (int)profile_get(PROFILE_GID_TABLE_LENGTH),
        .port_cap_flags = IBV_PORT_CM_SUP | (roce ? IBV_PORT_IP_BASED_GIDS : 0),
        .max_msg_sz = (uint32_t)profile_get(PROFILE_MAX_MSG_SIZE),
        .bad_pkey_cntr = (uint32_t)port_counter(&device->port, COUNTER_BAD_PKEY),
        .qkey_viol_cntr = (uint32_t)port_counter(&device->port, COUNTER_BAD_QKEY),
        .pkey_tbl_len = 1,
        .lid = device->lid,
        .sm_lid = device->lid,
        .max_vl_num = 1,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_25_GBPS,
        .phys_state = device->port.down ? PHYSICAL_DISABLED : PHYSICAL_LINK_UP,
        .link_layer = roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = roce ? IBV_QPF_GRH_REQUIRED : 0,
    };
}

void copy_out(void *to, size_t to_size, const void *from, size_t from_size)
{
    memset(to, 0, to_size);
    memcpy(to, from, MIN(to_size, from_size));
}

int device_query(struct ibv_context *context, struct ibv_device_attr *attr)
{
    device_attributes(context_of(context)->device, attr);
    return 0;
}

static void add_on_demand_paging(struct ibv_device_attr_ex *attr)
{
    enum {
        DATAGRAMS = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV,
        RELIABLE = DATAGRAMS | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC,
    };
    uint32_t flushes = (uint32_t)if_offered(PROFILE_FLUSH, ODP_SUPPORT_FLUSH | ODP_SUPPORT_ATOMIC_WRITE);

    attr->odp_caps = (struct ibv_odp_caps){IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                                           {RELIABLE | flushes, DATAGRAMS | IBV_ODP_SUPPORT_WRITE, DATAGRAMS}};
    attr->xrc_odp_caps = RELIABLE;
}

int device_query_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                    struct ibv_device_attr_ex *attr, size_t size)
{
    struct ibv_device_attr_ex ours = {
        .completion_timestamp_mask = if_offered(PROFILE_EXTENDED_CQ, UINT64_MAX),
        .hca_core_clock = 1000000, /* kHz: timestamps are nanoseconds */
        .max_dm_size = if_offered(PROFILE_DEVICE_MEMORY, profile_get(PROFILE_MAX_DM_SIZE)),
        .phys_port_cnt_ex = 1,
    };

    if ((input && input->comp_mask) || size < sizeof ours.orig_attr)
        return refuse(EINVAL, "ibv_query_device_ex", "input->comp_mask must be 0, and attr whole");
    device_query(context, &ours.orig_attr);
    ours.device_cap_flags_ex =
        ours.orig_attr.device_cap_flags |
        if_offered(PROFILE_FLUSH, DEVICE_FLUSH_GLOBAL | DEVICE_FLUSH_PERSISTENT | DEVICE_ATOMIC_WRITE);
    if (profile_get(PROFILE_ODP))
        add_on_demand_paging(&ours);
    copy_out(attr, size, &ours, sizeof ours);
    return 0;
}

int device_query_clock(struct ibv_context *context, struct ibv_values_ex *values)
{
    if (values->comp_mask & ~(uint32_t)IBV_VALUES_MASK_RAW_CLOCK)
        return refuse(EINVAL, "ibv_query_rt_values_ex", "comp_mask %#x has unknown bits", values->comp_mask);
    /* Adapters put the whole raw count in the nanoseconds, and programs read only those. */
    values->raw_clock = (struct timespec){.tv_nsec = (long)clock_now()};
    return 0;
}

int check_port(uint32_t port, const char *verb)
{
    return port == DEVICE_PORT ? 0 : refuse(EINVAL, verb, "there is no port %u; the only port is 1", port);
}

int device_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size)
{
    struct ibv_port_attr ours;

    if (check_port(port, "ibv_query_port"))
        return EINVAL;
    adapter_refresh_if_stopped();
    device_port_attributes(context_of(context)->device, &ours);
    copy_out(attr, size, &ours, sizeof ours);
    return 0;
}

int device_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    if (check_port(port, "ibv_query_pkey"))
        return -1;
    if (index != 0) {
        refuse_probe(EINVAL, "ibv_query_pkey", "index is %d, but the only P_Key is at 0", index);
        return -1;
    }
    *pkey = htobe16(DEFAULT_PKEY);
    return 0;
}
