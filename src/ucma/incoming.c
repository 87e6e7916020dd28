#include "ucma/incoming.h"

#include <errno.h>

#include "cm/answers.h"
#include "diag/explain.h"
#include "diag/text.h"
#include "os/log.h"
#include "ucma/address.h"
#include "ucma/channel.h"
#include "ucma/manager.h"
#include "ucma/route.h"
#include "ucma/unanswered.h"
#include "verbs/qp.h"

static uint8_t copy_private_data(uint8_t *out, const struct cm_message *message, size_t offset)
{
    size_t size = cm_private_data_size(message->type) - offset;
    memcpy(out, message->private_data + offset, size);
    return (uint8_t)size;
}

/* The program sees the two depths from its own side. */
static void describe_offer(struct rdma_ucm_event_resp *response, const struct cm_message *message, uint32_t qpn)
{
    struct rdma_ucm_conn_param *parameters = &response->param.conn;

    *parameters = (struct rdma_ucm_conn_param){.qp_num = qpn,
                                               .srq = message->srq,
                                               .responder_resources = message->initiator_depth,
                                               .initiator_depth = message->responder_resources,
                                               .flow_control = message->flow_control,
                                               .retry_count = message->retry_count,
                                               .rnr_retry_count = message->rnr_retry_count};
    parameters->private_data_len =
        copy_private_data(parameters->private_data, message, message->type == CM_REQ ? CM_IP_HEADER_SIZE : 0);
    response->ece = (struct rdma_ucm_ece){message->ece_vendor, message->ece_options};
}

static uint8_t passive_qp_type(const struct cm_message *request)
{
    if (request->type == CM_SIDR_REQ)
        return IBV_QPT_UD;
    if (request->transport == CM_EXTENDED && request->extended_transport == 1)
        return IBV_QPT_XRC_RECV;
    if (request->transport == CM_UC)
        return IBV_QPT_UC;
    return request->transport == CM_RC ? IBV_QPT_RC : 0;
}

static enum reject_reason check_path(struct device *device, const struct path *path, const struct cm_message *request)
{
    static struct log_limit limit;

    if (path->format != settings()->link)
        return REJECT_BAD_TRANSPORT;
    if (!gid_equal(&request->local_gid, &path->source) || !gid_equal(&request->remote_gid, &path->destination))
        return REJECT_BAD_GID;
    uint8_t largest = route_largest_mtu(device);
    if (request->mtu >= IBV_MTU_256 && request->mtu <= largest)
        return 0;
    if (log_limit_allows(&limit))
        log_print(LOG_WARN, "rejected %s: its path MTU of %u does not fit %s; give both interfaces the same MTU",
                  gid_text(&path->source).text, 128U << request->mtu, device->netdev.name);
    return REJECT_BAD_MTU;
}

/* Why the request must be refused, or 0. */
static enum reject_reason check_request(const struct cm_id *listener, const struct path *path,
                                        const struct cm_message *request)
{
    struct device *device = device_with_gid(&path->destination, NULL);
    uint8_t qp_type = passive_qp_type(request);

    if (!listener || listener->state != ID_LISTENING ||
        request->service_id != cm_service_id(listener->space, listener->binding.port))
        return REJECT_BAD_SERVICE_ID;
    if (!qp_type)
        return REJECT_BAD_TRANSPORT;
    if (!device || !cm_binding_accepts(&listener->binding, &path->destination) ||
        (listener->qp_type && listener->qp_type != qp_type))
        return REJECT_CONSUMER;
    return request->type == CM_REQ ? check_path(device, path, request) : 0;
}

static void take_route(struct cm_id *id, const struct cm_id *listener, const struct path *path,
                       const struct cm_message *request, uint16_t peer_port)
{
    id->device = device_with_gid(&path->destination, NULL);
    id->source_gid = path->destination;
    id->destination_gid = path->source;
    id->source = address_from_gid(&id->source_gid, listener->binding.port, id->device);
    id->destination = address_from_gid(&id->destination_gid, peer_port, id->device);
    id->has_ack_timeout = listener->has_ack_timeout;
    id->ack_timeout = listener->ack_timeout;
    id->type_of_service = request->traffic_class;
    id->flow_label = request->flow_label;
    id->service_level = request->service_level;
    id->mtu = request->mtu;
    id->packet_lifetime = request->ack_timeout ? request->ack_timeout - 1 : 0;
    id->state = ID_CONNECTING;
}

static void announce_request(struct event *event, struct cm_id *id, const struct cm_message *request)
{
    struct rdma_ucm_ud_param *datagram = &event->response.param.ud;

    event->request = id;
    event->response.id = id->handle;
    event->id->waiting_requests++;
    id->is_unread = true;
    if (request->type == CM_REQ)
        describe_offer(&event->response, request, request->qpn);
    else
        datagram->private_data_len = copy_private_data(datagram->private_data, request, CM_IP_HEADER_SIZE);
}

void incoming_request(struct cm_id *listener, const struct path *path, const struct cm_message *request)
{
    struct cm *machine = manager_machine();
    struct path back = cm_reverse_path(path);
    struct cm_ip_header header;
    enum reject_reason reason = check_request(listener, path, request);

    if (!reason && !cm_ip_header_parse(&header, request->private_data))
        reason = REJECT_CONSUMER;
    if (reason) {
        struct cm_message refusal = cm_refusal(request, reason);
        machine->operations->send(machine, &back, &refusal);
        return;
    }
    /* As on Linux, a request that finds the backlog full is dropped, so that the peer tries again. */
    if (listener->waiting_requests >= listener->backlog)
        return;
    struct cm_id *id = id_create(listener->channel, listener->space, passive_qp_type(request));
    if (!id)
        return;
    take_route(id, listener, path, request, header.source_port);
    id->connection = cm_admit(machine, &back, request, id);
    struct event *event = id->connection ? event_post(listener, EVENT_CONNECT_REQUEST, 0) : NULL;
    if (event)
        announce_request(event, id, request);
    else
        id_destroy(id);
}

static void report_datagram_reply(struct cm_id *id, const struct cm_message *reply)
{
    struct event *event = event_post(id, reply->status ? EVENT_UNREACHABLE : EVENT_ESTABLISHED, reply->status);
    if (!event)
        return;
    struct rdma_ucm_ud_param *parameters = &event->response.param.ud;
    parameters->private_data_len = copy_private_data(parameters->private_data, reply, 0);
    if (reply->status)
        return;
    parameters->qp_num = reply->qpn;
    parameters->qkey = reply->qkey;
    parameters->ah_attr = route_address_vector(id, &id->destination_gid);
}

static void report_reply(struct cm_id *id, const struct cm_message *reply)
{
    /* librdmacm moves the QP, confirms, and makes this ESTABLISHED. */
    struct event *event = event_post(id, EVENT_CONNECT_RESPONSE, 0);
    if (event)
        describe_offer(&event->response, reply, cm_reply_qpn(id->connection));
}

static void report_refusal(struct cm_id *id, const struct cm_message *refusal)
{
    static struct log_limit limit;

    if (refusal->status == REJECT_BAD_TRANSPORT && log_limit_allows(&limit))
        log_print(LOG_WARN,
                  "%s rejected the connection's transport: this process uses --link %s. Give both ends the same --link "
                  "and QP type.",
                  gid_text(&id->destination_gid).text, link_format_name(settings()->link));
    if (refusal->status == REJECT_BAD_SERVICE_ID)
        log_print(LOG_INFO, "nobody listens on RDMA port %u of %s", ntohs(id->destination.ipv4.sin_port),
                  gid_text(&id->destination_gid).text);
    struct event *event = event_post(id, EVENT_REJECTED, refusal->status);
    if (event)
        event->response.param.conn.private_data_len =
            copy_private_data(event->response.param.conn.private_data, refusal, 0);
}

static void note_disconnection(uint32_t qp_number)
{
    struct verbs_qp *vqp = verbs_qp_find(qp_number);

    if (vqp)
        explain_disconnected(&vqp->diag);
}

void incoming_report(struct cm_connection *connection, enum cm_event event, const struct cm_message *message)
{
    struct cm_id *id = connection->owner;

    /* librdmacm cannot take events for a request until it has been accepted. */
    if (connection->passive && !id->context)
        return;
    switch (event) {
    case CM_EVENT_REPLY:
        (id_is_datagram(id) ? report_datagram_reply : report_reply)(id, message);
        break;
    case CM_EVENT_REJECTED:
        report_refusal(id, message);
        break;
    case CM_EVENT_UNREACHABLE:
        unanswered_explain_timeout(connection);
        event_post(id, EVENT_UNREACHABLE, -ETIMEDOUT);
        break;
    case CM_EVENT_ESTABLISHED:
        event_post(id, EVENT_ESTABLISHED, 0);
        break;
    case CM_EVENT_DISCONNECTED:
        note_disconnection(cm_local_qpn(connection));
        event_post(id, EVENT_DISCONNECTED, 0);
        break;
    case CM_EVENT_DISCONNECT_UNANSWERED:
        event_post(id, EVENT_DISCONNECTED, -ETIMEDOUT);
        break;
    case CM_EVENT_TIME_WAIT_OVER:
        event_post(id, EVENT_TIMEWAIT_EXIT, 0);
        break;
    }
}
