/*
 * The socket pair behind a descriptor on which the program waits for events. Like Linux's event files, the program's
 * end is readable while a notice waits in it, is never writable, and raises SIGIO under O_ASYNC.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct event_socket {
    int program_fd; /* close-on-exec and blocking at first. The program may close it, and reuse the number */
    int own_fd;     /* adopted. It is always readable, so it can be watched only for arrivals */
    ino_t inode;    /* of the program's end */
};

/*
 * Returns 0 or an errno. With SOCK_SEQPACKET each end sees the other's close as a hang-up; with SOCK_DGRAM neither
 * notices.
 */
int event_socket_open(struct event_socket *events, int type);

/* The inode of the socket behind a descriptor, or 0. */
ino_t event_socket_inode(int fd);

/* Adds a notice, which is one byte to a reader. Never waits; false if there is no room. Keeps errno. */
bool event_socket_notify(int own_fd);

/* Whether the program has yet to read one. */
bool event_socket_has_notice(int own_fd);

/* Takes a notice from the program's end, if there is one. Never waits. Keeps errno. */
bool event_socket_take(int program_fd);
