#include "ucma/qp_attributes.h"

#include <errno.h>

#include "transport/key.h"
#include "ucma/route.h"

static const struct cm_message *peer_offer(const struct cm_connection *connection)
{
    return connection->passive ? &connection->request : &connection->reply;
}

/* Each side takes its depths from the other's offer until it has made its own final. */
static uint8_t responder_resources(const struct cm_connection *connection)
{
    if (connection->passive)
        return connection->reply.type ? connection->reply.responder_resources : connection->request.initiator_depth;
    return connection->reply.type ? connection->reply.initiator_depth : connection->request.responder_resources;
}

static uint8_t initiator_depth(const struct cm_connection *connection)
{
    if (connection->passive && connection->reply.type)
        return connection->reply.initiator_depth;
    return peer_offer(connection)->responder_resources;
}

static void for_init(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
    attr->qp_attr_mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (id_is_datagram(id) ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (id_is_datagram(id)) {
        attr->qkey = id->qkey;
    } else if (id->connection) {
        attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
        if (responder_resources(id->connection))
            attr->qp_access_flags |= ACCESS_REMOTE_ANY;
    }
}

static void for_ready_to_receive(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
    attr->qp_attr_mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    attr->ah_attr = route_address_vector(id, &id->destination_gid);
    attr->path_mtu = id->mtu;
    attr->dest_qp_num = cm_remote_qpn(id->connection);
    attr->rq_psn = id->starting_psn;
    if (id->qp_type == IBV_QPT_RC || id->qp_type == IBV_QPT_XRC_RECV) {
        attr->qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        attr->max_dest_rd_atomic = responder_resources(id->connection);
    }
}

static uint8_t ack_timeout(const struct cm_id *id)
{
    const struct cm_connection *connection = id->connection;

    if (id->has_ack_timeout)
        return id->ack_timeout;
    if (connection->passive)
        return connection->request.ack_timeout;
    return cm_ack_timeout(id->packet_lifetime + 1, connection->reply.ack_delay);
}

static void for_ready_to_send(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
    const struct cm_connection *connection = id->connection;

    attr->qp_attr_mask |= IBV_QP_SQ_PSN;
    attr->sq_psn = peer_offer(connection)->starting_psn;
    if (id->qp_type == IBV_QPT_UC)
        return;
    attr->qp_attr_mask |= IBV_QP_TIMEOUT;
    attr->timeout = ack_timeout(id);
    if (id->qp_type == IBV_QPT_XRC_RECV)
        return;
    attr->qp_attr_mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    attr->retry_cnt = connection->request.retry_count;
    attr->rnr_retry = peer_offer(connection)->rnr_retry_count;
    attr->max_rd_atomic = initiator_depth(connection);
}

int id_qp_attributes(const struct cm_id *id, uint32_t qp_state, struct ib_uverbs_qp_attr *attr)
{
    if (!id->device)
        return EINVAL;
    attr->qp_state = qp_state;
    attr->qp_attr_mask = IBV_QP_STATE;
    attr->port_num = DEVICE_PORT;
    if (qp_state == IBV_QPS_INIT || id_is_datagram(id)) {
        for_init(id, attr);
        return 0;
    }
    if (!id->connection || id->connection->state == CM_REQ_SENT || id->connection->state > CM_ESTABLISHED)
        return EINVAL;
    if (qp_state == IBV_QPS_RTR)
        for_ready_to_receive(id, attr);
    else if (qp_state == IBV_QPS_RTS)
        for_ready_to_send(id, attr);
    else
        return EINVAL;
    return 0;
}
