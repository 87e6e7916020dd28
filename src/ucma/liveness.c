#include "ucma/liveness.h"

#include <errno.h>
#include <stdlib.h>

#include "os/clock.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/netdev.h"
#include "os/sys.h"

/*
 * A firewall or a proxy can end a TCP connection too, so the peer is then probed for 0.4 s. That also leaves time for
 * what it sent before it ended, and for its broker's DREQs.
 */
#define PROBE_INTERVAL MILLISECONDS(50)
enum { PROBES = 8 };

/* A peer that has had no CM connection at two passes in a row is forgotten. */
#define IDLE_INTERVAL MILLISECONDS(10000)

/* The rest of the descriptors are the program's. */
enum { SHARE_OF_DESCRIPTORS = 4 };

struct listener {
    struct liveness *liveness;
    struct watch watch;
    struct gid address;
    unsigned scope;
    uint16_t port;
    struct list_node node;
};

/* With a port of 0 it has no socket, and stands for an address that we have sent a REQ to and so accept from. */
struct peer {
    struct liveness *liveness;
    struct watch watch;
    struct gid local, remote;
    uint16_t local_port, remote_port;
    bool hung_up;
    unsigned probes;
    bool has_connection; /* as far as the present pass has found */
    uint64_t unused_since;
    struct list_node node;
    struct table_node by_port;
};

void liveness_init(struct liveness *liveness, struct cm *cm, void (*timer_expired)(struct timer_fd *timer))
{
    *liveness = (struct liveness){.cm = cm, .timer = {{.fd = -1}, timer_expired}, .next_pass = NEVER};
    liveness->peers_by_port.seed = sys_random();
}

static void schedule(struct liveness *liveness, uint64_t time)
{
    if (time >= liveness->next_pass)
        return;
    liveness->next_pass = time;
    timer_fd_set(&liveness->timer, time);
}

static struct peer *find_peer(struct liveness *liveness, const struct gid *local, const struct gid *remote,
                              uint16_t remote_port)
{
    TABLE_EACH (struct peer, peer, &liveness->peers_by_port, cm_peer_key(remote, remote_port), by_port)
        if (peer->remote_port == remote_port && gid_equal(&peer->remote, remote) && gid_equal(&peer->local, local))
            return peer;
    return NULL;
}

static struct peer *peer_of(struct liveness *liveness, const struct cm_connection *connection)
{
    return find_peer(liveness, &connection->path.source, &connection->path.destination, cm_peer_tcp_port(connection));
}

/* A byte before the hang-up tells the other end that this process lives on. */
static void close_on_purpose(int fd)
{
    if (fd >= 0)
        syscall(SYS_sendto, fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
    descriptor_close(fd);
}

static void forget(struct peer *peer)
{
    if (peer->watch.fd >= 0)
        watch_remove(&peer->watch);
    close_on_purpose(peer->watch.fd);
    list_remove(&peer->liveness->peers, &peer->node);
    table_remove(&peer->liveness->peers_by_port, &peer->by_port);
    free(peer);
}

static void socket_ready(struct watch *watch)
{
    struct peer *peer = CONTAINER_OF(watch, struct peer, watch);

    ssize_t size = sys_read(watch->fd, &(char){0}, 1);
    if (size < 0 && errno == EAGAIN)
        return;
    /* Any other error is a failure to connect, which a firewall may cause. */
    peer->hung_up = size == 0 || (size < 0 && errno == ECONNRESET);
    if (size > 0) {
        forget(peer);
        return;
    }
    /* After a failure the entry stays, so that the next connection does not try again. */
    watch_close(watch);
    if (peer->hung_up)
        schedule(peer->liveness, clock_now() + PROBE_INTERVAL);
}

static bool has_room(struct liveness *liveness)
{
    if (liveness->timer.watch.fd < 0 && timer_fd_open(&liveness->timer, liveness->timer.expired))
        return false;
    return (long)liveness->peers_by_port.count < sysconf(_SC_OPEN_MAX) / SHARE_OF_DESCRIPTORS;
}

/* Takes over `fd`, which may be -1. NULL if there is no memory. */
static struct peer *add_peer(struct liveness *liveness, const struct gid *local, const struct gid *remote,
                             uint16_t remote_port, int fd)
{
    struct peer *peer = malloc(sizeof *peer);
    if (!peer) {
        close_on_purpose(fd);
        return NULL;
    }
    *peer = (struct peer){liveness, {fd, socket_ready}, *local, *remote, .remote_port = remote_port};
    list_append(&liveness->peers, &peer->node);
    table_insert(&liveness->peers_by_port, &peer->by_port, cm_peer_key(remote, remote_port));
    if (fd >= 0 && watch_add(&peer->watch)) {
        forget(peer);
        return NULL;
    }
    schedule(liveness, clock_now() + IDLE_INTERVAL);
    return peer;
}

static void listener_ready(struct watch *watch)
{
    struct listener *listener = CONTAINER_OF(watch, struct listener, watch);
    struct liveness *liveness = listener->liveness;
    struct sockaddr_storage name;
    struct gid remote;

    /* Out of descriptors, the connection waits in the queue. There it still tells the other end of our exit. */
    int fd = (int)syscall(SYS_accept4, watch->fd, &name, &(socklen_t){sizeof name}, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return;
    watch_again(watch);
    fd = descriptor_adopt(fd);
    uint16_t port = gid_from_sockaddr(&remote, (struct sockaddr *)&name);
    bool is_expected =
        find_peer(liveness, &listener->address, &remote, 0) && !find_peer(liveness, &listener->address, &remote, port);
    if (fd >= 0 && is_expected && has_room(liveness))
        add_peer(liveness, &listener->address, &remote, port, fd);
    else
        close_on_purpose(fd);
}

/* Returns a TCP socket on a free port of the address, or -1. */
static int open_bound(const struct gid *address, unsigned scope, uint16_t *port)
{
    struct sockaddr_storage name;
    socklen_t size = gid_to_sockaddr(&name, address, 0, scope);

    int fd = descriptor_adopt(sys_socket(name.ss_family, SOCK_STREAM | SOCK_NONBLOCK, 0));
    if (fd < 0 || syscall(SYS_bind, fd, &name, size) < 0 || syscall(SYS_getsockname, fd, &name, &size) < 0) {
        descriptor_close(fd);
        return -1;
    }
    *port = gid_from_sockaddr(&(struct gid){0}, (struct sockaddr *)&name);
    return fd;
}

static struct listener *find_or_open_listener(struct liveness *liveness, const struct gid *address, unsigned scope)
{
    LIST_EACH (struct listener, listener, &liveness->listeners, node)
        if (gid_equal(&listener->address, address) && listener->scope == scope)
            return listener;

    struct listener *listener = malloc(sizeof *listener);
    if (!listener)
        return NULL;
    *listener = (struct listener){liveness, {.ready = listener_ready}, *address, .scope = scope};
    listener->watch.fd = open_bound(address, scope, &listener->port);
    if (listener->watch.fd < 0 || syscall(SYS_listen, listener->watch.fd, SOMAXCONN) < 0 ||
        watch_add_arrivals(&listener->watch)) {
        descriptor_close(listener->watch.fd);
        free(listener);
        return NULL;
    }
    list_append(&liveness->listeners, &listener->node);
    return listener;
}

uint16_t liveness_listen(struct liveness *liveness, const struct path *path, unsigned scope)
{
    struct peer *expected = find_peer(liveness, &path->source, &path->destination, 0);
    if (!expected && has_room(liveness))
        expected = add_peer(liveness, &path->source, &path->destination, 0, -1);
    if (!expected)
        return 0;
    expected->unused_since = 0;
    const struct listener *listener = find_or_open_listener(liveness, &path->source, scope);
    return listener ? listener->port : 0;
}

uint16_t liveness_connect(struct liveness *liveness, const struct path *path, unsigned scope, uint16_t peer_port)
{
    struct sockaddr_storage name;
    uint16_t port;

    struct peer *peer = find_peer(liveness, &path->source, &path->destination, peer_port);
    if (peer) {
        peer->unused_since = peer->probes = 0;
        return peer->local_port;
    }
    int fd = has_room(liveness) ? open_bound(&path->source, scope, &port) : -1;
    socklen_t size = gid_to_sockaddr(&name, &path->destination, peer_port, scope);
    if (fd < 0 || (syscall(SYS_connect, fd, &name, size) < 0 && errno != EINPROGRESS)) {
        descriptor_close(fd);
        return 0;
    }
    peer = add_peer(liveness, &path->source, &path->destination, peer_port, fd);
    if (!peer)
        return 0;
    peer->local_port = port;
    return port;
}

void liveness_receive(struct liveness *liveness, const struct path *path, const struct cm_message *message)
{
    const struct cm_connection *connection = cm_receive_probe(liveness->cm, path, message);
    struct peer *peer = connection ? peer_of(liveness, connection) : NULL;

    if (peer && peer->hung_up)
        forget(peer);
}

/* Ending a connection may free others that are over, so the walk keeps to those that are open. */
static struct cm_connection *last_open(struct list_node *node)
{
    while (node && !cm_is_open(CONTAINER_OF(node, struct cm_connection, node)))
        node = node->previous;
    return node ? CONTAINER_OF(node, struct cm_connection, node) : NULL;
}

/* A peer's newest connection is the one to probe, since a new process may have got a dead one's port. */
static void visit_connections(struct liveness *liveness, uint64_t now)
{
    struct cm_connection *older = last_open(liveness->cm->connections.last);

    while (older) {
        struct cm_connection *connection = older;
        older = last_open(connection->node.previous);
        struct peer *peer = peer_of(liveness, connection);
        if (!peer)
            continue;
        if (peer->hung_up && peer->probes == PROBES)
            cm_peer_exited(connection, now);
        else if (peer->hung_up && !peer->has_connection)
            cm_probe(connection);
        peer->has_connection = true;
    }
}

/* Returns when the peer needs the next pass. */
static uint64_t review(struct peer *peer, uint64_t now)
{
    bool has_connection = peer->has_connection;

    peer->has_connection = false;
    if (peer->hung_up && peer->probes < PROBES) {
        peer->probes++;
        return now + PROBE_INTERVAL;
    }
    if (peer->hung_up && has_connection)
        log_print(LOG_INFO, "a process at %s has ended together with its broker", gid_text(&peer->remote).text);
    if (has_connection)
        peer->unused_since = 0;
    else if (!peer->unused_since)
        peer->unused_since = now;
    if (!peer->hung_up && (has_connection || now < peer->unused_since + IDLE_INTERVAL))
        return now + IDLE_INTERVAL;
    forget(peer);
    return NEVER;
}

void liveness_expire(struct liveness *liveness, uint64_t now)
{
    liveness->next_pass = NEVER;
    visit_connections(liveness, now);
    LIST_EACH (struct peer, peer, &liveness->peers, node)
        schedule(liveness, review(peer, now));
}

void liveness_destroy(struct liveness *liveness)
{
    LIST_EACH (struct peer, peer, &liveness->peers, node)
        forget(peer);
    LIST_EACH (struct listener, listener, &liveness->listeners, node) {
        watch_close(&listener->watch);
        free(listener);
    }
    watch_close(&liveness->timer.watch);
}
