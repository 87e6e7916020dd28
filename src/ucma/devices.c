#include "ucma/devices.h"

#include "os/settings.h"
#include "ucma/address.h"
#include "ucma/channel.h"
#include "ucma/manager.h"
#include "verbs/hotplug.h"

/* The hardware addresses as last seen, by the device's index. */
static uint8_t macs[MAX_DEVICES][sizeof((struct netdev *)NULL)->mac];

/* librdmacm cannot take events for a request until it has been accepted. */
static void tell(struct cm_id *id, enum id_event event)
{
    if (id->context)
        event_post(id, event, 0);
}

/* As in Linux, only the handle is left. A listener on the wildcard address has no device, and goes on. */
static void remove_id(struct cm_id *id, void *device)
{
    if (id->device != device)
        return;
    tell(id, EVENT_DEVICE_REMOVAL);
    if (id->connection)
        manager_release(id->connection);
    address_unbind(id);
    id->connection = NULL;
    id->binding.port = 0;
    id->device = NULL;
    id->state = ID_REMOVED;
}

static void remove_device(struct device *device)
{
    channels_each_id(remove_id, device);
}

struct review {
    bool has_new_mac[MAX_DEVICES];
    /* The last address that was looked for, since thousands of IDs may share one, and its interface or 0. */
    struct gid address;
    unsigned interface;
};

/* An address that is only deleted has not moved. Nor has a link-local one, which many interfaces may have. */
static bool is_elsewhere(const struct cm_id *id, struct review *review)
{
    if (gid_is_link_local(&id->source_gid))
        return false;
    if (!gid_equal(&review->address, &id->source_gid)) {
        review->address = id->source_gid;
        review->interface = 0;
        netdev_find_address(&review->address, &review->interface);
    }
    return review->interface && review->interface != id->device->netdev.index;
}

static void review_id(struct cm_id *id, void *data)
{
    struct review *review = data;

    if (!id->device)
        return;
    bool is_in_place = gid_table_find(&id->device->gids, &id->source_gid) >= 0;
    bool moves = !is_in_place && !id->address_moved && is_elsewhere(id, review);
    id->address_moved = !is_in_place && (id->address_moved || moves);
    if (moves || review->has_new_mac[id->device->port.index])
        tell(id, EVENT_ADDR_CHANGE);
}

static bool take_mac(const struct device *device)
{
    uint8_t *known = macs[device->port.index];
    bool is_new = memcmp(known, device->netdev.mac, sizeof *macs) != 0;

    memcpy(known, device->netdev.mac, sizeof *macs);
    return is_new;
}

static void review_ids(void)
{
    struct review review = {0};

    for (unsigned i = 0; i < device_count(); i++)
        review.has_new_mac[i] = take_mac(device_at(i));
    channels_each_id(review_id, &review);
}

void devices_follow(void)
{
    static const struct device_client client = {remove_device, review_ids};

    for (unsigned i = 0; i < device_count(); i++)
        take_mac(device_at(i));
    hotplug_set_client(&client);
}
