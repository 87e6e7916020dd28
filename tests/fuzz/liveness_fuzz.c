/*
 * The TCP listener that tells of a peer's exit, with the input as the network: it connects, writes, hangs up and
 * resets, from a peer's address and from a stranger's. A connection may end only if its peer has stopped answering, and
 * then it must, provided that its TCP connection ended without a word. No descriptor may outlive the listener.
 */
#include <arpa/inet.h>
#include <errno.h>

#include "cm/answers.h"
#include "input.h"
#include "isolate.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/netdev.h"
#include "ucma/liveness.h"

enum { CONNECTIONS = 4, SOCKETS = 6, MAX_STEPS = 60, PASSES_TO_END = 10, FIRST_PORT = 2000 };

static const struct path outward = {.source = {{[10] = 0xff, 0xff, 127, 0, 0, 1}},
                                    .destination = {{[10] = 0xff, 0xff, 127, 0, 0, 2}}};
static const struct gid stranger = {{[10] = 0xff, 0xff, 127, 0, 0, 3}};

static struct cm active, passive;
static struct liveness liveness;
static uint16_t listening_port, next_port;
static bool peer_is_silent;
static struct cm_message last_message;

static struct user {
    struct cm_connection *connection;
    bool ended, must_end;
} users[CONNECTIONS];

static struct far_end {
    int fd;
    uint16_t port;
    bool is_peers, has_written;
} sockets[SOCKETS];

static void send_message(struct cm *cm, const struct path *path, const struct cm_message *message)
{
    uint8_t mad[MAD_SIZE];

    mad_build(mad, message);
    REQUIRE(mad_parse(&last_message, mad));
}

static void report(struct cm_connection *connection, enum cm_event event, const struct cm_message *message)
{
    if (event != CM_EVENT_DISCONNECTED && event != CM_EVENT_REJECTED)
        return;
    REQUIRE(peer_is_silent);
    ((struct user *)connection->owner)->ended = true;
}

static void set_record(struct cm *cm, const struct cm_record *record)
{
}

/* No port comes twice in one input: a peer that has a dead one's port is taken for that one. */
static void open_socket(struct far_end *end, bool is_peers)
{
    struct sockaddr_storage name;

    *end = (struct far_end){socket(AF_INET, SOCK_STREAM, 0), next_port++, .is_peers = is_peers};
    socklen_t size = gid_to_sockaddr(&name, is_peers ? &outward.destination : &stranger, end->port, 0);
    setsockopt(end->fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    REQUIRE(bind(end->fd, (struct sockaddr *)&name, size) == 0);
    size = gid_to_sockaddr(&name, &outward.source, listening_port, 0);
    /* libFuzzer's alarm may interrupt it. */
    REQUIRE(TEMP_FAILURE_RETRY(connect(end->fd, (struct sockaddr *)&name, size)) == 0);
    watch_dispatch();
}

/* A reset leaves no port in time-wait. */
static void close_socket(struct far_end *end, bool resets)
{
    if (end->fd < 0)
        return;
    if (!resets) {
        shutdown(end->fd, SHUT_WR);
        watch_dispatch();
    }
    setsockopt(end->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(end->fd);
    end->fd = -1;
    watch_dispatch();
}

static void make_connection(struct user *user, const struct far_end *end)
{
    struct path inward = cm_reverse_path(&outward);
    struct cm_message request = {.type = CM_REQ, .qpn = (uint32_t)(user - users)};

    request.tcp_port = liveness_listen(&liveness, &outward, 0);
    user->connection = cm_connect(&active, &outward, &request, user, 0);
    REQUIRE(last_message.tcp_port == listening_port);
    struct cm_connection *accepted = cm_admit(&passive, &inward, &last_message, NULL);
    cm_accept(accepted, &(struct cm_message){.qpn = request.qpn, .tcp_port = end->port}, 0);
    struct cm_message reply = last_message;
    cm_receive(&active, &inward, &reply, 0);
    if (take(2))
        cm_confirm(user->connection);
}

static void run_pass(struct timer_fd *timer)
{
    (void)timer;
    struct path inward = cm_reverse_path(&outward);

    liveness_expire(&liveness, clock_now());
    /* As if every connection had been probed, since only the last message is kept. */
    for (struct user *user = users; user < users + CONNECTIONS && !peer_is_silent; user++) {
        if (!user->connection)
            continue;
        cm_probe(user->connection);
        struct cm_message probe = last_message;
        cm_receive_probe(&passive, &outward, &probe);
        struct cm_message answer = last_message;
        liveness_receive(&liveness, &inward, &answer);
    }
}

static void hang_up(struct far_end *end)
{
    for (struct user *user = users; user < users + CONNECTIONS; user++)
        if (user->connection && cm_peer_tcp_port(user->connection) == end->port)
            user->must_end |= peer_is_silent && end->is_peers && !end->has_written;
    close_socket(end, take(2));
}

static void step(struct far_end *end, uint32_t action)
{
    struct user *user = &users[take(CONNECTIONS)];
    uint8_t junk[64];

    if (end->fd < 0) {
        open_socket(end, action % 4);
    } else if (action < 4 && !user->connection) {
        make_connection(user, end);
    } else if (action < 7) {
        hang_up(end);
    } else if (action == 7) {
        take_bytes(junk, sizeof junk);
        send(end->fd, junk, 1 + take(sizeof junk), MSG_NOSIGNAL);
        end->has_written = true;
        watch_dispatch();
    } else if (action == 8) {
        peer_is_silent = true;
    } else {
        run_pass(&liveness.timer);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct cm_operations operations = {send_message, report, set_record};
    CONTROL_SCOPE();
    REQUIRE(watch_descriptor() >= 0);

    input = (struct input){data, size};
    peer_is_silent = false;
    next_port = FIRST_PORT;
    memset(users, 0, sizeof users);
    for (struct far_end *end = sockets; end < sockets + SOCKETS; end++)
        end->fd = -1;
    cm_init(&active, &operations, 1, 1);
    cm_init(&passive, &operations, 2, 2);
    liveness_init(&liveness, &active, run_pass);
    listening_port = liveness_listen(&liveness, &outward, 0);
    REQUIRE(listening_port);

    for (int steps = 0; steps < MAX_STEPS && input.left; steps++) {
        struct far_end *end = &sockets[take(SOCKETS)];
        step(end, take(12));
    }
    for (int i = 0; i < PASSES_TO_END; i++) {
        /* A busy kernel may deliver a segment after the call that sent it has returned. */
        watch_dispatch();
        run_pass(&liveness.timer);
    }
    for (const struct user *user = users; user < users + CONNECTIONS; user++)
        REQUIRE(user->ended || !user->must_end);

    for (struct far_end *end = sockets; end < sockets + SOCKETS; end++)
        close_socket(end, true);
    liveness_destroy(&liveness);
    cm_destroy(&active);
    cm_destroy(&passive);
    /* The watch came first, so it has the lowest number. */
    REQUIRE(descriptor_next(watch_descriptor() + 1) < 0);
    return 0;
}
