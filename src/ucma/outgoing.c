#include "ucma/outgoing.h"

#include <errno.h>

#include "os/clock.h"
#include "ucma/manager.h"
#include "ucma/route.h"

enum { MAX_RETRY_COUNT = 7, EXTENDED_XRC = 1 };

static uint8_t ack_delay_of(const struct device *device)
{
    struct ibv_device_attr attr;
    device_attributes(device, &attr);
    return attr.local_ca_ack_delay;
}

/* The fields that a REQ and a REP have in common. */
static struct cm_message offer_from(const struct cm_id *id, const struct rdma_ucm_conn_param *parameters,
                                    const struct rdma_ucm_ece *ece)
{
    return (struct cm_message){.guid = id->device->guid,
                               .qpn = parameters->qp_num & QPN_MASK,
                               .starting_psn = id->starting_psn,
                               .ece_vendor = ece->vendor_id,
                               .ece_options = ece->attr_mod,
                               .pkey = DEFAULT_PKEY,
                               .responder_resources = parameters->responder_resources,
                               .initiator_depth = parameters->initiator_depth,
                               .flow_control = parameters->flow_control != 0,
                               .srq = parameters->srq != 0,
                               .retry_count = MIN(parameters->retry_count, MAX_RETRY_COUNT),
                               .rnr_retry_count = MIN(parameters->rnr_retry_count, MAX_RETRY_COUNT),
                               .ack_delay = ack_delay_of(id->device)};
}

static void describe_route(struct cm_message *request, const struct cm_id *id, const struct path *path)
{
    request->mtu = id->mtu;
    request->local_gid = id->source_gid;
    request->remote_gid = id->destination_gid;
    request->local_lid = path->source_lid ?: PERMISSIVE_LID;
    request->remote_lid = path->destination_lid ?: PERMISSIVE_LID;
    request->flow_label = id->flow_label;
    request->traffic_class = id->type_of_service;
    request->hop_limit = path->hop_limit;
    request->service_level = id->service_level;
    request->ack_timeout = cm_ack_timeout(id->packet_lifetime + 1, request->ack_delay);
}

static int set_transport(struct cm_message *request, uint8_t qp_type)
{
    request->type = qp_type == IBV_QPT_UD ? CM_SIDR_REQ : CM_REQ;
    if (qp_type == IBV_QPT_UC) {
        request->transport = CM_UC;
    } else if (qp_type == IBV_QPT_XRC_SEND) {
        request->transport = CM_EXTENDED;
        request->extended_transport = EXTENDED_XRC;
        request->responder_resources = 0;
    } else if (qp_type != IBV_QPT_RC && qp_type != IBV_QPT_UD) {
        return EINVAL;
    }
    return 0;
}

static int add_private_data(struct cm_message *message, size_t offset, const struct rdma_ucm_conn_param *parameters)
{
    if (offset + parameters->private_data_len > cm_private_data_size(message->type))
        return EINVAL;
    memcpy(message->private_data + offset, parameters->private_data, parameters->private_data_len);
    return 0;
}

int outgoing_connect(struct cm_id *id, const struct rdma_ucm_connect *command)
{
    if (id->state != ID_ROUTE_RESOLVED || !command->conn_param.valid || gid_is_multicast(&id->destination_gid))
        return EINVAL;
    struct cm_message request = offer_from(id, &command->conn_param, &command->ece);
    struct path path;
    int error = set_transport(&request, id->qp_type);
    if (!error)
        error = add_private_data(&request, CM_IP_HEADER_SIZE, &command->conn_param);
    if (!error)
        error = route_path(id, &path);
    if (error)
        return error;

    struct cm_ip_header header = {id->source_gid, id->destination_gid, id->binding.port};
    cm_ip_header_build(request.private_data, &header);
    request.service_id = cm_service_id(id->space, ntohs(id->destination.ipv4.sin_port));
    describe_route(&request, id, &path);
    request.tcp_port = manager_request_tcp_port(id, &path);
    id->connection = cm_connect(manager_machine(), &path, &request, id, clock_now());
    if (!id->connection)
        return ENOMEM;
    id->state = ID_CONNECTING;
    return 0;
}

int outgoing_accept(struct cm_id *id, const struct rdma_ucm_accept *command)
{
    if (!id->connection)
        return EINVAL;
    if (!command->conn_param.valid)
        return cm_confirm(id->connection) ? 0 : EINVAL;

    struct cm_message reply = offer_from(id, &command->conn_param, &command->ece);
    reply.type = id_is_datagram(id) ? CM_SIDR_REP : CM_REP;
    if (id_is_datagram(id)) {
        reply.qkey = id->qkey;
    } else if (id->qp_type == IBV_QPT_XRC_RECV) {
        reply.eec = reply.qpn;
        reply.qpn = reply.initiator_depth = 0;
    }
    reply.tcp_port = manager_reply_tcp_port(id);
    int error = add_private_data(&reply, 0, &command->conn_param);
    if (error || !cm_accept(id->connection, &reply, clock_now()))
        return EINVAL;
    id->context = command->uid;
    return 0;
}

int outgoing_reject(struct cm_id *id, const struct rdma_ucm_reject *command)
{
    enum reject_reason reason = command->reason ?: REJECT_CONSUMER;
    size_t size = command->private_data_len;

    if (!id->connection || (reason != REJECT_CONSUMER && reason != REJECT_VENDOR_OPTION) ||
        size > cm_private_data_size(id_is_datagram(id) ? CM_SIDR_REP : CM_REJ))
        return EINVAL;
    return cm_reject(id->connection, reason, command->private_data, size, clock_now()) ? 0 : EINVAL;
}

int outgoing_disconnect(struct cm_id *id)
{
    /* Linux finds nothing to disconnect on a device's listener, and says no more. */
    if (id->state == ID_LISTENING && id->device)
        return 0;
    if (!id->connection)
        return EINVAL;
    cm_disconnect(id->connection, clock_now());
    return 0;
}

int outgoing_notify(struct cm_id *id, uint32_t event)
{
    if (!id->connection || event != IBV_EVENT_COMM_EST)
        return EINVAL;
    if (id->connection->state == CM_ESTABLISHED)
        return EISCONN;
    return cm_notify_established(id->connection, clock_now()) ? 0 : EINVAL;
}
