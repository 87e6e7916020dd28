/*
 * A store keeps sockets open for as long as any process holds it, whoever is killed. It is the reading end of a socket
 * pair whose messages are never read, only peeked at. Each is one byte with a descriptor: the first carries the
 * writing end, and the rest the stored sockets in order. Descriptors come back as -1 with errno on failure.
 */
#pragma once

#include <stdbool.h>

int fd_store_create(void);

/* False for a UDP socket. */
bool is_fd_store(int fd);

/* Returns 0 or an errno. The caller keeps `fd`. */
int fd_store_append(int store, int fd);

/* 0 if `store` is no store. */
unsigned fd_store_count(int store);

/* A new descriptor for a stored socket. */
int fd_store_copy(int store, unsigned index);
