#include "cm/peer_exit.h"

#include "cm/answers.h"
#include "cm/connection.h"

/* Both are MRAs for no message. The service timeout tells them apart. */
enum { PROBE = 0, PROBE_ANSWER = 1 };

static void send_probe_message(const struct cm_connection *connection, uint8_t kind)
{
    struct cm_message message = connection_message(connection, CM_MRA);

    message.subject = SUBJECT_OTHER;
    message.service_timeout = kind;
    connection_send(connection, &message);
}

void cm_probe(const struct cm_connection *connection)
{
    send_probe_message(connection, PROBE);
}

struct cm_connection *cm_receive_probe(struct cm *cm, const struct path *path, const struct cm_message *message)
{
    if (message->type != CM_MRA || message->subject != SUBJECT_OTHER)
        return NULL;
    struct cm_connection *connection = TABLE_FIND(&cm->ids, message->remote_id, struct cm_connection, by_id);
    if (!connection || !connection->request.tcp_port || !gid_equal(&connection->path.destination, &path->source))
        return NULL;
    /* A REQ that has not been answered has no remote ID yet. */
    if (connection->remote_id && connection->remote_id != message->local_id)
        return NULL;
    if (message->service_timeout == PROBE_ANSWER)
        return connection;
    if (message->service_timeout == PROBE)
        send_probe_message(connection, PROBE_ANSWER);
    return NULL;
}

void cm_peer_exited(struct cm_connection *connection, uint64_t now)
{
    struct path path = cm_reverse_path(&connection->path);
    struct cm_message message = {.type = connection->state >= CM_ESTABLISHED ? CM_DREQ : CM_REJ,
                                 .local_id = connection->remote_id,
                                 .remote_id = connection->local_id,
                                 .qpn = cm_local_qpn(connection),
                                 .subject = SUBJECT_OTHER,
                                 .status = REJECT_CONSUMER};

    cm_receive(connection->cm, &path, &message, now);
}
