/* A host's namespaces, and the files that make it look like a machine of its own. Each function exits if it fails. */
#pragma once

#include "cli/lab/lab.h"

/* Makes the lab's folder and state, and what all hosts see in /etc and /proc. */
void hosts_prepare(struct lab *lab);

/* Makes a host, and leaves this process on it. */
void host_create(struct lab *lab, unsigned host);

/* Also goes to the folder that the lab began in. */
void host_enter(const struct lab *lab, unsigned host);
void host_enter_network(const struct lab *lab, unsigned host);
