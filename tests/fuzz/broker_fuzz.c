/*
 * The broker's code in this process, with the input as its clients: requests, descriptors, datagrams and hang-ups. It
 * binds and sends to what the input names, so it runs only in a network namespace of its own.
 * Once its clients have gone it must hold nothing.
 *
 * System calls take most of the time, so a step seldom ends a connection, and most datagrams go straight to the router.
 */
#include "broker/client.h"
#include "broker/group.h"
#include "broker/orphans.h"
#include "broker/router.h"
#include "broker/slots.h"
#include "fabric/local.h"
#include "input.h"
#include "isolate.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/settings.h"
#include "os/sys.h"

enum { CLIENTS = 3, MAX_STEPS = 60 };

static struct far_end {
    int connection, channel, store, claim;
    uint32_t slot;
} clients[CLIENTS];

static struct gid take_address(void)
{
    static const struct gid addresses[] = {
        {{[10] = 0xff, 0xff, 127, 0, 0, 1}},
        {{[10] = 0xff, 0xff, 127, 0, 0, 2}},
        {{[15] = 1}},
        {{[10] = 0xff, 0xff}},
        {{0}},
        {{0xfe, 0x80, [15] = 1}},
    };
    return TAKE_FROM(addresses);
}

static uint32_t take_id(void)
{
    uint32_t slot = clients[take(CLIENTS)].slot;
    return slot << 24 | take(4);
}

static void hang_up(struct far_end *client)
{
    descriptor_close(client->connection);
    descriptor_close(client->channel);
    descriptor_close(client->store);
    descriptor_close(client->claim);
    *client = (struct far_end){-1, -1, -1, -1, client->slot};
}

static void read_replies(struct far_end *client)
{
    struct broker_message reply;
    struct broker_datagram datagram;
    int passed;

    while (local_receive(client->connection, &reply, sizeof reply, &passed) > 0) {
        REQUIRE(reply.version == BROKER_VERSION && (passed < 0 || !reply.error));
        if (reply.request == BROKER_JOIN && !reply.error)
            client->slot = reply.slot;
        int unwanted = -1, *place = reply.request == BROKER_OPEN_CHANNEL ? &client->channel
                                    : reply.request == BROKER_GET_STORE  ? &client->store
                                    : reply.request == BROKER_JOIN       ? &client->claim
                                                                         : &unwanted;
        descriptor_close(*place);
        *place = passed;
        descriptor_close(unwanted);
    }
    while (local_receive(client->channel, &datagram, sizeof datagram, NULL) > 0)
        continue;
}

static void fill_request(struct broker_message *message)
{
    if (message->request == BROKER_REJOIN) {
        message->slot = take_id() >> 24;
    } else if (message->request == BROKER_BIND || message->request == BROKER_UNBIND) {
        message->binding.handle = take(4);
        message->binding.port = (uint16_t)take(3);
        message->binding.address = take_address();
        message->binding.flags = take(8);
    } else if (message->request == BROKER_SET_RECORD) {
        message->record.path.source = take_address();
        message->record.path.destination = take_address();
        message->record.local_id = take_id();
        message->record.remote_id = take_id();
        message->record.flags = take(8);
    } else {
        message->address.gid = take_address();
    }
}

static void send_request(struct far_end *client)
{
    struct broker_message message = {.version = BROKER_VERSION, .request = take(BROKER_SET_RECORD + 2)};
    const int descriptors[] = {-1, client->store, client->channel, client->claim};

    fill_request(&message);
    uint32_t how = take(32);
    if (how == 1)
        take_damage(&message, sizeof message);
    size_t size = how == 2 ? take(sizeof message) : sizeof message;
    local_send(client->connection, &message, size, take(4) ? -1 : TAKE_FROM(descriptors));
}

static void send_datagram(const struct far_end *client, bool by_channel)
{
    static struct broker_datagram datagram;
    struct cm_message message = {.type = (uint16_t)(CM_REQ + take(CM_SIDR_REP - CM_REQ + 1))};
    uint8_t mad[MAD_SIZE];

    datagram = (struct broker_datagram){.source = take_address()};
    datagram.destination = take_address();
    message.local_id = take_id();
    message.remote_id = take_id();
    message.service_id = take(3);
    cm_ip_header_build(message.private_data, &(struct cm_ip_header){datagram.source, datagram.destination, 1});
    mad_build(mad, &message);

    struct path path = broker_datagram_path(&datagram);
    struct packet packet = mad_packet(mad);
    struct frame_layout layout = frame_measure(&path, &packet);
    frame_build(datagram.frame, &layout, &path, &packet);
    memcpy(datagram.frame + layout.payload, mad, MAD_SIZE);
    size_t size = BROKER_DATAGRAM_HEAD + layout.size;
    uint32_t how = take(4);
    if (how & 1)
        take_damage(&datagram, size);
    icrc_seal(&path, &datagram.udp, datagram.frame, &layout);
    if (by_channel)
        local_send(client->channel, &datagram, how == 2 ? take(sizeof datagram) : size, -1);
    else
        router_route(&datagram, how == 2 ? take(MAX_FRAME_SIZE) : layout.size);
}

static void connect_client(struct far_end *client, bool joins)
{
    static const uint32_t greeting[] = {BROKER_JOIN, BROKER_OPEN_CHANNEL};
    int ends[2];

    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) == 0);
    client->connection = ends[0];
    REQUIRE(client_add(ends[1]));
    for (size_t i = 0; joins && i < ARRAY_SIZE(greeting); i++)
        local_send(ends[0], &(struct broker_message){.version = BROKER_VERSION, .request = greeting[i]},
                   sizeof(struct broker_message), -1);
}

static void step(struct far_end *client, uint32_t action)
{
    if (action >= 20) {
        send_datagram(client, false);
    } else if (client->connection < 0) {
        connect_client(client, action != 1);
        watch_dispatch();
        read_replies(client);
    } else if (action < 12) {
        send_request(client);
    } else if (action < 14) {
        send_datagram(client, true);
    } else if (action == 14) {
        hang_up(client);
    } else {
        watch_dispatch();
        orphans_tick(clock_now());
        read_replies(client);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    CONTROL_SCOPE();
    REQUIRE(watch_descriptor() >= 0);

    input = (struct input){data, size};
    for (struct far_end *client = clients; client < clients + CLIENTS; client++)
        *client = (struct far_end){-1, -1, -1, -1, 0};
    for (int steps = 0; steps < MAX_STEPS && input.left; steps++) {
        struct far_end *client = &clients[take(CLIENTS)];
        step(client, take(32));
    }
    watch_dispatch();

    for (struct far_end *client = clients; client < clients + CLIENTS; client++)
        hang_up(client);
    watch_dispatch();
    /* Time only moves on, from one input to the next too. */
    static uint64_t later;
    for (uint64_t due = clock_now(); due != NEVER; due = orphans_tick(later))
        later = MAX(later, due);
    watch_dispatch();
    groups_close_unused(later, 0);
    /* The watch came first, so it has the lowest number. */
    REQUIRE(!clients_any() && descriptor_next(watch_descriptor() + 1) < 0);
    return 0;
}
