/* The ports of the RDMA IP CM, which all processes of a fabric share. */
#pragma once

#include "broker/client.h"

/* Makes or replaces the client's binding with this handle, choosing a port if it has none. Returns 0 or an errno. */
int binding_set(struct client *client, struct cm_binding *binding);

void binding_drop(struct client *client, uint32_t handle);
void bindings_drop_all(struct client *client);

/* The client that listens there, with its binding's handle; or NULL. */
struct client *binding_find_listener(uint16_t space, uint16_t port, const struct gid *address, uint32_t *handle);

/* Whether anybody listens on the port, at any address. */
bool binding_port_is_open(uint16_t space, uint16_t port);

/* Whether the port is bound but not listening, and `timeout` has not passed since that was first asked. */
bool binding_await_listener(uint16_t space, uint16_t port, uint64_t now, uint64_t timeout);
