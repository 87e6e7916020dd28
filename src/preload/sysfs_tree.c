/* Names and formats follow Documentation/ABI/stable/sysfs-class-infiniband and testing/sysfs-bus-pci in Linux. */
#include "preload/sysfs_tree.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "base/bytes.h"
#include "os/control.h"
#include "os/settings.h"
#include "preload/pci.h"
#include "preload/real_file.h"
#include "preload/speed.h"
#include "verbs/device.h"
#include "verbs/hotplug.h"
#include "verbs/profile.h"

enum { UVERBS_MAJOR = 231, UVERBS_FIRST_MINOR = 192, MISC_MAJOR = 10, RDMA_CM_MINOR = 58 };

/* How many nodes an entry stands for. Their names are the entry's name with something appended. */
enum repeat {
    ONCE,
    PER_DEVICE,
    PER_DEVICE_NAME,
    PER_FUNCTION,
    PER_GID,
    PER_USED_GID,
    PER_COUNTER,
    /* One node, named after the device that it is under, or after the PCI root. */
    OWN_NUMBER,
    OWN_NAME,
    OWN_INTERFACE,
    PCI_ROOT,
};

/* What a file may show. */
struct facts {
    const struct node *node;
    size_t size; /* of the room for the text */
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
    size_t binary_size; /* 0 for text */
    void (*show)(char *text, const struct facts *facts);
};

/* Defines a function that prints `facts`. */
#define SHOW(name, ...)                                                                                                \
    static void name(char *text, const struct facts *facts)                                                            \
    {                                                                                                                  \
        snprintf(text, facts->size, __VA_ARGS__);                                                                      \
    }

#define GUID_FORMAT "%04x:%04x:%04x:%04x"
#define GUID_PARTS(at) get_be16(at), get_be16((at) + 2), get_be16((at) + 4), get_be16((at) + 6)
#define COUNT(name) device_counter(facts->node->device, COUNTER_##name)
#define NAME facts->node->device->ibv.name
#define INDEX facts->node->device->port.index
#define ADDRESS pci_address(INDEX).text
#define FUNCTION pci_root_name().text, ADDRESS

SHOW(link_to_class_device, "../../devices/%s/%s/infiniband/%s", FUNCTION, NAME)
SHOW(link_to_verbs_device, "../../devices/%s/%s/infiniband_verbs/uverbs%u", FUNCTION, INDEX)
SHOW(link_to_own_function, "../../../%s", ADDRESS)
SHOW(link_from_bus, "../../../devices/%s/%s", FUNCTION)
SHOW(link_from_interface, "/sys/devices/%s/%s", FUNCTION)
SHOW(link_from_real_function, "/sys/devices/%s/%s/%s", FUNCTION, facts->node->entry->name)
SHOW(link_to_interface, "/sys/class/net/%s", facts->netdev.name)

SHOW(show_pci_vendor, "0x%04x\n", pci_vendor())
SHOW(show_pci_device, "0x%04x\n", pci_device())
SHOW(show_pci_class, "0x%06x\n", pci_class())
#define ALIAS_FORMAT "pci:v%08Xd%08Xsv%08Xsd%08Xbc%02Xsc%02Xi00\n"
#define ALIAS_PARTS pci_vendor(), pci_device(), pci_vendor(), pci_device(), pci_class() >> 16, pci_class() >> 8 & 0xff
SHOW(show_pci_alias, ALIAS_FORMAT, ALIAS_PARTS)
SHOW(show_pci_uevent,
     "PCI_CLASS=%04X\nPCI_ID=%04X:%04X\nPCI_SUBSYS_ID=%04X:%04X\nPCI_SLOT_NAME=%s\nMODALIAS=" ALIAS_FORMAT, pci_class(),
     pci_vendor(), pci_device(), pci_vendor(), pci_device(), ADDRESS, ALIAS_PARTS)
/* Six regions and the ROM, each with its first address, last address and flags. The flags mean 64-bit memory. */
#define NO_REGION "0x0000000000000000 0x0000000000000000 0x0000000000000000\n"
SHOW(show_pci_regions,
     "0x%016" PRIx64 " 0x%016" PRIx64
     " 0x0000000000140204\n" NO_REGION NO_REGION NO_REGION NO_REGION NO_REGION NO_REGION,
     pci_region_start(INDEX), pci_region_start(INDEX) + 0xfff)

SHOW(show_verbs_number, "%u:%u\n", UVERBS_MAJOR, UVERBS_FIRST_MINOR + INDEX)
SHOW(show_uevent, "NAME=%s\n", NAME)
SHOW(show_hardware, "0x%x\n", facts->device.hw_ver)
SHOW(show_name, "%s\n", NAME)
SHOW(show_firmware, "%.63s\n", facts->device.fw_ver)
SHOW(show_node_guid, GUID_FORMAT "\n", GUID_PARTS((const uint8_t *)&facts->device.node_guid))
SHOW(show_image_guid, GUID_FORMAT "\n", GUID_PARTS((const uint8_t *)&facts->device.sys_image_guid))
SHOW(show_interface, "%s\n", facts->netdev.name)
SHOW(show_state, "%s\n", facts->port.state == IBV_PORT_ACTIVE ? "4: ACTIVE" : "1: DOWN")
SHOW(show_physical_state, "%s\n", facts->port.state == IBV_PORT_ACTIVE ? "5: LinkUp" : "3: Disabled")
SHOW(show_link_layer, "%s\n", facts->port.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand")
SHOW(show_gid_type, "%s\n",
     device_gid_type(facts->node->device, facts->node->index) == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1")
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
    snprintf(text, facts->size, "%u%s Gb/sec (%uX %s)\n", speed.megabits / 1000, speed.megabits % 1000 ? ".5" : "",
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
    snprintf(text, facts->size, GUID_FORMAT ":" GUID_FORMAT "\n", GUID_PARTS(gid.raw), GUID_PARTS(gid.raw + 8));
}

static void show_cpu_list(char *text, const struct facts *facts)
{
    pci_local_cpu_list(text, facts->size);
}

static void show_cpu_mask(char *text, const struct facts *facts)
{
    pci_local_cpu_mask(text, facts->size);
}

static void show_pci_config(char *text, const struct facts *facts)
{
    uint8_t config[PCI_CONFIG_SIZE + 1] = {0};
    pci_config(config);
    memcpy(text, config, MIN(sizeof config, facts->size));
}

/* clang-format off */
#define DIRECTORY(name, repeat, ...) {name, S_IFDIR, repeat, .children = (const struct entry[]){__VA_ARGS__, {0}}}
#define CONSTANT(name, repeat, text) {name, S_IFREG, repeat, .constant = text "\n"}
#define LIVE(name, repeat, function) {name, S_IFREG, repeat, .show = function}
#define LINK(name, repeat, function) {name, S_IFLNK, repeat, .show = function}
#define FIXED_LINK(name, target) {name, S_IFLNK, ONCE, .constant = target}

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

static const struct entry device_entries[] = {
    CONSTANT("board_id", ONCE, "uroce"),
    LINK("device", ONCE, link_to_own_function),
    LIVE("fw_ver", ONCE, show_firmware),
    CONSTANT("hca_type", ONCE, "uroce"),
    LIVE("hw_rev", ONCE, show_hardware),
    LIVE("node_desc", ONCE, show_name),
    LIVE("node_guid", ONCE, show_node_guid),
    CONSTANT("node_type", ONCE, "1: CA"),
    LIVE("parent", ONCE, show_interface),
    DIRECTORY("ports", ONCE, {"1", S_IFDIR, ONCE, .children = port_entries}),
    FIXED_LINK("subsystem", "../../../../../class/infiniband"),
    LIVE("sys_image_guid", ONCE, show_image_guid),
    LIVE("uevent", ONCE, show_uevent),
    {0},
};

/* The PCIe link is wide enough not to limit the port's rate in anybody's estimate. */
static const struct entry function_entries[] = {
    LIVE("class", ONCE, show_pci_class),
    {"config", S_IFREG, ONCE, .binary_size = PCI_CONFIG_SIZE, .show = show_pci_config},
    CONSTANT("current_link_speed", ONCE, "16.0 GT/s PCIe"),
    CONSTANT("current_link_width", ONCE, "16"),
    LIVE("device", ONCE, show_pci_device),
    CONSTANT("enable", ONCE, "1"),
    DIRECTORY("infiniband", ONCE, {"", S_IFDIR, OWN_NAME, .children = device_entries}),
    DIRECTORY("infiniband_verbs", ONCE,
        DIRECTORY("uverbs", OWN_NUMBER,
            CONSTANT("abi_version", ONCE, "1"),
            LIVE("dev", ONCE, show_verbs_number),
            LINK("device", ONCE, link_to_own_function),
            LIVE("ibdev", ONCE, show_name))),
    CONSTANT("irq", ONCE, "0"),
    LIVE("local_cpulist", ONCE, show_cpu_list),
    LIVE("local_cpus", ONCE, show_cpu_mask),
    CONSTANT("max_link_speed", ONCE, "16.0 GT/s PCIe"),
    CONSTANT("max_link_width", ONCE, "16"),
    LIVE("modalias", ONCE, show_pci_alias),
    DIRECTORY("net", ONCE, LINK("", OWN_INTERFACE, link_to_interface)),
    CONSTANT("numa_node", ONCE, "-1"),
    LIVE("resource", ONCE, show_pci_regions),
    CONSTANT("revision", ONCE, "0x00"),
    FIXED_LINK("subsystem", "../../../bus/pci"),
    LIVE("subsystem_device", ONCE, show_pci_device),
    LIVE("subsystem_vendor", ONCE, show_pci_vendor),
    LIVE("uevent", ONCE, show_pci_uevent),
    LIVE("vendor", ONCE, show_pci_vendor),
    {0},
};

/* Real directories, and what the tree adds to them. */
static const struct entry real_directories[] = {
    DIRECTORY("/sys/devices", ONCE,
        DIRECTORY("", PCI_ROOT, {"", S_IFDIR, PER_FUNCTION, .children = function_entries})),
    DIRECTORY("/sys/bus/pci/devices", ONCE, LINK("", PER_FUNCTION, link_from_bus)),
    DIRECTORY("/sys/class", ONCE,
        DIRECTORY("infiniband", ONCE, LINK("", PER_DEVICE_NAME, link_to_class_device)),
        DIRECTORY("infiniband_verbs", ONCE,
            CONSTANT("abi_version", ONCE, "6"),
            LINK("uverbs", PER_DEVICE, link_to_verbs_device))),
    DIRECTORY("/dev", ONCE,
        DIRECTORY("infiniband", ONCE,
            {"rdma_cm", S_IFCHR, .repeat = ONCE},
            {"uverbs", S_IFCHR, .repeat = PER_DEVICE})),
};

/* A device's interface gets our function if it has none. If it has one, that stays and gets our folders. */
static const struct entry interface_entries[] = {LINK("device", ONCE, link_from_interface), {0}};
static const struct entry real_function_entries[] = {
    LINK("infiniband", ONCE, link_from_real_function),
    LINK("infiniband_verbs", ONCE, link_from_real_function),
    {0},
};
/* clang-format on */

static void gather(const struct node *node, struct facts *facts)
{
    CONTROL_SCOPE();
    device_attributes(node->device, &facts->device);
    device_port_attributes(node->device, &facts->port);
    facts->netdev = node->device->netdev;
}

size_t sysfs_text(const struct node *node, char *text, size_t size)
{
    snprintf(text, size, "%s", node->entry->constant ?: "");
    if (node->entry->show) {
        struct facts facts = {.node = node, .size = size};
        gather(node, &facts);
        node->entry->show(text, &facts);
    }
    return node->entry->binary_size ? MIN(node->entry->binary_size, size - 1) : strlen(text);
}

dev_t sysfs_device_number(const struct node *node)
{
    if (node->device)
        return makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + node->device->port.index);
    return makedev(MISC_MAJOR, RDMA_CM_MINOR);
}

bool path_is_within(const char *path, const char *directory)
{
    size_t length = strlen(directory);
    return strncmp(path, directory, length) == 0 && (!path[length] || path[length] == '/');
}

bool sysfs_is_named_in(const char *path)
{
    for (const char *found = path; (found = strstr(found, "device")); found++)
        if ((found == path || found[-1] == '/') && path_is_within(found, "device"))
            return true;
    return strstr(path, "infiniband") || pci_may_be_named_in(path);
}

bool sysfs_hides(const char *directory, const char *name)
{
    static const char *const classes[] = {"infiniband", "infiniband_verbs", "infiniband_mad", "infiniband_cm"};
    static const char *const places[] = {"/sys/class", "/sys/devices", "/sys/bus"};
    bool is_rdma_class = false;

    if (strcmp(directory, "/dev") == 0)
        return strcmp(name, "infiniband") == 0;
    for (size_t i = 0; i < ARRAY_SIZE(classes); i++)
        is_rdma_class |= strcmp(name, classes[i]) == 0;
    for (size_t i = 0; is_rdma_class && i < ARRAY_SIZE(places); i++)
        if (path_is_within(directory, places[i]))
            return true;
    return false;
}

static bool is_folder_of(const char *path, const char *interface)
{
    const char *name = strrchr(path, '/');
    return name - path >= 4 && strncmp(name - 4, "/net", 4) == 0 && strcmp(name + 1, interface) == 0;
}

/* What the tree adds to a real directory, if anything, and the device that it describes if it is only one. */
static const struct entry *added_entries(const char *path, struct device **device)
{
    *device = NULL;
    for (size_t i = 0; i < ARRAY_SIZE(real_directories); i++)
        if (strcmp(path, real_directories[i].name) == 0)
            return real_directories[i].children;
    if (!path_is_within(path, "/sys"))
        return NULL;

    for (unsigned i = 0; i < settings()->netdev_count; i++) {
        const char *interface = settings()->netdevs[i];
        const struct entry *added = NULL;
        if (is_folder_of(path, interface) && !real_file_exists("%s/device", path))
            added = interface_entries;
        else if (real_file_exists("%s/net/%s/device", path, interface))
            added = real_function_entries;
        if (added && i < device_count() && device_is_present(device_at(i))) {
            *device = device_at(i);
            return added;
        }
    }
    return NULL;
}

/* The GID table may have holes, and an adapter has only some of the counters. */
static bool is_listed(const struct device *device, enum repeat repeat, unsigned index)
{
    struct gid gid;
    return repeat == PER_COUNTER ? profile_counter_name(index) != NULL : read_gid(device, index, &gid);
}

static unsigned end_of_indexes(enum repeat repeat)
{
    return repeat == PER_COUNTER ? COUNTER_COUNT : MAX_GID_INDEXES;
}

static unsigned count_listed(const struct device *device, enum repeat repeat)
{
    unsigned count = 0;
    for (unsigned index = 0; index < end_of_indexes(repeat); index++)
        if (is_listed(device, repeat, index))
            count++;
    return count;
}

static unsigned listed_index(const struct device *device, enum repeat repeat, unsigned position)
{
    for (unsigned index = 0; index < end_of_indexes(repeat); index++)
        if (is_listed(device, repeat, index) && position-- == 0)
            return index;
    return 0;
}

static bool is_per_device(enum repeat repeat)
{
    return repeat == PER_DEVICE || repeat == PER_DEVICE_NAME || repeat == PER_FUNCTION;
}

static unsigned count_nodes(const struct device *device, enum repeat repeat)
{
    switch (repeat) {
    case PER_GID:
        return (unsigned)profile_get(PROFILE_GID_TABLE_LENGTH);
    case PER_USED_GID:
    case PER_COUNTER:
        return count_listed(device, repeat);
    default:
        return is_per_device(repeat) ? present_device_count() : 1;
    }
}

static void append_suffix(struct node *node)
{
    char *end = strchr(node->path, '\0');
    size_t room = sizeof node->path - strlen(node->path);

    switch (node->entry->repeat) {
    case ONCE:
        break;
    case PER_DEVICE:
    case OWN_NUMBER:
        snprintf(end, room, "%u", node->device->port.index);
        break;
    case PER_DEVICE_NAME:
    case OWN_NAME:
        snprintf(end, room, "%s", node->device->ibv.name);
        break;
    case PER_FUNCTION:
        snprintf(end, room, "%s", pci_address(node->device->port.index).text);
        break;
    case PER_GID:
    case PER_USED_GID:
        snprintf(end, room, "%u", node->index);
        break;
    case PER_COUNTER:
        snprintf(end, room, "%s", profile_counter_name(node->index));
        break;
    case OWN_INTERFACE:
        snprintf(end, room, "%s", settings()->netdevs[node->device->port.index]);
        break;
    case PCI_ROOT:
        snprintf(end, room, "%s", pci_root_name().text);
        break;
    }
}

bool sysfs_child(const struct node *parent, unsigned position, struct node *child)
{
    struct device *device = parent->type ? parent->device : NULL;
    const struct entry *entry = parent->type ? parent->entry->children : added_entries(parent->path, &device);
    if (!entry)
        return false;
    for (unsigned count; entry->name && position >= (count = count_nodes(device, entry->repeat)); entry++)
        position -= count;
    if (!entry->name)
        return false;

    if (entry->repeat == PER_USED_GID || entry->repeat == PER_COUNTER)
        position = listed_index(device, entry->repeat, position);
    if (is_per_device(entry->repeat))
        device = present_device_at(position);
    *child = (struct node){entry, device, position, entry->type, ""};
    snprintf(child->path, sizeof child->path, "%.400s/%s", parent->path, entry->name);
    append_suffix(child);
    return true;
}
