/*
 * A process's one listening socket (fabric/local.h), through which other processes of the same user reach it. A
 * caller's first message says what it wants, and goes to the handler that a higher layer has set. Nothing here waits.
 *
 * A sender writes to a ring as soon as it has offered it, and a liveness probe takes silence for a stopped process.
 * So the name says what the process can do now:
 *
 *     control/SLOT.rings3     everything; the number is the version of the rings' format
 *     control/SLOT            everything but rings
 *     control/pid.PID.RANDOM  only inspection: it has not joined, or is short of descriptors or memory
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CONTROL_SOCKET_PREFIX "control/"
#define CONTROL_SOCKET_BY_PID CONTROL_SOCKET_PREFIX "pid."

/* These pass between processes, so each keeps its number. */
enum control_request {
    CONTROL_INSPECT = 1,
    CONTROL_QUERY_QP = 2,
    CONTROL_NOTICE = 3, /* has no answer */
    CONTROL_OFFER_RING = 4,
    CONTROL_PROBE = 5,
    CONTROL_REQUESTS,
};

enum { CONTROL_MAX_BODY = 504 };

/*
 * Takes over the connection, and the descriptor that was passed with the message unless that is -1. `body` is aligned
 * for any integer. It runs with the control lock held. A caller whose request has no handler is hung up on.
 */
typedef void control_handler(int connection, const void *body, size_t size, int passed);

/* The listening side. These need the control lock. */

/* Set the one for CONTROL_OFFER_RING before the slot is given. */
void control_socket_handle(enum control_request request, control_handler *handler);

/* `take` runs on any thread, under a leaf lock that keeps notices in order. */
void control_socket_handle_notices(void (*take)(const void *body, size_t size));

/*
 * Listens, or changes the name. `slot` is 0 before the process has joined. It calls no handler but that of notices. A
 * forked child keeps the handlers, and starts without a socket.
 */
void control_socket_open(uint8_t slot);

/* Hands every such request that has been sent so far to its handler, without waiting for the background thread. */
void control_socket_serve(enum control_request request);

/* For a handler that is short of descriptors or memory: gives up the slot's name, and all who wait, for a while. */
void control_socket_back_off(void);

/* The rest may be called by any thread, under any lock. */

/* Takes all the notices that have been sent so far. */
void control_socket_read_notices(void);

/*
 * Returns a connection, or -1 with errno: ECONNREFUSED if the slot has no process that takes such requests, or EAGAIN
 * if it has one that has long accepted nobody.
 */
int control_socket_connect(uint8_t slot, enum control_request request);

/* Sends the first message, with a copy of `passed` unless that is -1. Returns 0 or an errno. */
int control_socket_send(int connection, enum control_request request, const void *body, size_t size, int passed);
