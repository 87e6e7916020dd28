/*
 * Sockets between the processes of one fabric: SOCK_SEQPACKET in the abstract namespace, which belongs to the network
 * namespace and leaves no file behind. The full name is "uroce/PORT/NAME". Anyone can connect to such a socket or take
 * its name, so both ends check the other's user (fabric/trust.h). Descriptors come back adopted and non-blocking, or as
 * -1 with errno.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

/* EADDRINUSE if the name is taken. */
int local_listen(uint16_t port, const char *name);

/* The same in two steps. The second needs no new descriptor, and closes `fd` if it fails. */
int local_socket(void);
int local_listen_on(int fd, uint16_t port, const char *name);

bool local_has_name(int fd, uint16_t port, const char *name);

/* ECONNREFUSED if nobody listens; EACCES, with `peer` filled in, if an untrusted user does. `peer` may be NULL. */
int local_connect(uint16_t port, const char *name, struct ucred *peer);

/* EAGAIN if nobody waits; EACCES after closing an untrusted user's connection. `peer` may be NULL. */
int local_accept(int listener, struct ucred *peer);

/* Sends one message, with a copy of descriptor `passed` unless that is -1. Returns 0 or an errno. */
int local_send(int fd, const void *message, size_t size, int passed);

/* Returns the message's size, 0 at hang-up or -1. `*passed` gets an adopted descriptor or -1; NULL discards any. */
ssize_t local_receive(int fd, void *message, size_t size, int *passed);

/* The same, but leaves the message and its descriptor in the queue. */
ssize_t local_peek(int fd, void *message, size_t size, int *passed);

/* Whether the other end has gone, or `fd` is not open. */
bool local_is_hung_up(int fd);
