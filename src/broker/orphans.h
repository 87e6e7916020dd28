/* The clients' connection records. When a client dies, the broker ends its connections from them. */
#pragma once

#include "broker/client.h"

void orphans_set_record(struct client *client, const struct cm_record *record);

/* Takes over the records of a client that has gone. */
void orphans_adopt(struct client *client);

/*
 * Tells clients of their peers on this host that died while no broker had their records. `rejoined` is NULL, or a
 * client that has just rejoined, so that all its connections are older than this broker.
 */
void orphans_find_unrecorded(const struct client *rejoined);

/* The client that has a connection for this REQ already, or NULL. */
struct client *orphans_find_request(const struct gid *peer, uint32_t remote_id);

/* Takes note of a DREP, which may answer a dead client's DREQ. */
void orphans_acknowledge(const struct gid *peer, const struct cm_message *drep);

/* Sends what is due, and returns the next deadline. */
uint64_t orphans_tick(uint64_t now);
