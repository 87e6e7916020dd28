/*
 * A park keeps sockets open for as long as any process holds it, whoever is killed. It is the reading end of a socket
 * pair whose messages are never read, only peeked at. Each is one byte with a descriptor: the first carries the
 * writing end, and the rest the parked sockets in order. Descriptors come back as -1 with errno on failure.
 */
#pragma once

#include <stdbool.h>

int park_create(void);

/* False for a UDP socket. */
bool is_park(int fd);

/* Returns 0 or an errno. The caller keeps `fd`. */
int park_append(int park, int fd);

/* 0 if `park` is no park. */
unsigned park_count(int park);

/* A new descriptor for a parked socket. */
int park_copy(int park, unsigned index);
