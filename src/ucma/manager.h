/* Runs the state machine of cm/ in this process: its clock, its messages and its records. */
#pragma once

#include "ucma/id.h"

/* Starts a device and, the first time, the state machine. Returns 0 or an errno. */
int manager_start(struct device *device);

/* Only after manager_start has succeeded. */
struct cm *manager_machine(void);

/* Call after anything that may have started a timer. */
void manager_schedule(void);

/* The `tcp_port` of an ID's REQ and of its REP (ucma/liveness.h). */
uint16_t manager_request_tcp_port(const struct cm_id *id, const struct path *path);
uint16_t manager_reply_tcp_port(const struct cm_id *id);

void manager_release(struct cm_connection *connection);

/* For a forked child. */
void manager_forget(void);
