/* Reaching the processes of any host. Host 0 stands for this network namespace, outside a lab. */
#pragma once

#include <sys/socket.h>

#include "diag/inspection.h"

/* As inspection_find and inspection_connect. */
int host_find_processes(unsigned host, struct listeners *found);
int host_connect_to_process(unsigned host, const struct listener *listener, struct ucred *owner);
