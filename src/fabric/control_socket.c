#include "fabric/control_socket.h"

#include <errno.h>
#include <stdio.h>

#include "fabric/local.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/lock.h"
#include "os/retry.h"
#include "os/settings.h"
#include "os/sys.h"

enum { RING_FORMAT_VERSION = 3, MAX_CLIENTS = 64 };

struct message {
    uint64_t request;
    uint8_t body[CONTROL_MAX_BODY];
};

struct name {
    char text[48];
};

/* A connection whose first message has not been handled. */
struct client {
    struct watch watch;
    uint64_t serial; /* 0 in a free entry */
};

static control_handler *handlers[CONTROL_REQUESTS];
static void (*take_notice)(const void *body, size_t size);

static struct control_socket {
    /* A leaf, so that notices can be read without the control lock, whose holder may be waiting for the broker. */
    struct lock lock;
    struct watch listener; /* changes only under both locks */
    struct client clients[MAX_CLIENTS];
    uint64_t serial;

    /* The control lock covers these. */
    uint8_t slot;
    int spare; /* an unbound socket, for changing the name when no descriptor can be had */
} self = {.listener.fd = -1, .spare = -1};

static struct name slot_name(uint8_t slot, bool takes_rings)
{
    struct name name;

    if (takes_rings)
        snprintf(name.text, sizeof name.text, CONTROL_SOCKET_PREFIX "%u.rings%d", slot, RING_FORMAT_VERSION);
    else
        snprintf(name.text, sizeof name.text, CONTROL_SOCKET_PREFIX "%u", slot);
    return name;
}

/* Processes in different PID namespaces may see the same ID. */
static struct name process_name(void)
{
    struct name name;

    snprintf(name.text, sizeof name.text, CONTROL_SOCKET_BY_PID "%d.%x", getpid(), (uint32_t)sys_random());
    return name;
}

static void hang_up(struct client *client)
{
    watch_close(&client->watch);
    client->serial = 0;
}

/* Leaves the message unread. Returns the size of its body, or -1 with errno. */
static ssize_t peek(const struct client *client, struct message *message)
{
    ssize_t size = local_peek(client->watch.fd, message, sizeof *message, NULL);

    if (size >= (ssize_t)sizeof message->request)
        return size - (ssize_t)sizeof message->request;
    if (size >= 0)
        errno = EPROTO;
    return -1;
}

/* Returns whether the caller has sent a request that needs the control lock. */
static bool examine(struct client *client)
{
    struct message message;
    ssize_t size = peek(client, &message);

    if (size < 0 && errno == EAGAIN)
        return false;
    if (size >= 0 && message.request < CONTROL_REQUESTS && handlers[message.request])
        return true;
    if (size >= 0 && message.request == CONTROL_NOTICE && take_notice)
        take_notice(message.body, (size_t)size);
    hang_up(client);
    return false;
}

/* Another thread may have changed the entry since the event. */
static void client_ready(struct watch *watch)
{
    struct client *client = CONTAINER_OF(watch, struct client, watch);
    struct message message;
    int connection = -1, passed;

    lock_take(&self.lock);
    if (client->serial && examine(client)) {
        watch_remove(watch);
        connection = watch->fd;
        client->serial = 0;
    }
    lock_give(&self.lock);
    if (connection < 0)
        return;

    ssize_t size = local_receive(connection, &message, sizeof message, &passed);
    if (size < (ssize_t)sizeof message.request) {
        descriptor_close(connection);
        return;
    }
    handlers[message.request](connection, message.body, (size_t)size - sizeof message.request, passed);
}

/* A free entry, or else that of the oldest caller who has sent nothing. NULL if all have sent requests. */
static struct client *choose_entry(void)
{
    struct client *oldest = NULL;

    for (struct client *client = self.clients; client < self.clients + MAX_CLIENTS; client++)
        if (!client->serial)
            return client;
    for (struct client *client = self.clients; client < self.clients + MAX_CLIENTS; client++)
        if (!examine(client) && (!oldest || client->serial < oldest->serial))
            oldest = client;
    return oldest;
}

/* Returns 0 if there may be more to accept, EAGAIN if there is nobody, EBUSY if there is no room, or another errno. */
static int accept_one(void)
{
    struct client *client = choose_entry();
    if (!client)
        return EBUSY;
    int fd = local_accept(self.listener.fd, NULL);
    if (fd < 0)
        return errno == EACCES ? 0 : errno;

    if (client->serial)
        hang_up(client);
    *client = (struct client){.watch = {.fd = fd, .ready = client_ready}, .serial = ++self.serial};
    int error = watch_add(&client->watch);
    if (error)
        hang_up(client);
    else
        examine(client);
    return error;
}

/* Bounded, because callers may never stop coming. */
static void accept_waiting(void)
{
    for (int i = 0; i < SOMAXCONN && self.listener.fd >= 0; i++)
        if (accept_one())
            return;
}

static void listener_ready(struct watch *watch)
{
    lock_take(&self.lock);
    int error = accept_one();
    lock_give(&self.lock);

    /* After any other failure the listener stays readable, and looking again would spin. */
    if (!error || error == EBUSY)
        watch_again(watch);
    else if (error != EAGAIN)
        control_socket_back_off();
}

/* Makes `fd` the listener, or closes it and returns an errno. */
static int listen_as(int fd, struct name name, bool keeps_waiting_callers)
{
    fd = local_listen_on(fd, settings()->port, name.text);
    if (fd < 0)
        return errno;

    lock_take(&self.lock);
    if (keeps_waiting_callers)
        accept_waiting();
    watch_close(&self.listener);
    self.listener = (struct watch){.fd = fd, .ready = listener_ready};
    int error = watch_add_arrivals(&self.listener);
    if (error)
        watch_close(&self.listener);
    lock_give(&self.lock);
    return error;
}

static void take_name(void);

static struct retry retry = {.again = take_name};

/* Without a spare the slot's name could not be given up, so it is not taken. */
static int take_slot_name(void)
{
    struct name name = slot_name(self.slot, handlers[CONTROL_OFFER_RING]);

    if (self.spare < 0)
        self.spare = local_socket();
    if (self.spare < 0)
        return errno;
    if (local_has_name(self.listener.fd, settings()->port, name.text))
        return 0;
    return listen_as(local_socket(), name, true);
}

static void take_name(void)
{
    int error = 0;

    if (self.slot)
        error = take_slot_name();
    else if (self.listener.fd < 0)
        error = listen_as(local_socket(), process_name(), true);
    retry_if_short(&retry, error);
}

void control_socket_back_off(void)
{
    if (self.spare < 0)
        return;
    if (listen_as(self.spare, process_name(), false)) {
        lock_take(&self.lock);
        watch_close(&self.listener);
        lock_give(&self.lock);
    }
    self.spare = -1;
    retry_later(&retry);
}

static void forget_socket(void)
{
    self = (struct control_socket){.listener.fd = -1, .spare = -1};
}

void control_socket_open(uint8_t slot)
{
    static struct fork_handler on_fork = {.child = forget_socket};

    control_on_fork(&on_fork);
    self.slot = slot;
    take_name();
}

void control_socket_handle(enum control_request request, control_handler *handler)
{
    lock_take(&self.lock);
    handlers[request] = handler;
    lock_give(&self.lock);
}

void control_socket_handle_notices(void (*take)(const void *body, size_t size))
{
    lock_take(&self.lock);
    take_notice = take;
    lock_give(&self.lock);
}

void control_socket_read_notices(void)
{
    lock_take(&self.lock);
    for (struct client *client = self.clients; client < self.clients + MAX_CLIENTS; client++)
        if (client->serial)
            examine(client);
    accept_waiting();
    lock_give(&self.lock);
}

static bool has_sent(const struct client *client, enum control_request request)
{
    struct message message;

    lock_take(&self.lock);
    bool found = client->serial && peek(client, &message) >= 0 && message.request == request;
    lock_give(&self.lock);
    return found;
}

void control_socket_serve(enum control_request request)
{
    /* More callers may wait than there are entries, and each that is served makes room for another. */
    for (int served = 0, before = -1; served > before && served < SOMAXCONN;) {
        before = served;
        lock_take(&self.lock);
        accept_waiting();
        lock_give(&self.lock);
        for (struct client *client = self.clients; client < self.clients + MAX_CLIENTS; client++) {
            if (has_sent(client, request)) {
                client_ready(&client->watch);
                served++;
            }
        }
    }
}

int control_socket_connect(uint8_t slot, enum control_request request)
{
    int fd = local_connect(settings()->port, slot_name(slot, true).text, NULL);

    if (fd < 0 && errno == ECONNREFUSED && request != CONTROL_OFFER_RING)
        fd = local_connect(settings()->port, slot_name(slot, false).text, NULL);
    return fd;
}

int control_socket_send(int connection, enum control_request request, const void *body, size_t size, int passed)
{
    struct message message = {.request = request};

    if (size > sizeof message.body)
        return EMSGSIZE;
    if (size)
        memcpy(message.body, body, size);
    return local_send(connection, &message, sizeof message.request + size, passed);
}
