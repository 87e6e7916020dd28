/*
 * Tells when a uroce process on another host has ended. Its broker normally says so, but a container that ends takes
 * its broker along. The kernel still closes the process's TCP connections, so each pair of processes keeps an idle one.
 *
 * The active side listens, and its REQ names the port. The passive side connects as it accepts, and its REP names the
 * source port. Silence means nothing. Everything here needs the control lock.
 */
#pragma once

#include "cm/peer_exit.h"
#include "os/timer_fd.h"

struct liveness {
    struct cm *cm;
    struct timer_fd timer; /* opened on first use */
    uint64_t next_pass;
    struct list listeners, peers;
    struct table peers_by_port;
};

void liveness_init(struct liveness *liveness, struct cm *cm, void (*timer_expired)(struct timer_fd *timer));

/* Closes everything. */
void liveness_destroy(struct liveness *liveness);

/*
 * These give the TCP port for a REQ or a REP that will go along `path`, or 0 if there is none to be had. `scope` is the
 * index of the source's interface.
 */
uint16_t liveness_listen(struct liveness *liveness, const struct path *path, unsigned scope);
uint16_t liveness_connect(struct liveness *liveness, const struct path *path, unsigned scope, uint16_t peer_port);

/* Looks at each CM message for probes and their answers. */
void liveness_receive(struct liveness *liveness, const struct path *path, const struct cm_message *message);

/* For `timer_expired`. It may end connections. */
void liveness_expire(struct liveness *liveness, uint64_t now);
