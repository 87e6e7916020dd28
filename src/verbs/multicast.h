/* Multicast groups and the QPs attached to them. They change only with both the control lock and the engine's. */
#pragma once

#include "verbs/qp.h"

/* Calls `visit` for each QP that is attached to the group at this IP address. Needs the engine's lock. */
void multicast_each(unsigned device, const struct gid *address, void (*visit)(struct verbs_qp *vqp, void *argument),
                    void *argument);

/* For a QP whose context is closing. */
void multicast_detach_all(struct verbs_qp *vqp);

void multicast_after_fork(void);
