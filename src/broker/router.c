#include "broker/router.h"

#include "broker/bindings.h"
#include "broker/group.h"
#include "broker/orphans.h"
#include "broker/slots.h"
#include "cm/answers.h"
#include "os/clock.h"
#include "os/settings.h"

#define REOPEN_TIME MILLISECONDS(500)

struct arrival {
    struct broker_datagram *datagram;
    size_t frame_size;
    struct path path;
    struct cm_message message;
};

bool router_can_send(const struct path *path)
{
    uint8_t global;

    memcpy(&global, &path->global, sizeof global);
    return path->format <= LINK_OPA && global <= 1;
}

void router_send_packet(const struct path *path, const struct packet *packet)
{
    const struct group *group = group_find(&path->source);
    if (!group)
        return;
    uint8_t frame[MAX_FRAME_SIZE];
    struct frame_layout layout = frame_measure(path, packet);
    struct udp_fields udp = {.source_port = settings()->port, .destination_port = settings()->port};

    frame_build(frame, &layout, path, packet);
    if (packet->length)
        memcpy(frame + layout.payload, packet->payload, packet->length);
    icrc_seal(path, &udp, frame, &layout);
    group_send(group, &path->destination, frame, layout.size);
}

void router_send(const struct path *path, const struct cm_message *message)
{
    uint8_t mad[MAD_SIZE];

    mad_build(mad, message);
    struct packet packet = mad_packet(mad);
    router_send_packet(path, &packet);
}

static void deliver(const struct arrival *arrival, const struct client *client)
{
    client_deliver(client, arrival->datagram, arrival->frame_size);
}

static void answer(const struct arrival *arrival, const struct cm_message *message)
{
    struct path path = cm_reverse_path(&arrival->path);
    router_send(&path, message);
}

/* Also names the listener in the datagram. Without one, `reason` says why. */
static struct client *find_listener(const struct arrival *arrival, enum reject_reason *reason)
{
    uint64_t service = arrival->message.service_id;
    uint16_t space = (uint16_t)(service >> 16), port = (uint16_t)service;
    const struct gid *address = &arrival->path.destination;

    *reason = REJECT_BAD_SERVICE_ID;
    if (service != cm_service_id(space, port) || !binding_port_is_open(space, port))
        return NULL;
    *reason = REJECT_CONSUMER;
    struct client *client = binding_find_listener(space, port, address, &arrival->datagram->listener);
    /* A wildcard covers only the addresses of its own process's devices. */
    const struct group *group = group_find(address);
    return client && group && group->used_by[client->slot] ? client : NULL;
}

/*
 * Some servers close their listener, and open another just as their client connects again. They count on the time
 * that an adapter takes to make a QP. We take less, so for a moment such requests are left to come again.
 */
static bool listener_was_closed(uint64_t service)
{
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        struct client *client = slot_owner((uint8_t)slot);
        /* perftest comes back on the same port, but for UD in another port space. */
        if (!client || !client->closed.service || (uint16_t)client->closed.service != (uint16_t)service)
            continue;
        uint64_t now = clock_now();
        if (!client->closed.until)
            client->closed.until = now + REOPEN_TIME;
        if (now < client->closed.until)
            return true;
    }
    return false;
}

static bool listener_may_return(uint64_t service)
{
    uint16_t space = (uint16_t)(service >> 16), port = (uint16_t)service;

    /* For the same reason qperf gets away with telling its client the port between binding and listening. */
    return slots_recovering() || listener_was_closed(service) || slots_listener_not_rejoined(space, port) ||
           binding_await_listener(space, port, clock_now(), REOPEN_TIME);
}

static void route_request(const struct arrival *arrival)
{
    enum reject_reason reason = REJECT_CONSUMER;
    /* A repeated REQ belongs to its connection, which may have outlived the listener. */
    struct client *client = orphans_find_request(&arrival->path.source, arrival->message.local_id);

    if (client || (client = find_listener(arrival, &reason))) {
        deliver(arrival, client);
    } else if (!listener_may_return(arrival->message.service_id)) {
        struct cm_message refusal = cm_refusal(&arrival->message, reason);
        answer(arrival, &refusal);
    }
}

/* The peer gave up before it learnt our ID, and its REQ may still be on the way to any listener. */
static void route_withdrawal(const struct arrival *arrival)
{
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        const struct client *client = slot_owner((uint8_t)slot);
        if (client && client->record_count)
            deliver(arrival, client);
    }
}

static bool may_have_connections(uint8_t slot)
{
    return !slot_is_restored(slot) || (slot_owner(slot) && slot_owner(slot)->uses_cm);
}

static void route_message(const struct arrival *arrival)
{
    const struct cm_message *message = &arrival->message;
    uint8_t slot = cm_id_slot(message->remote_id);

    if (message->type == CM_DREP)
        orphans_acknowledge(&arrival->path.source, message);
    if (message->type == CM_REQ || message->type == CM_SIDR_REQ) {
        route_request(arrival);
    } else if (message->type == CM_REJ && !message->remote_id) {
        route_withdrawal(arrival);
    } else if (message->type == CM_DREQ && !may_have_connections(slot)) {
        struct cm_message drep = cm_answer(message, CM_DREP);
        answer(arrival, &drep);
    } else {
        deliver(arrival, slot_owner(slot));
    }
}

/* Only a program can tell its user that NAT is in the way. It checks the ICRC again, and takes no such request. */
static void route_bad_request(const struct arrival *arrival)
{
    enum reject_reason reason;

    if (arrival->message.type != CM_REQ && arrival->message.type != CM_SIDR_REQ)
        return;
    const struct client *listener = find_listener(arrival, &reason);
    if (listener && listener->checks_icrc)
        deliver(arrival, listener);
}

static void route_mad(struct arrival *arrival)
{
    struct broker_datagram *datagram = arrival->datagram;
    struct packet packet;
    struct frame_layout layout;

    arrival->path = broker_datagram_path(datagram);
    if (frame_parse(&packet, &layout, &arrival->path, datagram->frame, arrival->frame_size) != PARSE_OK ||
        !packet_is_mad(&packet) || !mad_parse(&arrival->message, packet.payload))
        return;
    if (icrc_check(&arrival->path, &datagram->udp, datagram->frame, &layout))
        route_message(arrival);
    else
        route_bad_request(arrival);
}

void router_route(struct broker_datagram *datagram, size_t frame_size)
{
    struct arrival arrival = {.datagram = datagram, .frame_size = frame_size};

    if (frame_size < BTH_SIZE)
        return;
    datagram->listener = 0;
    if (datagram->frame[FRAME_SLOT_OFFSET] != 0)
        deliver(&arrival, slot_owner(datagram->frame[FRAME_SLOT_OFFSET]));
    else
        route_mad(&arrival);
}
