/* Whether this machine suits the settings. Each check that fails writes one line, with the cause and the cure. */
#pragma once

#include "os/netdev.h"

typedef char problem_text[400];

/* The interface exists, and can have a LID if the link needs one. Fills in `netdev`. */
bool machine_has_interface(const char *name, struct netdev *netdev, problem_text problem);

/* It is up and has an address. */
bool machine_interface_is_ready(const struct netdev *netdev, problem_text problem);

/* Whether a broker that we trust has the port. Not a check: it only fills in `broker`, for an untrusted one too. */
bool machine_find_broker(struct ucred *broker);

/* The UDP port is free on each of the interface's addresses, or belongs to a broker that we trust. */
bool machine_port_is_usable(const struct netdev *netdev, problem_text problem);
