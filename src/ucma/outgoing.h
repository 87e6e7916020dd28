/* The program's steps in a connection, turned into messages. Each returns 0 or an errno. */
#pragma once

#include "ucma/id.h"

int outgoing_connect(struct cm_id *id, const struct rdma_ucm_connect *command);

/* Accepts a request, or confirms a reply if the command has no parameters. */
int outgoing_accept(struct cm_id *id, const struct rdma_ucm_accept *command);

int outgoing_reject(struct cm_id *id, const struct rdma_ucm_reject *command);
int outgoing_disconnect(struct cm_id *id);
int outgoing_notify(struct cm_id *id, uint32_t event);
