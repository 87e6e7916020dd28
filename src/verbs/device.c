/* The devices and their interfaces. */
#include "verbs/device.h"

#include <netinet/in.h>
#include <stdio.h>

#include "base/bytes.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/context.h"
#include "verbs/hotplug.h"
#include "verbs/mr.h"
#include "verbs/profile.h"
#include "verbs/qp.h"
#include "wire/mad.h"

static struct device devices[MAX_DEVICES];
static unsigned count;

/* The same in every process on the host. Namespaces may repeat a MAC or an address, but seldom both. */
static uint64_t make_guid(const struct netdev *netdev)
{
    uint64_t state = (uint64_t)get_be16(netdev->mac) << 32 | get_be32(netdev->mac + 2);
    state = random_next(&state) ^ get_be64(netdev->gids[0].raw);
    state = random_next(&state) ^ get_be64(netdev->gids[0].raw + 8);
    return (uint64_t)0x02 << 56 | random_next(&state) >> 8; /* locally administered */
}

static struct gid loopback_address(unsigned index)
{
    return gid_from_ipv4(&(uint32_t){htonl(INADDR_LOOPBACK + index)});
}

static bool is_of_further_device(const struct gid *gid)
{
    for (unsigned index = 1; index < settings()->loopback_devices; index++) {
        struct gid address = loopback_address(index);
        if (gid_equal(gid, &address))
            return true;
    }
    return false;
}

/* Under --devices, the further devices take one address of 127.0.0.0/8 each, and the first keeps all others. */
static int query_interface(unsigned index, struct netdev *netdev)
{
    int error = netdev_query(settings()->netdevs[index], netdev);
    if (error || settings()->loopback_devices <= 1)
        return error;

    struct netdev all = *netdev;
    netdev->gid_count = 0;
    if (index > 0)
        netdev_add_address(netdev, (struct gid[]){loopback_address(index)}, 8);
    for (unsigned i = 0; index == 0 && i < all.gid_count; i++)
        if (!is_of_further_device(&all.gids[i]))
            netdev_add_address(netdev, &all.gids[i], all.prefix_lengths[i]);
    return 0;
}

static void lay_out_gids(struct device *device)
{
    if (profile_is_on() && settings()->link == LINK_ROCE)
        gid_table_init_as_linux(&device->gids, &device->netdev, (unsigned)profile_get(PROFILE_GIDS_PER_ADDRESS),
                                (unsigned)profile_get(PROFILE_GID_TABLE_LENGTH));
    else
        gid_table_init(&device->gids, &device->netdev);
}

static void name_device(struct device *device, unsigned index)
{
    const char *prefix = settings()->name[0] ? settings()->name : profile_name_prefix();
    struct ibv_device *ibv = &device->ibv;

    snprintf(ibv->name, sizeof ibv->name, "%s%u", prefix, index);
    snprintf(ibv->dev_name, sizeof ibv->dev_name, "uverbs%u", index);
    snprintf(ibv->dev_path, sizeof ibv->dev_path, "/sys/class/infiniband_verbs/uverbs%u", index);
    snprintf(ibv->ibdev_path, sizeof ibv->ibdev_path, "/sys/class/infiniband/%s%u", prefix, index);
    if (index > 0 && settings()->loopback_devices)
        snprintf(device->label, sizeof device->label, "lo:%u", index);
    else
        memcpy(device->label, device->netdev.name, sizeof device->label);
}

static bool add_device(const char *interface)
{
    struct device *device = &devices[count];

    int error = query_interface(count, &device->netdev);
    if (error) {
        log_print(LOG_ERROR, "cannot use interface %s: %s", interface, strerror(error));
        return false;
    }
    device->lid = device_lid_of(device, &device->netdev.gids[0]);
    if (settings()->link != LINK_ROCE && !device->lid) {
        log_print(LOG_ERROR, "%s has no IPv4 address whose host part is a LID (1 to %d): use --link roce", interface,
                  LID_MAX_UNICAST);
        return false;
    }
    struct ibv_device *ibv = &device->ibv;
    ibv->node_type = IBV_NODE_CA;
    ibv->transport_type = IBV_TRANSPORT_IB;
    name_device(device, count);
    device->guid = make_guid(&device->netdev);
    lay_out_gids(device);
    device->port.down = !device->netdev.up;
    device->port.name = ibv->name;
    device->port.index = count++;
    return true;
}

unsigned device_count(void)
{
    static _Atomic bool listed;
    if (listed)
        return count;

    CONTROL_SCOPE();
    if (settings()->error[0])
        log_print(LOG_ERROR, "%s", settings()->error);
    bool complete = !settings()->error[0];
    for (unsigned i = 0; !listed && complete && i < settings()->netdev_count; i++)
        complete = add_device(settings()->netdevs[i]);
    /* Half a list would give the devices other names than the user expects. The next call tries again. */
    listed = complete;
    if (!complete)
        count = 0;
    return count;
}

struct device *device_at(unsigned index)
{
    return &devices[index];
}

struct device *device_with_gid(const struct gid *gid, unsigned *gid_index)
{
    for (struct device *device = devices; device < devices + device_count(); device++) {
        int index = gid_table_find(&device->gids, gid);
        if (index < 0 || !device_is_present(device))
            continue;
        if (gid_index)
            *gid_index = (unsigned)index;
        return device;
    }
    return NULL;
}

uint16_t device_lid_of(const struct device *device, const struct gid *gid)
{
    return settings()->link == LINK_ROCE ? 0 : netdev_lid(&device->netdev, gid);
}

uint32_t device_mtu(const struct device *device)
{
    return MAX(frame_largest_mtu(settings()->link, device->netdev.mtu), 256);
}

/* Returns the error of the first address, since that is the one that programs use by default. */
static int open_addresses(struct device *device)
{
    int first_error = 0;

    worker_lock(adapter_worker());
    link_move_groups(&adapter_worker()->links, &device->port, device->netdev.index);
    for (unsigned i = 0; i < device->gids.size && !first_error; i++) {
        const struct gid *gid = gid_table_at(&device->gids, i);
        int error = gid ? link_add_address(&adapter_worker()->links, &device->port, gid, device->netdev.index) : 0;
        first_error = i == 0 ? error : 0;
    }
    worker_unlock_and_wake(adapter_worker());
    return first_error;
}

int device_start(struct device *device)
{
    if (device->started)
        return 0;
    int error = adapter_join();
    if (!error)
        error = open_addresses(device);
    device->started = !error;
    return error;
}

static void raise_port_event(struct device *device, enum ibv_event_type type)
{
    LIST_EACH (struct context, context, &device->contexts, node)
        event_raise(&context->async, &context->port_events, type);
}

static void take_interface(struct device *device, const struct netdev *fresh)
{
    bool changed = gid_table_update(&device->gids, fresh);
    bool made_anew = fresh->index != device->netdev.index;
    uint16_t old_lid = device->lid;

    device->netdev = *fresh;
    device->lid = device_lid_of(device, &fresh->gids[0]);
    if ((changed || made_anew) && device->started)
        open_addresses(device);
    if (changed)
        raise_port_event(device, IBV_EVENT_GID_CHANGE);
    if (device->lid != old_lid)
        raise_port_event(device, IBV_EVENT_LID_CHANGE);
}

int device_refresh(struct device *device)
{
    struct netdev fresh;

    int error = query_interface(device->port.index, &fresh);
    if (error == ENODEV)
        device->netdev.up = false;
    if (!error)
        take_interface(device, &fresh);
    bool down = !device->netdev.up || device->forced_down;
    if (atomic_exchange(&device->port.down, down) != down) {
        if (down)
            port_count(&device->port, COUNTER_LINK_DOWNED, 1);
        raise_port_event(device, down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
    }
    return error;
}

uint64_t device_counter(const struct device *device, enum counter counter)
{
    CONTROL_SCOPE();
    uint64_t total = port_counter(&device->port, counter);

    LIST_EACH (struct context, context, &device->contexts, node)
        LIST_EACH (struct object, object, &context->objects, node)
            if (object->class->kind == OBJECT_QP)
                total += verbs_qp_counter(CONTAINER_OF(object, struct verbs_qp, object), counter);
    return total;
}

void devices_after_fork(void)
{
    for (struct device *device = devices; device < devices + count; device++) {
        device->started = false;
        for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
            device->port.counters[counter] = 0;
    }
    mrs_after_fork();
    contexts_after_fork();
}

void device_send_mad(const struct path *path, const uint8_t mad[256])
{
    struct device *device = device_with_gid(&path->source, NULL);
    struct packet packet = mad_packet(mad);
    struct link_route route = {0};
    struct span payload;

    if (!device || device->port.down || !link_find_route(&adapter_worker()->links, &route, path, QPN_GSI))
        return;
    /* An answer's path is its request's turned round, which says nothing of the way back. */
    struct path routed = *path;
    device_follow_route(device, &routed);
    span_of_own(&payload, mad, MAD_SIZE);
    /* A disconnect must not overtake the ACK of the last message. */
    device_flush();
    link_send(&route, &routed, &packet, &payload);
    link_flush(&adapter_worker()->links);
    port_count(&device->port, COUNTER_SENT_PACKETS, 1);
}
