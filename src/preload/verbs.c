/* The public functions of libibverbs that reach the device. */
#include "verbs/verbs.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>

#include "diag/refuse.h"
#include "preload/device_name.h"
#include "preload/hook.h"
#include "preload/loader.h"
#include "preload/quirks.h"
#include "preload/speed.h"
#include "verbs/faults.h"
#include "verbs/hotplug.h"

/* clang-format off */
#define FORWARD(type, name, target, parameters, arguments) \
    EXPORT(type, name, UNWRAP parameters) { return target arguments; }
/* The same, but it returns `failure` if `fault`, from verbs/faults.h, is not 0. */
#define FALLIBLE(type, name, target, parameters, arguments, fault, failure) \
    EXPORT(type, name, UNWRAP parameters) { return (fault) ? (failure) : target arguments; }
#define UNWRAP(...) __VA_ARGS__

FORWARD(int, ibv_close_device, device_close, (struct ibv_context *context), (context))
FALLIBLE(int, ibv_query_device, device_query,
         (struct ibv_context *context, struct ibv_device_attr *attr), (context, attr),
         fault_in_call(VERB_QUERY_DEVICE, context), errno)
/* Its callers may have the first version of the structure, which ends with `flags`. */
FALLIBLE(int, ibv_query_port, device_query_port,
         (struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr),
         (context, port, attr, offsetof(struct ibv_port_attr, flags) + sizeof attr->flags),
         fault_in_call(VERB_QUERY_PORT, context), errno)
FALLIBLE(int, ibv_query_gid, device_query_gid,
         (struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid), (context, port, index, gid),
         fault_in_call(VERB_QUERY_GID, context), -1)
FALLIBLE(int, _ibv_query_gid_ex, device_query_gid_ex,
         (struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags,
          size_t entry_size), (context, port, index, entry, flags, entry_size),
         fault_in_call(VERB_QUERY_GID, context), errno)
FALLIBLE(ssize_t, _ibv_query_gid_table, device_query_gid_table,
         (struct ibv_context *context, struct ibv_gid_entry *entries, size_t count, uint32_t flags, size_t entry_size),
         (context, entries, count, flags, entry_size), fault_in_call(VERB_QUERY_GID, context), -errno)
FALLIBLE(int, ibv_query_pkey, device_query_pkey,
         (struct ibv_context *context, uint8_t port, int index, __be16 *pkey), (context, port, index, pkey),
         fault_in_call(VERB_QUERY_PKEY, context), -1)
FORWARD(int, ibv_get_async_event, device_get_async_event,
        (struct ibv_context *context, struct ibv_async_event *event), (context, event))
FORWARD(void, ibv_ack_async_event, device_ack_async_event, (struct ibv_async_event *event), (event))

FALLIBLE(struct ibv_pd *, ibv_alloc_pd, device_alloc_pd, (struct ibv_context *context), (context),
         fault_in_call(VERB_ALLOC_PD, context), NULL)
FALLIBLE(int, ibv_dealloc_pd, device_dealloc_pd, (struct ibv_pd *pd), (pd), fault_in_call(VERB_DEALLOC_PD, pd), errno)
FALLIBLE(struct ibv_mr *, ibv_reg_mr, device_reg_mr, (struct ibv_pd *pd, void *address, size_t length, unsigned access),
         (pd, address, length, (uintptr_t)address, access), fault_in_call(VERB_REG_MR, pd), NULL)
FALLIBLE(struct ibv_mr *, ibv_reg_mr_iova2, device_reg_mr,
         (struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access),
         (pd, address, length, iova, access), fault_in_call(VERB_REG_MR, pd), NULL)
EXPORT_ALIAS(ibv_reg_mr_iova, ibv_reg_mr_iova2);
FALLIBLE(int, ibv_rereg_mr, device_rereg_mr,
         (struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address, size_t length, int access),
         (mr, flags, pd, address, length, access), fault_in_call(VERB_REREG_MR, mr), IBV_REREG_MR_ERR_CMD)
FALLIBLE(int, ibv_dereg_mr, device_dereg_mr, (struct ibv_mr *mr), (mr), fault_in_call(VERB_DEREG_MR, mr), errno)

FALLIBLE(struct ibv_comp_channel *, ibv_create_comp_channel, device_create_comp_channel,
         (struct ibv_context *context), (context), fault_in_call(VERB_CREATE_COMP_CHANNEL, context), NULL)
FALLIBLE(int, ibv_destroy_comp_channel, device_destroy_comp_channel, (struct ibv_comp_channel *channel), (channel),
         fault_in_call(VERB_DESTROY_COMP_CHANNEL, channel), errno)
FALLIBLE(struct ibv_cq *, ibv_create_cq, device_create_cq,
         (struct ibv_context *context, int entries, void *cq_context, struct ibv_comp_channel *channel, int vector),
         (context, entries, cq_context, channel, vector), fault_in_call(VERB_CREATE_CQ, context), NULL)
FALLIBLE(int, ibv_resize_cq, device_resize_cq, (struct ibv_cq *cq, int entries), (cq, entries),
         fault_in_call(VERB_RESIZE_CQ, cq), errno)
FALLIBLE(int, ibv_destroy_cq, device_destroy_cq, (struct ibv_cq *cq), (cq), fault_in_call(VERB_DESTROY_CQ, cq), errno)
FORWARD(int, ibv_get_cq_event, device_get_cq_event,
        (struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context), (channel, cq, cq_context))
FORWARD(void, ibv_ack_cq_events, device_ack_cq_events, (struct ibv_cq *cq, unsigned count), (cq, count))

FALLIBLE(struct ibv_srq *, ibv_create_srq, device_create_srq,
         (struct ibv_pd *pd, struct ibv_srq_init_attr *init), (pd, init), fault_in_call(VERB_CREATE_SRQ, pd), NULL)
FALLIBLE(int, ibv_modify_srq, device_modify_srq,
         (struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask), (srq, attr, mask),
         fault_in_call(VERB_MODIFY_SRQ, srq), errno)
FALLIBLE(int, ibv_query_srq, device_query_srq, (struct ibv_srq *srq, struct ibv_srq_attr *attr), (srq, attr),
         fault_in_call(VERB_QUERY_SRQ, srq), errno)
FALLIBLE(int, ibv_destroy_srq, device_destroy_srq, (struct ibv_srq *srq), (srq),
         fault_in_call(VERB_DESTROY_SRQ, srq), errno)

FALLIBLE(struct ibv_qp *, ibv_create_qp, device_create_qp,
         (struct ibv_pd *pd, struct ibv_qp_init_attr *init), (pd, init), fault_in_call(VERB_CREATE_QP, pd), NULL)
FORWARD(struct ibv_qp_ex *, ibv_qp_to_qp_ex, device_qp_to_qp_ex, (struct ibv_qp *qp), (qp))
FALLIBLE(int, ibv_modify_qp, device_modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask), (qp, attr, mask),
         fault_in_modify_qp(qp, attr, mask), errno)
FALLIBLE(int, ibv_query_qp, device_query_qp,
         (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init), (qp, attr, mask, init),
         fault_in_call(VERB_QUERY_QP, qp), errno)
FALLIBLE(int, ibv_destroy_qp, device_destroy_qp, (struct ibv_qp *qp), (qp), fault_in_call(VERB_DESTROY_QP, qp), errno)
FALLIBLE(int, ibv_attach_mcast, device_attach_mcast,
         (struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid), (qp, gid, lid),
         fault_in_call(VERB_ATTACH_MCAST, qp), errno)
FALLIBLE(int, ibv_detach_mcast, device_detach_mcast,
         (struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid), (qp, gid, lid),
         fault_in_call(VERB_DETACH_MCAST, qp), errno)

FALLIBLE(struct ibv_ah *, ibv_create_ah, device_create_ah, (struct ibv_pd *pd, struct ibv_ah_attr *attr), (pd, attr),
         fault_in_create_ah(pd, attr), NULL)
FORWARD(int, ibv_init_ah_from_wc, device_init_ah_from_wc,
        (struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh, struct ibv_ah_attr *attr),
        (context, port, wc, grh, attr))
FALLIBLE(int, ibv_destroy_ah, device_destroy_ah, (struct ibv_ah *ah), (ah), fault_in_call(VERB_DESTROY_AH, ah), errno)
/* clang-format on */

EXPORT(struct ibv_device **, ibv_get_device_list, int *count)
{
    unsigned configured = device_count();
    int found = 0;

    if (configured)
        device_name_note_list(__builtin_return_address(0));
    struct ibv_device **list = calloc(configured + 1, sizeof *list);
    for (unsigned i = 0; list && i < configured; i++)
        if (device_is_present(device_at(i)))
            list[found++] = device_listing(device_at(i));
    if (count)
        *count = found;
    return list;
}

EXPORT(void, ibv_free_device_list, struct ibv_device **list)
{
    free(list);
}

EXPORT(const char *, ibv_get_device_name, struct ibv_device *device)
{
    return device->name;
}

EXPORT(__be64, ibv_get_device_guid, struct ibv_device *device)
{
    return htobe64(device_of_listing(device)->guid);
}

/* The index by which RDMA netlink knows it. */
EXPORT(int, ibv_get_device_index, struct ibv_device *device)
{
    return (int)listing_kernel_index(device);
}

EXPORT(struct ibv_context *, ibv_open_device, struct ibv_device *device)
{
    device_name_note_open();
    struct ibv_context *context = device_open(device);
    if (!context)
        return NULL;
    verbs_get_ctx(context)->priv = loader_default_operations();
    quirks_apply(context, __builtin_return_address(0));
    return context;
}

/* A private symbol that ibv_devinfo and pyverbs import. It numbers types as sysfs does: 1 for RoCE v2, otherwise 0. */
EXPORT(int, ibv_query_gid_type, struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
    struct ibv_gid_entry entry = {0};
    int error = device_query_gid_ex(context, port, index, &entry, 0, sizeof entry);
    if (error && error != ENODATA)
        return hook_fail(error);
    *type = !error && entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return 0;
}

EXPORT(int, ibv_get_pkey_index, struct ibv_context *context, uint8_t port, __be16 pkey)
{
    __be16 listed;
    for (int index = 0; device_query_pkey(context, port, index, &listed) == 0; index++)
        if (listed == pkey)
            return index;
    return -1;
}

/* In units of 100 Mb/s. */
EXPORT(int, ibv_query_port_speed, struct ibv_context *context, uint32_t port, uint64_t *speed)
{
    struct ibv_port_attr attr;
    int error = port > UINT8_MAX ? EINVAL : fault_in_call(VERB_QUERY_PORT, context);
    if (!error)
        error = device_query_port(context, (uint8_t)port, &attr, sizeof attr);
    if (!error)
        *speed = port_speed(&attr).megabits / 100;
    return error;
}

EXPORT(struct ibv_ah *, ibv_create_ah_from_wc, struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port)
{
    struct ibv_ah_attr attr;
    if (device_init_ah_from_wc(pd->context, port, wc, grh, &attr) || fault_in_create_ah(pd, &attr))
        return NULL;
    return device_create_ah(pd, &attr);
}

/* Only a WRITE's last byte is promised to land last. */
EXPORT(int, ibv_query_qp_data_in_order, struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
    return 0;
}

/* Nothing is pinned, so fork needs no care. */
EXPORT(enum ibv_fork_status, ibv_is_fork_initialized, void)
{
    return IBV_FORK_UNNEEDED;
}

EXPORT(int, ibv_fork_init, void)
{
    return 0;
}
EXPORT_ALIAS(ibv_dontfork_range, ibv_fork_init);
EXPORT_ALIAS(ibv_dofork_range, ibv_fork_init);
