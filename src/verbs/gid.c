/* A port's GID table. */
#include "os/settings.h"
#include "verbs/adapter.h"
#include "verbs/context.h"
#include "verbs/profile.h"
#include "verbs/query.h"

bool device_gid(const struct device *device, unsigned index, struct gid *gid)
{
    return gid_table_show(&device->gids, index, gid);
}

enum ibv_gid_type device_gid_type(const struct device *device, unsigned index)
{
    if (settings()->link != LINK_ROCE)
        return IBV_GID_TYPE_IB;
    return device->gids.entries[index].roce_v1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
}

static int read_gid(struct ibv_context *context, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags,
                    size_t entry_size)
{
    struct device *device = context_of(context)->device;
    bool roce = settings()->link == LINK_ROCE;
    int length = (int)profile_get(PROFILE_GID_TABLE_LENGTH);
    struct gid gid;

    if (flags || entry_size < sizeof *entry)
        return refuse(EINVAL, "ibv_query_gid_ex", "flags must be 0, and entry whole");
    if (index >= (unsigned)length)
        return refuse_probe(EINVAL, "ibv_query_gid", "index is %d, but gid_tbl_len is %d", (int)index, length);
    if (!device_gid(device, index, &gid)) {
        device->read_empty_gid = true;
        return errno = ENODATA;
    }
    device->read_used_gid = true;
    struct ibv_gid_entry ours = {.gid_index = index,
                                 .port_num = DEVICE_PORT,
                                 .gid_type = device_gid_type(device, index),
                                 .ndev_ifindex = roce ? device->netdev.index : 0};
    memcpy(&ours.gid, &gid, sizeof ours.gid);
    copy_out(entry, entry_size, &ours, sizeof ours);
    return 0;
}

int device_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                        uint32_t flags, size_t entry_size)
{
    CONTROL_SCOPE();
    if (check_port(port, "ibv_query_gid"))
        return EINVAL;
    adapter_refresh_if_stopped();
    return read_gid(context, index, entry, flags, entry_size);
}

/* An unused entry reads as zeros. */
int device_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry = {0};

    int error = device_query_gid_ex(context, port, (uint32_t)index, &entry, 0, sizeof entry);
    if (error && error != ENODATA)
        return -1;
    *gid = entry.gid;
    return 0;
}

ssize_t device_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t max_entries,
                               uint32_t flags, size_t entry_size)
{
    CONTROL_SCOPE();
    adapter_refresh_if_stopped();
    unsigned indexes[MAX_GID_INDEXES], count = 0;

    for (unsigned index = 0; index < MAX_GID_INDEXES; index++)
        if (gid_table_at(&context_of(context)->device->gids, index))
            indexes[count++] = index;
    if (max_entries < MAX(count, 1))
        return -refuse_probe(EINVAL, "ibv_query_gid_table", "max_entries is %zu, but there are %u GIDs", max_entries,
                             count);
    for (unsigned i = 0; i < count; i++)
        if (read_gid(context, indexes[i], (void *)((char *)entries + i * entry_size), flags, entry_size))
            return -EINVAL;
    return count;
}
