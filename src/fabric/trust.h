/* Who may share a fabric with this process: its own user, and with --group the members of that Unix group and root. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#define NO_GROUP ((gid_t)-1)

/* The group that --group names. NO_GROUP without that option, or if it cannot be used. */
gid_t trust_group(void);

/* Why --group cannot be used, or NULL. */
const char *trust_problem(void);

/* `peer` is the SO_PEERCRED of the connected local socket `fd`. */
bool trust_peer(int fd, const struct ucred *peer);
