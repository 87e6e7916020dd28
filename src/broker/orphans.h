/* The clients' wills: kept while they live, and carried out when they die. */
#pragma once

#include "broker/client.h"

void estate_set_will(struct client *client, const struct cm_will *will);

/* Takes over the wills of a client that has gone. */
void estate_execute(struct client *client);

/*
 * Tells clients of their peers on this host that died while no broker had their wills. `latecomer` is NULL, or a
 * client that has just rejoined, so that all its connections are older than this broker.
 */
void estate_find_bereaved(const struct client *latecomer);

/* The client that has a connection for this REQ already, or NULL. */
struct client *estate_find_request(const struct gid *peer, uint32_t remote_id);

/* Takes note of a DREP, which may answer a dead client's DREQ. */
void estate_acknowledge(const struct gid *peer, const struct cm_message *drep);

/* Sends what is due, and returns the next deadline. */
uint64_t estate_tick(uint64_t now);
