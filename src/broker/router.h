/* Where the datagrams go that reach the broker: misdirected ones to their slot, CM messages to their owner. */
#pragma once

#include "fabric/broker_message.h"

/* Delivers, answers or drops a datagram. Nothing in it is trusted. */
void router_route(struct broker_datagram *datagram, size_t frame_size);

/* Sends a CM message, or any packet, in the broker's own name. */
void router_send(const struct path *path, const struct cm_message *message);
void router_send_packet(const struct path *path, const struct packet *packet);

/* Whether a path that a client has supplied is well formed. */
bool router_can_send(const struct path *path);
