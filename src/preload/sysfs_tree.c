/* Names and formats follow Documentation/ABI/stable/sysfs-class-infiniband in Linux. */
#include "preload/sysfs_tree.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

#include "device/device.h"
#include "os/control.h"
#include "os/settings.h"
#include "preload/speed.h"
#include "transport/counters.h"
#include "wire/bytes.h"

/* How many nodes an entry stands for. Their names are the entry's name with something appended. */
enum repeat { ONCE, PER_DEVICE, PER_DEVICE_NAME, PER_GID, PER_USED_GID, PER_COUNTER, PER_INTERFACE };

/* What a file may show. */
struct facts {
    const struct node *node;
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    struct netdev netdev;
};

struct entry {
    const char *name; /* NULL ends a list */
    mode_t type;
    enum repeat repeat;
    const struct entry *children;
    const char *constant;
    void (*show)(char *text, const struct facts *facts);
};

/* Defines a function that prints `facts`. */
#define SHOW(name, ...)                                                                                                \
    static void name(char *text, const struct facts *facts)                                                            \
    {                                                                                                                  \
        snprintf(text, SYSFS_TEXT_SIZE, __VA_ARGS__);                                                                  \
    }

#define GUID_FORMAT "%04x:%04x:%04x:%04x"
#define GUID_PARTS(at) get_be16(at), get_be16((at) + 2), get_be16((at) + 4), get_be16((at) + 6)
#define COUNT(name) device_counter(facts->node->device, COUNTER_##name)

SHOW(show_name, "%s\n", facts->node->device->ibv.name)
SHOW(show_firmware, "%.63s\n", facts->device.fw_ver)
SHOW(show_node_guid, GUID_FORMAT "\n", GUID_PARTS((const uint8_t *)&facts->device.node_guid))
SHOW(show_image_guid, GUID_FORMAT "\n", GUID_PARTS((const uint8_t *)&facts->device.sys_image_guid))
SHOW(show_interface, "%s\n", facts->netdev.name)
SHOW(show_interface_path, "/sys/class/net/%s", facts->netdev.name)
SHOW(show_state, "%s\n", facts->port.state == IBV_PORT_ACTIVE ? "4: ACTIVE" : "1: DOWN")
SHOW(show_physical_state, "%s\n", facts->port.state == IBV_PORT_ACTIVE ? "5: LinkUp" : "3: Disabled")
SHOW(show_link_layer, "%s\n", facts->port.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand")
SHOW(show_gid_type, "%s\n", facts->port.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE v2" : "IB/RoCE v1")
SHOW(show_lid, "0x%x\n", facts->port.lid)
SHOW(show_lid_mask_count, "%u\n", facts->port.lmc)
SHOW(show_manager_lid, "0x%x\n", facts->port.sm_lid)
SHOW(show_manager_level, "%u\n", facts->port.sm_sl)
SHOW(show_capabilities, "0x%08x\n", facts->port.port_cap_flags)
SHOW(show_link_downs, "%" PRIu64 "\n", COUNT(LINK_DOWNED))
SHOW(show_bad_pkeys, "%" PRIu64 "\n", COUNT(BAD_PKEY))
SHOW(show_damaged_packets, "%" PRIu64 "\n", COUNT(BAD_ICRC))
SHOW(show_discards, "%" PRIu64 "\n", COUNT(SEND_ERRORS))
SHOW(show_counter, "%" PRIu64 "\n", device_counter(facts->node->device, facts->node->index))
SHOW(show_sent_packets, "%" PRIu64 "\n", COUNT(SENT_PACKETS))
SHOW(show_received_packets, "%" PRIu64 "\n", COUNT(RECEIVED_PACKETS))
SHOW(show_sent_words, "%" PRIu64 "\n", COUNT(SENT_BYTES) / 4)
SHOW(show_received_words, "%" PRIu64 "\n", COUNT(RECEIVED_BYTES) / 4)

static void show_rate(char *text, const struct facts *facts)
{
    struct port_speed speed = port_speed(&facts->port);
    snprintf(text, SYSFS_TEXT_SIZE, "%u%s Gb/sec (%uX %s)\n", speed.megabits / 1000, speed.megabits % 1000 ? ".5" : "",
             speed.lanes, speed.generation);
}

static bool read_gid(const struct device *device, unsigned index, struct gid *gid)
{
    CONTROL_SCOPE();
    return device_gid(device, index, gid);
}

static void show_gid(char *text, const struct facts *facts)
{
    struct gid gid;
    read_gid(facts->node->device, facts->node->index, &gid);
    snprintf(text, SYSFS_TEXT_SIZE, GUID_FORMAT ":" GUID_FORMAT "\n", GUID_PARTS(gid.raw), GUID_PARTS(gid.raw + 8));
}

/* clang-format off */
#define DIRECTORY(name, repeat, ...) {name, S_IFDIR, repeat, .children = (const struct entry[]){__VA_ARGS__, {0}}}
#define CONSTANT(name, repeat, text) {name, S_IFREG, repeat, .constant = text "\n"}
#define LIVE(name, repeat, function) {name, S_IFREG, repeat, .show = function}

static const struct entry port_entries[] = {
    LIVE("cap_mask", ONCE, show_capabilities),
    DIRECTORY("counters", ONCE,
        LIVE("link_downed", ONCE, show_link_downs),
        LIVE("port_rcv_constraint_errors", ONCE, show_bad_pkeys),
        LIVE("port_rcv_data", ONCE, show_received_words),
        LIVE("port_rcv_errors", ONCE, show_damaged_packets),
        LIVE("port_rcv_packets", ONCE, show_received_packets),
        LIVE("port_xmit_data", ONCE, show_sent_words),
        LIVE("port_xmit_discards", ONCE, show_discards),
        LIVE("port_xmit_packets", ONCE, show_sent_packets)),
    DIRECTORY("gid_attrs", ONCE,
        DIRECTORY("ndevs", ONCE, LIVE("", PER_USED_GID, show_interface)),
        DIRECTORY("types", ONCE, LIVE("", PER_USED_GID, show_gid_type))),
    DIRECTORY("gids", ONCE, LIVE("", PER_GID, show_gid)),
    DIRECTORY("hw_counters", ONCE, LIVE("", PER_COUNTER, show_counter)),
    LIVE("lid", ONCE, show_lid),
    LIVE("lid_mask_count", ONCE, show_lid_mask_count),
    LIVE("link_layer", ONCE, show_link_layer),
    LIVE("phys_state", ONCE, show_physical_state),
    DIRECTORY("pkeys", ONCE, CONSTANT("0", ONCE, "0xffff")),
    LIVE("rate", ONCE, show_rate),
    LIVE("sm_lid", ONCE, show_manager_lid),
    LIVE("sm_sl", ONCE, show_manager_level),
    LIVE("state", ONCE, show_state),
    {0},
};

static const struct entry roots[] = {
    DIRECTORY("/sys/class/infiniband", ONCE,
        DIRECTORY("", PER_DEVICE_NAME,
            DIRECTORY("device", ONCE,
                DIRECTORY("net", ONCE, {"", S_IFLNK, PER_INTERFACE, .show = show_interface_path}),
                CONSTANT("numa_node", ONCE, "-1")),
            LIVE("fw_ver", ONCE, show_firmware),
            LIVE("node_desc", ONCE, show_name),
            LIVE("node_guid", ONCE, show_node_guid),
            CONSTANT("node_type", ONCE, "1: CA"),
            LIVE("parent", ONCE, show_interface),
            DIRECTORY("ports", ONCE, {"1", S_IFDIR, ONCE, .children = port_entries}),
            LIVE("sys_image_guid", ONCE, show_image_guid))),
    DIRECTORY("/sys/class/infiniband_verbs", ONCE,
        CONSTANT("abi_version", ONCE, "6"),
        DIRECTORY("uverbs", PER_DEVICE,
            CONSTANT("abi_version", ONCE, "1"),
            LIVE("ibdev", ONCE, show_name))),
    DIRECTORY("/dev/infiniband", ONCE,
        {"rdma_cm", S_IFCHR, .repeat = ONCE},
        {"uverbs", S_IFCHR, .repeat = PER_DEVICE}),
};
/* clang-format on */

static void gather(const struct node *node, struct facts *facts)
{
    CONTROL_SCOPE();
    facts->node = node;
    device_attributes(node->device, &facts->device);
    device_port_attributes(node->device, &facts->port);
    facts->netdev = node->device->netdev;
}

void sysfs_text(const struct node *node, char text[SYSFS_TEXT_SIZE])
{
    snprintf(text, SYSFS_TEXT_SIZE, "%s", node->entry->constant ?: "");
    if (!node->entry->show)
        return;
    struct facts facts;
    gather(node, &facts);
    node->entry->show(text, &facts);
}

bool sysfs_root(struct node *node)
{
    for (size_t i = 0; i < ARRAY_SIZE(roots); i++)
        if (strcmp(node->path, roots[i].name) == 0) {
            node->entry = &roots[i];
            node->device = NULL;
            node->index = 0;
            node->type = S_IFDIR;
            return true;
        }
    return false;
}

/* The GID table may have holes. These count and number the entries that are in use. */
static unsigned count_used_gids(const struct device *device)
{
    unsigned count = 0;
    struct gid gid;
    for (unsigned index = 0; index < MAX_GIDS; index++)
        if (read_gid(device, index, &gid))
            count++;
    return count;
}

static unsigned used_gid_index(const struct device *device, unsigned position)
{
    struct gid gid;
    for (unsigned index = 0; index < MAX_GIDS; index++)
        if (read_gid(device, index, &gid) && position-- == 0)
            return index;
    return 0;
}

static unsigned count_nodes(const struct node *parent, enum repeat repeat)
{
    struct facts facts;
    switch (repeat) {
    case PER_DEVICE:
    case PER_DEVICE_NAME:
        return device_count();
    case PER_GID:
        return MAX_GIDS;
    case PER_USED_GID:
        gather(parent, &facts); /* refreshes the table */
        return count_used_gids(parent->device);
    case PER_COUNTER:
        return COUNTER_COUNT;
    default:
        return 1;
    }
}

/* `number` is room for the result, if that is one. */
static const char *name_suffix(const struct node *node, char number[static 12])
{
    switch (node->entry->repeat) {
    case ONCE:
        return "";
    case PER_DEVICE_NAME:
        return node->device->ibv.name;
    case PER_COUNTER:
        return counter_names[node->index];
    case PER_INTERFACE:
        return settings()->netdevs[node->device->index];
    default:
        snprintf(number, 12, "%u", node->index);
        return number;
    }
}

bool sysfs_child(const struct node *parent, unsigned position, struct node *child)
{
    const struct entry *entry = parent->entry->children;
    for (unsigned count; entry->name && position >= (count = count_nodes(parent, entry->repeat)); entry++)
        position -= count;
    if (!entry->name)
        return false;

    if (entry->repeat == PER_USED_GID)
        position = used_gid_index(parent->device, position);
    bool chooses_device = entry->repeat == PER_DEVICE || entry->repeat == PER_DEVICE_NAME;
    *child = (struct node){entry, chooses_device ? device_at(position) : parent->device, position, entry->type, ""};
    char number[12];
    snprintf(child->path, sizeof child->path, "%.256s/%s%s", parent->path, entry->name, name_suffix(child, number));
    return true;
}
