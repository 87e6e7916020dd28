/*
 * The state machine's part in noticing that a peer's process has ended with nobody left to send its DREQs. Two uroce
 * peers keep an idle TCP connection for that. When it ends, probes make sure that the process has too.
 */
#pragma once

#include "cm/cm.h"

/* The peer's end of that TCP connection, or 0 if it has named none. */
static inline uint16_t cm_peer_tcp_port(const struct cm_connection *connection)
{
    if (connection->passive)
        return connection->request.tcp_port;
    return connection->request.tcp_port ? connection->reply.tcp_port : 0;
}

/* Whether the end of the peer's process would still be news to this connection. */
static inline bool cm_is_open(const struct cm_connection *connection)
{
    return connection->state <= CM_DREQ_SENT;
}

/* Only for a connection whose peer has named a TCP port. Any other peer would not know the message. */
void cm_probe(const struct cm_connection *connection);

/* Answers a probe. Returns the connection if the message is an answer to ours, and otherwise NULL. */
struct cm_connection *cm_receive_probe(struct cm *cm, const struct path *path, const struct cm_message *message);

/* Ends an open connection as its peer's DREQ or REJ would. This frees no connection that is open. */
void cm_peer_exited(struct cm_connection *connection, uint64_t now);
