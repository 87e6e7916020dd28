/* What the owner of a connection can do with it. */
#include "cm/answers.h"
#include "cm/connection.h"

struct cm_connection *cm_connect(struct cm *cm, const struct path *path, const struct cm_message *request, void *owner,
                                 uint64_t now)
{
    struct cm_connection *connection = connection_create(cm, path, request, owner);
    if (!connection)
        return NULL;
    connection->request.local_id = connection->local_id;
    connection->request.transaction_id =
        request->tcp_port ? mad_id_with_port(connection->local_id, request->tcp_port) : random_next(&cm->random);
    connection->request.local_response_timeout = CM_RESPONSE_TIMEOUT;
    connection->request.remote_response_timeout = CM_RESPONSE_TIMEOUT;
    connection->request.max_retries = CM_MAX_RETRIES;
    connection_ask(connection, request->type == CM_REQ ? CM_REQ_SENT : CM_SIDR_SENT, now);
    return connection;
}

struct cm_connection *cm_admit(struct cm *cm, const struct path *path, const struct cm_message *request, void *owner)
{
    struct cm_connection *connection = connection_create(cm, path, request, owner);
    if (!connection)
        return NULL;
    connection->passive = true;
    connection->remote_id = request->local_id;
    table_insert(&cm->requests, &connection->by_request, cm_peer_key(&path->destination, request->local_id));
    if (request->type == CM_REQ)
        table_insert(&cm->peer_qps, &connection->by_peer_qp, peer_qp_key(request->guid, request->qpn));
    connection_enter(connection, request->type == CM_REQ ? CM_REQ_RECEIVED : CM_SIDR_RECEIVED);
    return connection;
}

static void send_final_message(struct cm_connection *connection, const struct cm_message *message, uint64_t now)
{
    connection->final_message = *message;
    /* If the record went first and the process died, the peer would hear neither. */
    connection_send(connection, message);
    connection_finish(connection, now);
}

bool cm_accept(struct cm_connection *connection, const struct cm_message *reply, uint64_t now)
{
    bool is_sidr = connection->state == CM_SIDR_RECEIVED;
    if (!is_sidr && connection->state != CM_REQ_RECEIVED)
        return false;

    connection->reply = *reply;
    connection->reply.type = is_sidr ? CM_SIDR_REP : CM_REP;
    connection->reply.transaction_id = connection->request.transaction_id;
    connection->reply.service_id = connection->request.service_id;
    connection->reply.local_id = connection->local_id;
    connection->reply.remote_id = connection->remote_id;
    if (is_sidr)
        send_final_message(connection, &connection->reply, now);
    else
        connection_ask(connection, CM_REP_SENT, now);
    return true;
}

bool cm_confirm(struct cm_connection *connection)
{
    if (connection->state != CM_REP_RECEIVED)
        return false;
    connection_enter(connection, CM_ESTABLISHED);
    connection_send_plain(connection, CM_RTU);
    return true;
}

static struct cm_message refusal_of(const struct cm_connection *connection, enum reject_reason reason)
{
    if (connection->state == CM_SIDR_RECEIVED)
        return cm_refusal(&connection->request, reason);
    struct cm_message refusal = connection_message(connection, CM_REJ);
    refusal.status = reason;
    if (connection->state == CM_REQ_SENT || connection->state == CM_REP_SENT)
        refusal.subject = SUBJECT_OTHER;
    refusal.guid = connection->request.guid;
    return refusal;
}

/* The peer may be established already, or may never have had the REP. One of the two messages will fit. */
static void withdraw_reply(struct cm_connection *connection, const struct cm_message *refusal, uint64_t now)
{
    connection->final_message = *refusal;
    connection->disconnect_transaction = random_next(&connection->cm->random);
    connection_ask(connection, CM_DREQ_SENT, now);
    connection_send(connection, refusal);
}

bool cm_reject(struct cm_connection *connection, enum reject_reason reason, const void *data, size_t size, uint64_t now)
{
    enum cm_state state = connection->state;
    if (state > CM_REP_RECEIVED && state != CM_SIDR_RECEIVED)
        return false;

    /* Only a timeout can be matched to a connection without the peer's ID. */
    struct cm_message refusal = refusal_of(connection, state == CM_REQ_SENT ? REJECT_TIMEOUT : reason);
    if (size)
        memcpy(refusal.private_data, data, size);
    if (state == CM_REP_SENT)
        withdraw_reply(connection, &refusal, now);
    else
        send_final_message(connection, &refusal, now);
    return true;
}

bool cm_notify_established(struct cm_connection *connection, uint64_t now)
{
    if (connection->state != CM_REP_SENT)
        return false;
    connection_establish(connection, now);
    return true;
}

void cm_disconnect(struct cm_connection *connection, uint64_t now)
{
    if (connection->state == CM_REP_SENT) {
        connection->disconnect_when_established = true;
    } else if (connection->state == CM_ESTABLISHED) {
        connection->disconnect_transaction = random_next(&connection->cm->random);
        connection_ask(connection, CM_DREQ_SENT, now);
    } else if (connection->state == CM_DREQ_RECEIVED) {
        connection_send_plain(connection, CM_DREP);
        connection_finish(connection, now);
    }
}

void cm_release(struct cm_connection *connection, uint64_t now)
{
    connection->owner = NULL;
    if (connection->state == CM_CLOSED || connection->state == CM_SIDR_SENT)
        connection_free(connection);
    else if (connection->state == CM_TIME_WAIT)
        connection_remember(connection);
    else if (!cm_reject(connection, REJECT_CONSUMER, NULL, 0, now))
        cm_disconnect(connection, now);
}
