/* Multicast groups and the QPs attached to them. A change needs the control lock and the worker's. */
#pragma once

#include "engine/worker.h"

enum { MAX_MULTICAST_GROUPS = 64, MAX_MULTICAST_QPS = 256 };

struct multicast_group {
    struct list_node node;
    struct port *port;
    struct gid gid;
    /* A GID that is not an IPv4 group is reached over both IP versions. */
    struct gid addresses[2];
    unsigned address_count;
    struct engine_qp *members[MAX_MULTICAST_QPS];
    unsigned member_count;
};

/* Whether packets for this IP address are the group's. */
bool multicast_group_has(const struct multicast_group *group, const struct port *port, const struct gid *address);

/* `scope` is the port's interface. Returns 0, EUSERS at either limit, or the link's errno. */
int multicast_attach(struct engine_qp *eqp, const struct gid *gid, unsigned scope);

/* False if the QP was not attached. */
bool multicast_detach(struct engine_qp *eqp, const struct gid *gid);

void multicast_detach_all(struct engine_qp *eqp);
