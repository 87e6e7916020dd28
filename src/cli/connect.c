/* What `uroce doctor` runs under the preload to check rdma_cm: a plain librdmacm program that connects to itself. */
#include <errno.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

#include "cli/command.h"
#include "os/netdev.h"
#include "os/settings.h"

enum { TIMEOUT_MS = 30000 };

/* Returns the event's ID. */
static struct rdma_cm_id *await_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    errno = ETIMEDOUT;
    require(poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, TIMEOUT_MS) == 1, "get an rdma_cm event");
    require(rdma_get_cm_event(channel, &event) == 0, "read an rdma_cm event");
    if (event->event != type) {
        complain("expected %s, but got %s with status %d", rdma_event_str(type), rdma_event_str(event->event),
                 event->status);
        exit(EXIT_FAILURE);
    }
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static struct rdma_cm_id *create_id(void)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *id;

    require(channel, "create an rdma_cm event channel");
    require(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0, "create an rdma_cm ID");
    return id;
}

static void create_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr init = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    require(rdma_create_qp(id, NULL, &init) == 0, "create a QP");
}

static struct rdma_cm_id *listen_on_first_address(void)
{
    struct rdma_cm_id *listener = create_id();
    struct sockaddr_storage address;
    struct netdev netdev;

    errno = netdev_query(settings()->netdevs[0], &netdev);
    require(!errno, "read the interface");
    gid_to_sockaddr(&address, &netdev.gids[0], 0, netdev.index);
    require(rdma_bind_addr(listener, (struct sockaddr *)&address) == 0 && rdma_listen(listener, 1) == 0, "listen");
    return listener;
}

static int connect_to_self(int argc, char **argv)
{
    struct rdma_cm_id *listener = listen_on_first_address(), *client = create_id();

    require(rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), TIMEOUT_MS) == 0, "resolve the address");
    await_event(client->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    require(rdma_resolve_route(client, TIMEOUT_MS) == 0, "resolve the route");
    await_event(client->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    create_qp(client);
    require(rdma_connect(client, NULL) == 0, "connect");

    struct rdma_cm_id *server = await_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    create_qp(server);
    require(rdma_accept(server, NULL) == 0, "accept");
    await_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);
    await_event(server->channel, RDMA_CM_EVENT_ESTABLISHED);

    require(rdma_disconnect(client) == 0, "disconnect");
    await_event(server->channel, RDMA_CM_EVENT_DISCONNECTED);
    return EXIT_SUCCESS;
}

const struct command connect_command = {.name = "connect", .arguments = "", .main = connect_to_self};
