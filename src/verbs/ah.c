#include "verbs/ah.h"

#include "base/bytes.h"
#include "diag/loopback.h"
#include "os/log.h"
#include "os/neighbour.h"
#include "verbs/adapter.h"
#include "verbs/pd.h"
#include "verbs/profile.h"

enum { MAX_SERVICE_LEVEL = 15 };

/* As in Linux's rdma_addr_find_l2_eth_by_grh. */
#define NEIGHBOUR_TIMEOUT MILLISECONDS(1000)

static int refuse_gid_index(const struct device *device, unsigned index, const char *verb)
{
    return refuse(EINVAL, verb, "grh.sgid_index is %u, but that GID index of %s is empty; indexes in use: %s", index,
                  device->ibv.name, gid_table_indexes(&device->gids).text);
}

/* Many programs take an empty GID, their own or the peer's, to mean that they should use LIDs. */
static int refuse_missing_gid(const struct device *device, bool is_global, const char *verb)
{
    const char *fault = is_global ? "grh.dgid is all zeros" : "RoCE needs is_global and the peer's GID";
    struct gid_indexes_text in_use = gid_table_indexes(&device->gids);

    if (device->read_empty_gid && !device->read_used_gid)
        return refuse(EINVAL, verb, "%s, and the GID index that the program read is empty; indexes in use on %s: %s",
                      fault, device->ibv.name, in_use.text);
    if (is_global || device->read_used_gid)
        return refuse(EINVAL, verb, "%s; the peer may have chosen an empty GID index (indexes in use on %s: %s)%s",
                      fault, device->ibv.name, in_use.text, is_global ? "" : ", or the program may need --link ib");
    return refuse(EINVAL, verb, "%s; for a program that uses LIDs, add --link ib", fault);
}

static int find_destination(const struct device *device, const struct ibv_ah_attr *attr, struct path *path,
                            const char *verb)
{
    static const struct gid none;

    if (attr->is_global)
        memcpy(&path->destination, &attr->grh.dgid, sizeof path->destination);
    if (gid_is_ipv4(&path->source))
        path->destination = gid_behind_link_local(&path->destination);
    if (gid_is_multicast(&path->destination) && gid_is_ipv4(&path->source))
        path->destination = gid_ipv4_group(&path->destination);
    if (gid_equal(&path->destination, &none)) {
        if (path->format == LINK_ROCE)
            return refuse_missing_gid(device, attr->is_global, verb);
        if (!netdev_gid_of_lid(&device->netdev, attr->dlid, &path->destination))
            return refuse(EINVAL, verb, "no address on the subnet has that dlid");
    }
    if (gid_is_ipv4(&path->source) != gid_is_ipv4(&path->destination))
        return refuse(EINVAL, verb, "grh.sgid_index and grh.dgid are of different IP versions");
    return 0;
}

/* An adapter has only its own port. Without --adapter, the kernel may choose another interface. */
static int find_route(const struct device *device, const struct path *path, struct route *route)
{
    if (profile_is_on())
        return netdev_route_through(&path->source, &device->netdev, &path->destination, route);
    return netdev_route_from(&path->source, device->netdev.index, &path->destination, route);
}

int device_await_neighbour(const struct device *device, const struct path *path, const char *verb)
{
    struct neighbour_search search;

    if (!profile_is_on() || path->format != LINK_ROCE || gid_is_multicast(&path->destination) ||
        gid_table_find(&device->gids, &path->destination) >= 0)
        return 0;
    int error = neighbour_search_start(&search, &device->netdev, &path->source, &path->destination);
    if (error)
        return refuse(error, verb, "%s has no route to %s, and an adapter uses only its own interface, %s",
                      device->ibv.name, gid_text(&path->destination).text, device->netdev.name);
    control_unlock();
    bool found = neighbour_search_wait(&search, NEIGHBOUR_TIMEOUT);
    control_lock();
    if (found)
        return 0;
    return refuse(ETIMEDOUT, verb, "cannot reach %s: its next hop, %s, does not answer on %s, the only interface of %s",
                  gid_text(&path->destination).text, gid_text(&search.next_hop).text, device->netdev.name,
                  device->ibv.name);
}

/* As in Linux, a RoCE unicast address takes its route's hop limit, whatever the program asked for. */
void device_follow_route(const struct device *device, struct path *path)
{
    struct route route;
    uint8_t hop_limit = 0;

    if (gid_is_multicast(&path->destination))
        return;
    /* Asking the kernel is slow, and no router lies on the way to a device's own address. */
    if (!device_with_gid(&path->destination, NULL) && find_route(device, path, &route) == 0) {
        path->own_interface = !route.local && route.index == device->netdev.index;
        hop_limit = netdev_hop_limit(&route, &path->destination);
    }
    if (path->format == LINK_ROCE)
        path->hop_limit = hop_limit ?: DEFAULT_HOP_LIMIT;
}

int device_resolve_path(const struct device *device, const struct ibv_ah_attr *attr, struct path *path,
                        const char *verb)
{
    /* Without a GRH, packets come from the address that the port's LID stands for. */
    const struct gid *source =
        attr->is_global ? gid_table_at(&device->gids, attr->grh.sgid_index) : &device->netdev.gids[0];

    if (attr->port_num != DEVICE_PORT)
        return refuse(EINVAL, verb, "the address has port_num %u; the only port is 1", attr->port_num);
    if (!source)
        return refuse_gid_index(device, attr->grh.sgid_index, verb);
    *path = (struct path){.source = *source,
                          .format = settings()->link,
                          .hop_limit = attr->is_global && attr->grh.hop_limit ? attr->grh.hop_limit : DEFAULT_HOP_LIMIT,
                          .traffic_class = attr->is_global ? attr->grh.traffic_class & ~ECN_MASK : 0,
                          .flow_label = attr->is_global ? attr->grh.flow_label : 0,
                          .global = attr->is_global};
    if (path->format != LINK_ROCE) {
        path->source_lid = device->lid;
        path->destination_lid = attr->dlid;
        path->service_level = attr->sl & MAX_SERVICE_LEVEL;
    }
    int error = find_destination(device, attr, path, verb);
    if (error)
        return error;
    device_follow_route(device, path);
    loopback_check_path(&adapter_worker()->links, path);
    return 0;
}

static int destroy(struct object *object)
{
    return device_destroy_ah(&CONTAINER_OF(object, struct ah, object)->ibv);
}

static const struct object_class ah_class = {"address handle", OBJECT_AH, LIMIT_AH, destroy, NULL};

struct ibv_ah *device_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    CONTROL_SCOPE();
    if (object_check(pd, OBJECT_PD, "ibv_create_ah"))
        return NULL;
    struct device *device = context_of(pd->context)->device;
    struct path path;

    if (device_resolve_path(device, attr, &path, "ibv_create_ah") ||
        device_await_neighbour(device, &path, "ibv_create_ah"))
        return NULL;
    errno = device_start(device);
    if (errno)
        return NULL;
    struct ah *ah = OBJECT_NEW(struct ah, &ah_class, pd->context);
    if (!ah)
        return NULL;
    ah->ibv = (struct ibv_ah){pd->context, pd, ah->object.handle};
    ah->path = path;
    pd_of(pd)->object.users++;
    worker_lock(adapter_worker());
    worker_prepare_path(adapter_worker(), &path, device->netdev.index);
    worker_unlock(adapter_worker());
    return &ah->ibv;
}

int device_destroy_ah(struct ibv_ah *ah)
{
    CONTROL_SCOPE();
    if (object_check(ah, OBJECT_AH, "ibv_destroy_ah"))
        return errno;
    pd_of(ah->pd)->object.users--;
    OBJECT_DELETE(CONTAINER_OF(ah, struct ah, ibv));
    return 0;
}

/* Reads the 40 bytes that a UD receive starts with. */
static bool parse_network_header(const uint8_t *header, struct path *path)
{
    const uint8_t *ipv4 = header + GRH_SIZE - IPV4_HEADER_SIZE;

    if (header[0] >> 4 == 6) {
        *path =
            (struct path){.traffic_class = (uint8_t)(get_be32(header) >> 20), .flow_label = get_be32(header) & 0xfffff};
        memcpy(&path->source, header + 8, sizeof path->source);
        memcpy(&path->destination, header + 24, sizeof path->destination);
        return true;
    }
    *path = (struct path){gid_from_ipv4(ipv4 + 12), gid_from_ipv4(ipv4 + 16), .traffic_class = ipv4[1]};
    return ipv4[0] >> 4 == 4;
}

/* The GID to answer from. A group is answered from the first address of its family. */
static int answering_index(const struct device *device, const struct gid *destination)
{
    if (gid_is_multicast(destination))
        return gid_table_find_family(&device->gids, destination);
    return gid_table_find(&device->gids, destination);
}

int device_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
                           struct ibv_ah_attr *attr)
{
    CONTROL_SCOPE();
    struct path path;

    /* ibv_create_ah_from_wc takes it from a PD, where the program may have overwritten it. */
    if (!context_is_open(context)) {
        refuse(EINVAL, "ibv_init_ah_from_wc", "there is no open context at %p", (void *)context);
        return -1;
    }
    *attr = (struct ibv_ah_attr){.dlid = wc->slid, .sl = settings()->link == LINK_ROCE ? 0 : wc->sl, .port_num = port};
    if (!(wc->wc_flags & IBV_WC_GRH))
        return 0;
    int index = grh && parse_network_header((const uint8_t *)grh, &path)
                    ? answering_index(context_of(context)->device, &path.destination)
                    : -1;
    if (index < 0) {
        refuse(EINVAL, "ibv_init_ah_from_wc", "grh is not the header of a packet to this device");
        return -1;
    }
    attr->is_global = true;
    attr->grh = (struct ibv_global_route){.flow_label = path.flow_label,
                                          .sgid_index = (uint8_t)index,
                                          .hop_limit = 255,
                                          .traffic_class = path.traffic_class};
    memcpy(&attr->grh.dgid, &path.source, sizeof path.source);
    return 0;
}
