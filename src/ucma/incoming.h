/* What peers do, turned into IDs and events. */
#pragma once

#include "ucma/id.h"

/* Admits, refuses or ignores a new request that came along `path`. `listener` is the broker's choice, or NULL. */
void incoming_request(struct cm_id *listener, const struct path *path, const struct cm_message *request);

/* The state machine's `report`. */
void incoming_report(struct cm_connection *connection, enum cm_event event, const struct cm_message *message);
