#include "diag/inspection.h"

#include <stdlib.h>

#include "fabric/control_socket.h"
#include "fabric/local.h"

/* A process that is older than the control socket has one of its own for this, with the same messages. */
#define LEGACY_PREFIX "inspect."

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

int inspection_find(struct listeners *found)
{
    return listeners_find((const char *const[]){CONTROL_SOCKET_PREFIX, LEGACY_PREFIX, NULL}, found);
}

int inspection_connect(const struct listener *listener, struct ucred *owner)
{
    /* If the backlog is full, only a name that has the process's ID can tell whose it is. */
    if (owner) {
        bool has_id = starts_with(listener->name, LEGACY_PREFIX) || starts_with(listener->name, CONTROL_SOCKET_BY_PID);
        owner->pid = has_id ? (pid_t)strtol(strchr(listener->name, '.') + 1, NULL, 10) : 0;
    }
    int fd = local_connect(listener->port, listener->name, owner);

    /* A failure shows at the first request. */
    if (fd >= 0 && !starts_with(listener->name, LEGACY_PREFIX))
        control_socket_send(fd, CONTROL_INSPECT, NULL, 0, -1);
    return fd;
}
