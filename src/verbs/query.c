/* What the device says about itself. */
#include "verbs/query.h"

#include <stdio.h>

#include "engine/multicast.h"
#include "os/clock.h"
#include "os/settings.h"
#include "transport/qp.h"
#include "verbs/adapter.h"
#include "verbs/context.h"

enum { WIDTH_4X = 2, SPEED_25_GBPS = 32, PHYSICAL_DISABLED = 3, PHYSICAL_LINK_UP = 5, ACK_DELAY_CODE = 15 };

/* Capabilities that are newer than the oldest headers that we build with. */
#define DEVICE_FLUSH_GLOBAL (1ULL << 38)
#define DEVICE_FLUSH_PERSISTENT (1ULL << 39)
#define DEVICE_ATOMIC_WRITE (1ULL << 40)
enum { ODP_SUPPORT_FLUSH = 1 << 6, ODP_SUPPORT_ATOMIC_WRITE = 1 << 7 };

void device_attributes(const struct device *device, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .fw_ver = UROCE_VERSION,
        .node_guid = htobe64(device->guid),
        .sys_image_guid = htobe64(device->guid),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~(uint64_t)0xfff,
        .vendor_id = DEVICE_VENDOR_ID,
        .vendor_part_id = DEVICE_PART_ID,
        .max_qp = LIMIT_QP,
        .max_qp_wr = LIMIT_QP_WR,
        .device_cap_flags = IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_AUTO_PATH_MIG |
                            IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |
                            IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_XRC |
                            IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        .max_sge = MAX_SGE,
        .max_sge_rd = MAX_SGE,
        .max_cq = LIMIT_CQ,
        .max_cqe = LIMIT_CQE,
        .max_mr = LIMIT_MR,
        .max_pd = LIMIT_PD,
        .max_qp_rd_atom = MAX_RD_ATOMIC,
        .max_res_rd_atom = MAX_RD_ATOMIC * LIMIT_QP,
        .max_qp_init_rd_atom = MAX_RD_ATOMIC,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_mw = LIMIT_MW,
        .max_mcast_grp = MAX_MULTICAST_GROUPS,
        .max_mcast_qp_attach = MAX_MULTICAST_QPS,
        .max_total_mcast_qp_attach = MAX_MULTICAST_GROUPS * MAX_MULTICAST_QPS,
        .max_ah = LIMIT_AH,
        .max_srq = LIMIT_SRQ,
        .max_srq_wr = LIMIT_SRQ_WR,
        .max_srq_sge = MAX_SGE,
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
        .gid_tbl_len = MAX_GIDS,
        .port_cap_flags = IBV_PORT_CM_SUP | (roce ? IBV_PORT_IP_BASED_GIDS : 0),
        .max_msg_sz = MAX_MESSAGE_SIZE,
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

int device_query_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                    struct ibv_device_attr_ex *attr, size_t size)
{
    enum {
        DATAGRAMS = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV,
        RELIABLE = DATAGRAMS | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC,
    };
    struct ibv_device_attr_ex ours = {
        .odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                     {RELIABLE | ODP_SUPPORT_FLUSH | ODP_SUPPORT_ATOMIC_WRITE, DATAGRAMS | IBV_ODP_SUPPORT_WRITE,
                      DATAGRAMS}},
        .xrc_odp_caps = RELIABLE,
        .completion_timestamp_mask = UINT64_MAX,
        .hca_core_clock = 1000000, /* kHz: timestamps are nanoseconds */
        .max_dm_size = LIMIT_DEVICE_MEMORY,
        .phys_port_cnt_ex = 1,
    };

    if ((input && input->comp_mask) || size < sizeof ours.orig_attr)
        return refuse(EINVAL, "ibv_query_device_ex", "input->comp_mask must be 0, and attr whole");
    device_query(context, &ours.orig_attr);
    ours.device_cap_flags_ex =
        ours.orig_attr.device_cap_flags | DEVICE_FLUSH_GLOBAL | DEVICE_FLUSH_PERSISTENT | DEVICE_ATOMIC_WRITE;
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
