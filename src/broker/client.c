#include "broker/client.h"

#include <errno.h>
#include <stdlib.h>

#include "broker/bindings.h"
#include "broker/group.h"
#include "broker/orphans.h"
#include "broker/owed_acks.h"
#include "broker/requests.h"
#include "broker/router.h"
#include "broker/slots.h"
#include "fabric/local.h"
#include "link/capture/pcapng.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/sys.h"

enum { MAX_RECORDS = 1 << 18, READ_BUDGET = 64, CHANNEL_BUFFER = 2 << 20 };

#define ACCEPT_PAUSE MILLISECONDS(100)

static struct watch listener;
static uint64_t listen_again_at = NEVER;
static unsigned client_count;
static bool has_refused;

static void remove_client(struct client *client)
{
    watch_close(&client->connection);
    watch_close(&client->channel);
    /* These go ahead of the disconnections, which would flush the requests that they complete. */
    owed_acks_send(client->acks);
    descriptor_close(client->acks);
    if (client->capture >= 0)
        pcapng_mend(client->capture);
    descriptor_close(client->capture);
    if (client->slot) {
        slot_release(client->slot, clock_now());
        groups_forget(client->slot);
        bindings_drop_all(client);
        orphans_adopt(client);
    }
    has_refused |= client->is_refused;
    client_count--;
    free(client);
}

static void refuse_version(struct client *client)
{
    struct broker_message refusal = {.version = BROKER_VERSION, .error = EPROTO};
    local_send(client->connection.fd, &refusal, sizeof refusal, -1);
    client->is_refused = true;
}

static void connection_ready(struct watch *watch)
{
    struct client *client = CONTAINER_OF(watch, struct client, connection);

    for (int i = 0; i < READ_BUDGET; i++) {
        struct broker_message message;
        int passed;
        ssize_t size = local_receive(watch->fd, &message, sizeof message, &passed);
        /* A reset is reported ahead of the messages that came before it, and those still count. */
        if (size < 0 && (errno == EAGAIN || errno == ECONNRESET))
            return;
        if (size != sizeof message || message.version != BROKER_VERSION) {
            descriptor_close(passed);
            if (size > 0)
                refuse_version(client);
            remove_client(client);
            return;
        }
        request_serve(client, &message, passed);
    }
}

static void channel_ready(struct watch *watch)
{
    for (int i = 0; i < READ_BUDGET; i++) {
        struct broker_datagram datagram;
        ssize_t size = local_receive(watch->fd, &datagram, sizeof datagram, NULL);
        if (size < 0 && errno == EAGAIN)
            return;
        if (size < BROKER_DATAGRAM_HEAD) {
            watch_close(watch);
            return;
        }
        router_route(&datagram, (size_t)size - BROKER_DATAGRAM_HEAD);
    }
}

struct client *client_add(int connection)
{
    struct client *client = calloc(1, sizeof *client);
    if (client) {
        client->connection = (struct watch){connection, connection_ready};
        client->channel = (struct watch){-1, channel_ready};
        client->capture = client->acks = -1;
    }
    if (!client || watch_add(&client->connection)) {
        descriptor_close(connection);
        free(client);
        return NULL;
    }
    client_count++;
    return client;
}

int client_open_channel(struct client *client, int *far_end)
{
    int ends[2];
    watch_close(&client->channel);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) != 0)
        return errno;
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){CHANNEL_BUFFER}, sizeof(int));
    client->channel.fd = ends[0];
    *far_end = ends[1];
    return watch_add(&client->channel);
}

void client_deliver(const struct client *client, const struct broker_datagram *datagram, size_t frame_size)
{
    if (client && client->channel.fd >= 0)
        local_send(client->channel.fd, datagram, BROKER_DATAGRAM_HEAD + frame_size, -1);
}

bool client_is_behind(const struct client *client)
{
    /* Linux calls a local socket writable until a quarter of its buffer is in use. */
    struct pollfd channel = {.fd = client->channel.fd, .events = POLLOUT};
    return channel.fd >= 0 && sys_ppoll(&channel, 1, &(struct timespec){0}) == 0;
}

bool client_is_gone(const struct client *client)
{
    return local_is_hung_up(client->connection.fd);
}

bool client_charge(struct client *client)
{
    if (client->record_count == MAX_RECORDS)
        return false;
    client->record_count++;
    client->uses_cm = true;
    return true;
}

static void listener_ready(struct watch *watch)
{
    struct ucred peer;
    int connection = local_accept(watch->fd, &peer);
    if (connection >= 0) {
        /* A member of our group that was not given --group hangs up without a word. */
        struct client *client = client_add(connection);
        if (client)
            client->is_refused = peer.uid != geteuid();
    } else if (errno == EACCES) {
        has_refused = true;
    } else if (errno != EAGAIN) {
        /* Out of descriptors: the listener would stay readable, and the loop would spin. */
        watch_remove(watch);
        listen_again_at = clock_now() + ACCEPT_PAUSE;
    }
}

int clients_listen(int fd)
{
    listener = (struct watch){fd, listener_ready};
    return watch_add(&listener);
}

uint64_t clients_tick(uint64_t now)
{
    if (now >= listen_again_at)
        listen_again_at = watch_add(&listener) ? now + ACCEPT_PAUSE : NEVER;
    return listen_again_at;
}

bool clients_any(void)
{
    return client_count > 0;
}

bool clients_take_refusal(void)
{
    bool came = has_refused;
    has_refused = false;
    return came;
}
