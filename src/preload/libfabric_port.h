/*
 * libfabric's fi_getinfo tries a server's address by binding an ID that it then destroys. If the address is 127.0.0.1
 * or ::1 it forgets the port, and the server binds port 0. That asks for any free port, so we choose the forgotten one.
 */
#pragma once

#include <sys/types.h>

/* The process uses libfabric's verbs provider. Others keep the ports that they would get anyway. */
void libfabric_port_enable(void);

/* As rdma_cm_write. */
ssize_t libfabric_port_write(int fd, const void *command, size_t size);
