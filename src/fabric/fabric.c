#include "fabric/fabric.h"

#include <errno.h>
#include <fcntl.h>

#include "fabric/ack_record.h"
#include "fabric/broker_connection.h"
#include "fabric/local.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/netdev.h"
#include "os/retry.h"
#include "os/sys.h"

enum { MAX_SOCKETS = 2 * MAX_DEVICES * MAX_GIDS, RECEIVE_BUDGET = 64, MAX_STALE_PACKETS = 1 << 16, MAX_REJOINS = 3 };

struct held_socket {
    struct scoped_address address;
    int socket, store;
};

static struct membership {
    uint8_t slot;
    bool connected, rejoining;
    bool failure_logged; /* the latest rejoin failed, and the log has the reason */
    bool is_unsteered;   /* the broker reads the socket of some address */
    int connection;
    struct watch channel; /* also shows the broker's death */
    struct held_socket sockets[MAX_SOCKETS];
    unsigned socket_count;
} self;

static void (*deliver_datagram)(const struct datagram *datagram);
static const struct fabric_manager *manager;

static void disconnect(void)
{
    if (!self.connected)
        return;
    watch_close(&self.channel);
    descriptor_close(self.connection);
    self.connected = false;
}

static void channel_ready(struct watch *watch);

static enum log_level failure_level(void)
{
    return self.failure_logged ? LOG_DEBUG : LOG_ERROR;
}

static int open_channel(int connection)
{
    self.channel = (struct watch){.fd = -1, .ready = channel_ready};
    int error = broker_call(connection, &(struct broker_message){.request = BROKER_OPEN_CHANNEL}, &self.channel.fd);
    if (!error)
        error = watch_add(&self.channel);
    if (error) {
        descriptor_close(self.channel.fd);
        descriptor_close(connection);
        if (error != EPIPE)
            log_print(failure_level(), "cannot open a channel to the broker: %s", strerror(error));
        return error;
    }
    self.connection = connection;
    self.connected = true;
    /* Without it ACKs are not deferred, and everything else works. */
    int acks = ack_records_file();
    if (acks >= 0)
        broker_send(connection, &(struct broker_message){.request = BROKER_KEEP_ACKS}, acks);
    return 0;
}

static int join(void)
{
    struct broker_message hello = {.request = BROKER_JOIN};
    int claim, connection = broker_connect(&hello, &claim, LOG_ERROR);
    if (connection < 0)
        return -connection;
    int error = open_channel(connection);
    if (error)
        descriptor_close(claim);
    else
        self.slot = (uint8_t)hello.slot; /* the claim stays open for life */
    return error;
}

static int rejoin_once(void)
{
    disconnect();
    int connection =
        broker_connect(&(struct broker_message){.request = BROKER_REJOIN, .slot = self.slot}, NULL, failure_level());
    int error = connection < 0 ? -connection : open_channel(connection);
    if (error)
        return error;
    for (unsigned i = 0; i < self.socket_count; i++) {
        struct broker_message message = {.request = BROKER_RESTORE_STORE, .address = self.sockets[i].address};
        /* With too many descriptors in flight, the broker may still get the store from another client. */
        if (broker_send(connection, &message, self.sockets[i].store) == ETOOMANYREFS)
            broker_send(connection, &message, -1);
    }
    if (manager)
        manager->restore();
    return broker_send(connection, &(struct broker_message){.request = BROKER_RESTORED}, -1);
}

static void rejoin_if_disconnected(void);

static int rejoin(void)
{
    static struct retry retry = {.again = rejoin_if_disconnected};
    int error = EPIPE;

    log_print(self.failure_logged ? LOG_DEBUG : LOG_INFO, "the broker is gone; registering with a new one");
    self.rejoining = true;
    for (int i = 0; i < MAX_REJOINS && error == EPIPE; i++)
        error = rejoin_once();
    self.rejoining = false;
    self.failure_logged = error;
    retry_if_short(&retry, error);
    /* After a chroot, or in a sandbox, we cannot start a broker. The next program will. */
    if (error == ENOENT || error == EPERM || error == ENOSYS)
        retry_later(&retry);
    return error;
}

static void rejoin_if_disconnected(void)
{
    if (!self.connected)
        rejoin();
}

static int call(struct broker_message *message, int *passed)
{
    int error = self.connected ? broker_call(self.connection, message, passed) : EPIPE;
    for (int i = 0; i < MAX_REJOINS && error == EPIPE && self.slot && !self.rejoining; i++) {
        error = rejoin();
        if (!error)
            error = broker_call(self.connection, message, passed);
    }
    return error;
}

static void dispatch(const struct broker_datagram *message, size_t frame_size)
{
    struct datagram datagram = {broker_datagram_path(message), message->udp, message->frame, frame_size};

    if (message->frame[FRAME_SLOT_OFFSET] != 0)
        deliver_datagram(&datagram);
    else if (manager)
        manager->receive(&datagram, message->listener);
}

/* False if the broker has gone. */
static bool read_channel(unsigned budget)
{
    for (unsigned i = 0; i < budget && self.connected; i++) {
        struct broker_datagram message;
        ssize_t size = local_receive(self.channel.fd, &message, sizeof message, NULL);
        if (size <= 0)
            return size < 0 && errno == EAGAIN;
        if (size >= BROKER_DATAGRAM_HEAD + BTH_SIZE)
            dispatch(&message, (size_t)size - BROKER_DATAGRAM_HEAD);
    }
    return true;
}

static void channel_ready(struct watch *watch)
{
    if (!read_channel(RECEIVE_BUDGET))
        rejoin();
}

void fabric_take_datagrams(void)
{
    if (self.is_unsteered && self.connected)
        broker_call(self.connection, &(struct broker_message){.request = BROKER_SYNC}, NULL);
    read_channel(MAX_STALE_PACKETS);
}

static void forget_membership(void)
{
    self = (struct membership){0};
}

int fabric_join(void (*deliver)(const struct datagram *datagram))
{
    static struct fork_handler on_fork = {.child = forget_membership};
    int error = EPIPE;

    control_on_fork(&on_fork);
    deliver_datagram = deliver;
    for (int i = 0; i < MAX_REJOINS && error == EPIPE && !self.slot; i++)
        error = join();
    return self.slot ? self.slot : -error;
}

const char *fabric_port_conflict(void)
{
    if (settings()->port != ROCE_PORT)
        return "another program holds it; stop that ('ss -ulpn' names it), or choose another with --port";
    if (syscall(SYS_faccessat, AT_FDCWD, "/sys/module/rdma_rxe", F_OK) == 0)
        return "the kernel's rxe is loaded, and holds it even without a link; choose another with --port, or run "
               "'rmmod "
               "rdma_rxe'";
    return "another program holds it, or the kernel's rxe; stop the program ('ss -ulpn' names it), run 'rmmod "
           "rdma_rxe', "
           "or choose another with --port";
}

static void explain_socket(const struct gid *address, int error)
{
    const char *cause = strerror(error), *cure = "";

    if (error == EADDRINUSE) {
        cause = fabric_port_conflict();
    } else if (error == EBUSY) {
        cause = "its broker was killed, and the programs that hold it are stopped";
        cure = "; continue or end them";
    } else if (error == EMFILE || error == ETOOMANYREFS) {
        cause = "too many open files";
        cure = "; raise ulimit -n";
    } else if (error == EACCES) {
        cure = "; choose one above 1023 with --port";
    }
    log_print(LOG_ERROR, "cannot use UDP port %u on %s: %s%s", settings()->port, gid_text(address).text, cause, cure);
}

bool fabric_socket_is_steered(int fd)
{
    int shares_port = 0;
    syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_REUSEPORT, &shares_port, &(socklen_t){sizeof shares_port});
    return shares_port;
}

static int fetch_socket(struct held_socket *held)
{
    struct broker_message store = {.request = BROKER_GET_STORE, .address = held->address};
    struct broker_message socket = {.request = BROKER_GET_SOCKET, .address = held->address};

    int error = call(&store, &held->store);
    if (error)
        return error;
    /* From here on, a new broker gets the store back. */
    self.socket_count++;
    error = call(&socket, &held->socket);
    if (error) {
        self.socket_count--;
        descriptor_close(held->store);
        return error;
    }
    if (!fabric_socket_is_steered(held->socket)) {
        self.is_unsteered = true;
        return 0;
    }
    /* What waits there was sent to the slot's last owner. */
    for (int i = 0; i < MAX_STALE_PACKETS; i++)
        if (sys_recvmsg(held->socket, &(struct msghdr){0}, MSG_DONTWAIT) < 0 && errno == EAGAIN)
            break;
    return 0;
}

int fabric_socket(const struct gid *address, unsigned scope)
{
    struct scoped_address wanted = {*address, gid_is_link_local(address) ? scope : 0};

    for (unsigned i = 0; i < self.socket_count; i++)
        if (scoped_address_equal(&self.sockets[i].address, &wanted))
            return self.sockets[i].socket;
    struct held_socket *held = &self.sockets[self.socket_count];
    int error = ENOBUFS;
    if (self.socket_count < MAX_SOCKETS) {
        held->address = wanted;
        error = fetch_socket(held);
    }
    if (error)
        explain_socket(address, error);
    return error ? -error : held->socket;
}

void fabric_pass_on(const struct datagram *datagram)
{
    if (!self.connected || datagram->size > MAX_FRAME_SIZE)
        return;
    struct broker_datagram message = {.source = datagram->path.source,
                                      .destination = datagram->path.destination,
                                      .udp = datagram->udp,
                                      .traffic_class = datagram->path.traffic_class,
                                      .hop_limit = datagram->path.hop_limit,
                                      .flow_label = datagram->path.flow_label};
    memcpy(message.frame, datagram->frame, datagram->size);
    local_send(self.channel.fd, &message, BROKER_DATAGRAM_HEAD + datagram->size, -1);
}

void fabric_set_manager(const struct fabric_manager *new_manager)
{
    manager = new_manager;
}

uint8_t fabric_slot(void)
{
    return self.slot;
}

int fabric_call(struct broker_message *message)
{
    return call(message, NULL);
}

void fabric_share_capture(int fd)
{
    if (self.connected)
        broker_send(self.connection, &(struct broker_message){.request = BROKER_KEEP_CAPTURE}, fd);
}

void fabric_send(struct broker_message *message)
{
    if (self.connected)
        broker_send(self.connection, message, -1);
}
