#include "ucma/route.h"

#include <errno.h>

#include "ucma/channel.h"

enum { FLOW_LABEL_MASK = 0xfffff, SELECT_EXACTLY = 2, SELECTOR_SHIFT = 6, VALUE_MASK = 0x1f, REVERSIBLE = 0x80 };

uint8_t route_largest_mtu(const struct device *device)
{
    return device->port.down ? 0 : (uint8_t)mtu_code(device_mtu(device));
}

static uint32_t flow_label_of(const struct cm_id *id)
{
    uint32_t label = id->source.any.sa_family == AF_INET6 ? ntohl(id->source.ipv6.sin6_flowinfo) & FLOW_LABEL_MASK : 0;
    return label ?: (31U * ntohs(id->source.ipv4.sin_port) + ntohs(id->destination.ipv4.sin_port)) & FLOW_LABEL_MASK;
}

static int announce_route(struct cm_id *id)
{
    if (!event_post(id, EVENT_ROUTE_RESOLVED, 0))
        return ENOMEM;
    id->state = ID_ROUTE_RESOLVED;
    return 0;
}

int route_resolve(struct cm_id *id)
{
    if (id->state != ID_ADDRESS_RESOLVED)
        return EINVAL;
    id->mtu = route_largest_mtu(id->device);
    if (!id->mtu)
        return event_post(id, EVENT_ROUTE_ERROR, -ENETDOWN) ? 0 : ENOMEM;
    id->flow_label = flow_label_of(id);
    if (id->has_ack_timeout)
        id->packet_lifetime = id->ack_timeout ? id->ack_timeout - 1 : 0;
    return announce_route(id);
}

int route_set(struct cm_id *id, const struct ibv_path_record *record)
{
    uint8_t mtu = record->mtu & VALUE_MASK;

    if (id->state != ID_ADDRESS_RESOLVED || memcmp(&record->dgid, &id->destination_gid, sizeof record->dgid) != 0 ||
        mtu < IBV_MTU_256 || mtu > route_largest_mtu(id->device))
        return EINVAL;
    id->mtu = mtu;
    id->flow_label = ntohl(record->flowlabel_hoplimit) >> 8 & FLOW_LABEL_MASK;
    id->type_of_service = record->tclass;
    id->service_level = ntohs(record->qosclass_sl) & 0xf;
    id->packet_lifetime = record->packetlifetime & VALUE_MASK;
    return announce_route(id);
}

static uint16_t lid_of(const struct cm_id *id, const struct gid *gid)
{
    return id->device->lid && gid_is_multicast(gid) ? LID_MULTICAST : device_lid_of(id->device, gid);
}

static uint8_t hop_limit_of(const struct cm_id *id)
{
    struct path path = {.source = id->source_gid, .destination = id->destination_gid, .hop_limit = DEFAULT_HOP_LIMIT};

    if (id->connection && id->connection->passive)
        return UINT8_MAX;
    if (id->mtu)
        device_follow_route(id->device, &path);
    return path.hop_limit;
}

struct ib_uverbs_ah_attr route_address_vector(const struct cm_id *id, const struct gid *destination)
{
    unsigned gid_index = MAX_GID_INDEXES; /* stays out of range if the address has gone */
    device_with_gid(&id->source_gid, &gid_index);

    struct ib_uverbs_ah_attr vector = {.grh = {.flow_label = id->flow_label,
                                               .sgid_index = (uint8_t)gid_index,
                                               .hop_limit = hop_limit_of(id),
                                               .traffic_class = id->type_of_service},
                                       .dlid = lid_of(id, destination),
                                       .sl = id->service_level,
                                       .is_global = true,
                                       .port_num = DEVICE_PORT};
    memcpy(vector.grh.dgid, destination, sizeof *destination);
    return vector;
}

int route_path(const struct cm_id *id, struct path *path)
{
    struct ib_uverbs_ah_attr vector = route_address_vector(id, &id->destination_gid);
    struct ibv_ah_attr attr = {.grh = {.flow_label = vector.grh.flow_label,
                                       .sgid_index = vector.grh.sgid_index,
                                       .hop_limit = vector.grh.hop_limit,
                                       .traffic_class = vector.grh.traffic_class},
                               .dlid = vector.dlid,
                               .sl = vector.sl,
                               .is_global = true,
                               .port_num = DEVICE_PORT};
    memcpy(&attr.grh.dgid, &id->destination_gid, sizeof attr.grh.dgid);
    return device_resolve_path(id->device, &attr, path, "rdma_connect");
}

struct ibv_path_record route_record(const struct cm_id *id)
{
    const union address *listener = id->connection && id->connection->passive ? &id->source : &id->destination;
    struct ibv_path_record record = {
        .service_id = htobe64(cm_service_id(id->space, ntohs(listener->ipv4.sin_port))),
        .dlid = htons(lid_of(id, &id->destination_gid)),
        .slid = htons(id->device->lid),
        .flowlabel_hoplimit = htonl(id->flow_label << 8 | hop_limit_of(id)),
        .tclass = id->type_of_service,
        .reversible_numpath = REVERSIBLE | 1,
        .pkey = DEFAULT_PKEY,
        .qosclass_sl = htons(id->service_level),
        .mtu = SELECT_EXACTLY << SELECTOR_SHIFT | id->mtu,
        .rate = SELECT_EXACTLY << SELECTOR_SHIFT,
        .packetlifetime = SELECT_EXACTLY << SELECTOR_SHIFT | id->packet_lifetime,
    };
    memcpy(&record.dgid, &id->destination_gid, sizeof record.dgid);
    memcpy(&record.sgid, &id->source_gid, sizeof record.sgid);
    return record;
}

struct ib_user_path_rec route_user_record(const struct cm_id *id)
{
    struct ib_user_path_rec record = {
        .dlid = htons(lid_of(id, &id->destination_gid)),
        .slid = htons(id->device->lid),
        .flow_label = htonl(id->flow_label),
        .reversible = true,
        .mtu = id->mtu,
        .pkey = DEFAULT_PKEY,
        .hop_limit = hop_limit_of(id),
        .traffic_class = id->type_of_service,
        .numb_path = 1,
        .sl = id->service_level,
        .mtu_selector = SELECT_EXACTLY,
        .rate_selector = SELECT_EXACTLY,
        .packet_life_time_selector = SELECT_EXACTLY,
        .packet_life_time = id->packet_lifetime,
    };
    memcpy(record.dgid, &id->destination_gid, sizeof record.dgid);
    memcpy(record.sgid, &id->source_gid, sizeof record.sgid);
    return record;
}
