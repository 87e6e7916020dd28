/* What each message from a peer does in each state. One that fits no state is dropped. */
#include "cm/answers.h"
#include "cm/connection.h"

struct arrival {
    struct cm *cm;
    const struct path *path;
    const struct cm_message *message;
    uint64_t now;
};

static bool is_from_peer(const struct cm_connection *connection, const struct arrival *arrival)
{
    return gid_equal(&connection->path.destination, &arrival->path->source);
}

static void answer(const struct arrival *arrival, const struct cm_message *message)
{
    struct path back = cm_reverse_path(arrival->path);
    arrival->cm->operations->send(arrival->cm, &back, message);
}

/* The passive connection whose request had the message's local ID. One that is not over comes first. */
static struct cm_connection *find_by_request(const struct arrival *arrival)
{
    const struct cm_message *message = arrival->message;
    struct cm_connection *finished = NULL;

    TABLE_EACH (struct cm_connection, connection, &arrival->cm->requests,
                cm_peer_key(&arrival->path->source, message->local_id), by_request) {
        if (connection->remote_id != message->local_id || !is_from_peer(connection, arrival) ||
            (connection->request.type == CM_SIDR_REQ) != (message->type == CM_SIDR_REQ))
            continue;
        if (connection->state != CM_TIME_WAIT)
            return connection;
        if (connection->request.transaction_id == message->transaction_id)
            finished = connection;
    }
    return finished;
}

static struct cm_connection *find_by_ids(const struct arrival *arrival)
{
    const struct cm_message *message = arrival->message;
    struct cm_connection *connection = TABLE_FIND(&arrival->cm->ids, message->remote_id, struct cm_connection, by_id);
    if (!connection || !is_from_peer(connection, arrival))
        return NULL;
    bool peer_is_known = connection->passive || connection->reply.type == CM_REP;
    if (peer_is_known)
        return connection->remote_id == message->local_id ? connection : NULL;
    /* A DREQ that has overtaken the REP must not be answered as unknown, or it would never come again. */
    return message->type != CM_DREQ || connection->state == CM_REQ_SENT ? connection : NULL;
}

/* A QP that is offered while it is still in a connection shows that the peer has forgotten that one. */
static bool end_stale_connection(const struct arrival *arrival, uint32_t qpn)
{
    uint64_t guid = arrival->message->guid;

    TABLE_EACH (struct cm_connection, old, &arrival->cm->peer_qps, peer_qp_key(guid, qpn), by_peer_qp) {
        const struct cm_message *offer = old->passive ? &old->request : &old->reply;
        if (offer->guid == guid && cm_remote_qpn(old) == qpn && is_from_peer(old, arrival)) {
            cm_disconnect(old, arrival->now);
            return true;
        }
    }
    return false;
}

static void repeat_final_message(const struct cm_connection *connection)
{
    if (connection->final_message.type)
        connection_send(connection, &connection->final_message);
}

static bool receive_request(const struct arrival *arrival)
{
    const struct cm_message *request = arrival->message;
    const struct cm_connection *known = find_by_request(arrival);

    if (known && known->state == CM_REQ_RECEIVED) {
        connection_send_plain(known, CM_MRA);
    } else if (known) {
        repeat_final_message(known);
    } else if (request->type == CM_REQ && end_stale_connection(arrival, request->qpn)) {
        struct cm_message refusal = cm_refusal(request, REJECT_STALE);
        answer(arrival, &refusal);
    } else {
        return true;
    }
    return false;
}

static void take_first_reply(struct cm_connection *connection, const struct arrival *arrival)
{
    const struct cm_message *reply = arrival->message;

    connection->reply = *reply;
    connection->remote_id = reply->local_id;
    connection_enter(connection, CM_REP_RECEIVED);
    if (end_stale_connection(arrival, cm_reply_qpn(connection))) {
        cm_reject(connection, REJECT_STALE, NULL, 0, arrival->now);
        connection_report(connection, CM_EVENT_REJECTED, &connection->final_message);
        return;
    }
    table_insert(&arrival->cm->peer_qps, &connection->by_peer_qp, peer_qp_key(reply->guid, cm_reply_qpn(connection)));
    connection_report(connection, CM_EVENT_REPLY, reply);
}

static void receive_reply(struct cm_connection *connection, const struct arrival *arrival)
{
    if (connection->passive)
        return;
    if (connection->state == CM_REQ_SENT)
        take_first_reply(connection, arrival);
    else if (connection->state == CM_REP_RECEIVED)
        connection_send_plain(connection, CM_MRA);
    else if (connection->state == CM_ESTABLISHED)
        connection_send_plain(connection, CM_RTU);
    else
        repeat_final_message(connection);
}

static void receive_acknowledgement(struct cm_connection *connection, const struct arrival *arrival)
{
    const struct cm_message *mra = arrival->message;

    if ((connection->state == CM_REQ_SENT && mra->subject == SUBJECT_REQ) ||
        (connection->state == CM_REP_SENT && mra->subject == SUBJECT_REP))
        connection_wait_longer(connection, mra->service_timeout, arrival->now);
}

static void receive_refusal(struct cm_connection *connection, const struct arrival *arrival)
{
    if (connection->state > CM_ESTABLISHED)
        return;
    connection_finish(connection, arrival->now);
    connection_report(connection, CM_EVENT_REJECTED, arrival->message);
}

static void finish_disconnecting(struct cm_connection *connection, uint64_t now)
{
    connection->was_disconnected = true;
    connection_finish(connection, now);
    connection_report(connection, CM_EVENT_DISCONNECTED, NULL);
}

static void receive_disconnect(struct cm_connection *connection, const struct arrival *arrival)
{
    if (arrival->message->qpn != cm_local_qpn(connection))
        return;
    /* Only an established peer disconnects, so its RTU was lost. */
    if (connection->state == CM_REP_SENT)
        connection_establish(connection, arrival->now);

    if (connection->state == CM_ESTABLISHED) {
        connection->disconnect_transaction = arrival->message->transaction_id;
        connection->was_disconnected = true;
        connection_enter(connection, CM_DREQ_RECEIVED);
        connection_report(connection, CM_EVENT_DISCONNECTED, NULL);
    } else if (connection->state == CM_DREQ_SENT || connection->state >= CM_TIME_WAIT) {
        struct cm_message drep = cm_answer(arrival->message, CM_DREP);
        connection_send(connection, &drep);
        if (connection->state == CM_DREQ_SENT)
            finish_disconnecting(connection, arrival->now);
    }
}

static void receive_for_connection(struct cm_connection *connection, const struct arrival *arrival)
{
    enum cm_type type = arrival->message->type;

    if (type == CM_REP) {
        receive_reply(connection, arrival);
    } else if (type == CM_MRA) {
        receive_acknowledgement(connection, arrival);
    } else if (type == CM_REJ) {
        receive_refusal(connection, arrival);
    } else if (type == CM_RTU && connection->state == CM_REP_SENT) {
        connection_establish(connection, arrival->now);
    } else if (type == CM_DREQ) {
        receive_disconnect(connection, arrival);
    } else if (type == CM_DREP && connection->state == CM_DREQ_SENT) {
        finish_disconnecting(connection, arrival->now);
    } else if (type == CM_SIDR_REP && connection->state == CM_SIDR_SENT) {
        connection->reply = *arrival->message;
        connection_enter(connection, CM_CLOSED);
        connection_report(connection, CM_EVENT_REPLY, arrival->message);
    }
}

bool cm_receive(struct cm *cm, const struct path *path, const struct cm_message *message, uint64_t now)
{
    const struct arrival arrival = {cm, path, message, now};

    if (message->type == CM_REQ || message->type == CM_SIDR_REQ)
        return receive_request(&arrival);

    bool is_withdrawal = message->type == CM_REJ && message->status == REJECT_TIMEOUT && !message->remote_id;
    struct cm_connection *connection = is_withdrawal ? find_by_request(&arrival) : find_by_ids(&arrival);
    if (connection) {
        receive_for_connection(connection, &arrival);
    } else if (message->type == CM_DREQ) {
        struct cm_message drep = cm_answer(message, CM_DREP);
        answer(&arrival, &drep);
    }
    return false;
}
