/* What verbs/ does around the engine to make, modify and destroy a QP. */
#pragma once

#include "engine/worker.h"

/* For a QP whose operations, keys, PD and type are set. Leaves it in RESET. */
void owner_open(struct engine_qp *eqp, struct worker *worker, struct port *port, struct ibv_qp_cap cap);

/* `path` stands for the address vector, if the mask has one. */
void owner_modify(struct engine_qp *eqp, const struct path *path, const struct ibv_qp_attr *attr, int mask);

/* Takes it to RTS, giving each step the attributes that it requires. */
void owner_connect(struct engine_qp *eqp, struct ibv_qp_attr attr, const struct path *path);

/* Adds the QP's counters to these. */
void owner_close(struct engine_qp *eqp, uint64_t counters[COUNTER_COUNT]);
