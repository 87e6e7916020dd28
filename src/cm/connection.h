/* The steps that the state machine's calls, messages and timers are made of. Private to this folder. */
#pragma once

#include "cm/cm.h"

/* NULL if there is no memory. */
struct cm_connection *connection_create(struct cm *cm, const struct path *path, const struct cm_message *request,
                                        void *owner);
void connection_free(struct cm_connection *connection);

/* Changes the state, with its record, and stops the timer. */
void connection_enter(struct cm_connection *connection, enum cm_state state);

/* Enters a state that waits for an answer, and sends its message until one comes. */
void connection_ask(struct cm_connection *connection, enum cm_state state, uint64_t now);

/* The peer has sent an MRA. */
void connection_wait_longer(struct cm_connection *connection, uint8_t service_timeout, uint64_t now);

/* Enters time-wait. This may free other connections, never this one. */
void connection_finish(struct cm_connection *connection, uint64_t now);

/* For a connection in time-wait that has no owner: keeps it, at the cost of the oldest such. */
void connection_remember(struct cm_connection *connection);

/* The RTU has come, or something that proves it was sent. */
void connection_establish(struct cm_connection *connection, uint64_t now);

/* A message of the connection's current exchange, with its IDs filled in. */
struct cm_message connection_message(const struct cm_connection *connection, enum cm_type type);
void connection_send(const struct cm_connection *connection, const struct cm_message *message);
void connection_send_plain(const struct cm_connection *connection, enum cm_type type);
void connection_report(struct cm_connection *connection, enum cm_event event, const struct cm_message *message);

/* The key in `peer_qps`. */
static inline uint64_t peer_qp_key(uint64_t guid, uint32_t qpn)
{
    return table_key_add(guid, qpn);
}
