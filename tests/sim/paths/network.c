/* A host's link. All that the host sends passes through one queue, as on an interface with a token bucket. */
#include <stdlib.h>

#include "paths.h"

enum { RECEIVE_LIMIT = 64 };

struct frame {
    struct heap_node arrival;
    const struct end *from;
    struct path path;
    struct packet packet;
    uint8_t payload[];
};

static struct host *host_of_link(const struct link *link)
{
    return host_of(worker_of(link->links));
}

static struct host *receiver_of(const struct link_channel *channel)
{
    return &world.hosts[channel - host_of_link(channel->link)->channels];
}

static struct link_channel *find_channel(struct link *link, const struct path *path, uint8_t slot)
{
    return &host_of_link(link)->channels[slot - 1];
}

static uint32_t capacity(const struct link_channel *channel)
{
    return world.plan->capacity;
}

uint64_t network_room_at(const struct host *host)
{
    return host->sent_until - MIN(host->sent_until, world.plan->queue);
}

static bool is_lost(const struct host *from, struct host *to, uint64_t arrival, uint32_t length)
{
    if (from->fate == HOST_LOSES_PACKETS || to->fate == HOST_LOSES_PACKETS)
        return chance(world.plan->loss);
    if (world.plan->link == LINK_SHARED || !host_is_stopped(to, arrival))
        return host_is_dead(to);
    to->unread_while_stopped += MAX(length, (uint32_t)MIN_CHARGE_UNIT / 2);
    return to->unread_while_stopped > world.plan->capacity;
}

static void send_packet(struct end *end, struct host *to, const struct path *path, const struct packet *packet,
                        const struct span *payload, uint32_t offset)
{
    struct host *from = end->host;

    world.outcome.packets++;
    if (world.plan->link == LINK_DROPS && world.now < network_room_at(from)) {
        world.outcome.dropped++;
        end->connection->dropped++;
        return;
    }
    from->sent_until = MAX(from->sent_until, world.now) + plan_time_for(world.plan, packet->length + FRAME_OVERHEAD);
    uint64_t arrival = from->sent_until + world.plan->delay;
    if (is_lost(from, to, arrival, packet->length))
        return;

    struct frame *frame = malloc(sizeof *frame + packet->length);
    *frame = (struct frame){.from = end, .path = *path, .packet = *packet};
    frame->packet.payload = frame->payload;
    span_read(payload, offset, frame->payload, packet->length, NULL);
    if (to->arrivals.count + 1 >= to->arrivals.capacity)
        REQUIRE(heap_reserve(&to->arrivals, to->arrivals.count + 1), "out of memory");
    heap_set(&to->arrivals, &frame->arrival, arrival);
}

/* As a socket's send buffer does, a link that pushes back keeps room for bare responses. */
static int send_run(struct link_channel *channel, struct link_route *route, const struct path *path,
                    const struct packet *run, const struct span *payload)
{
    struct end *end = CONTAINER_OF(route, struct end, eqp.route);
    struct host *from = end->host, *to = receiver_of(channel);
    bool may_wait = world.plan->link != LINK_DROPS && (run->length || !opcode_has(run->opcode, IS_RESPONSE));
    uint32_t sent = 0;
    struct packet packet;

    if (link_take_held_ack(route, &packet))
        send_packet(end, to, path, &packet, &(struct span){0}, 0);
    for (; sent < packet_count(run) && !(may_wait && world.now < network_room_at(from)); sent++) {
        packet = *run;
        packet_narrow(&packet, sent, 1);
        send_packet(end, to, path, &packet, payload, sent * run->mtu);
    }
    return (int)sent;
}

static enum silence_cause explain_silence(struct link_channel *channel, const struct link_route *route,
                                          const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now)
{
    return world.plan->is_local && host_is_stopped(receiver_of(channel), now) ? SILENCE_UNREAD : SILENCE_UNEXPLAINED;
}

static struct frame *take_first(struct host *host)
{
    struct frame *frame = CONTAINER_OF(heap_first(&host->arrivals), struct frame, arrival);

    heap_remove(&host->arrivals, &frame->arrival);
    return frame;
}

/* A full queue may have room for TID RDMA's grants and probes each time, and never for its data. */
static bool shows_delivery(const struct frame *frame)
{
    if (opcode_has(frame->packet.opcode, HAS_KDETH))
        return frame->packet.length > MAX_HEADER_SIZE;
    return frame->from == &frame->from->connection->responder;
}

static unsigned receive(struct link *link, uint64_t now)
{
    struct host *host = host_of_link(link);
    unsigned taken = 0;

    for (; taken < RECEIVE_LIMIT && heap_first_due(&host->arrivals) <= now; taken++) {
        struct frame *frame = take_first(host);
        struct arrival arrival = {
            .path = frame->path, .packet = frame->packet, .port = &host->port, .known_opcode = true};
        if (shows_delivery(frame))
            frame->from->connection->dropped = 0;
        link->links->receiver(link->links, &arrival, now);
        free(frame);
    }
    return taken;
}

#define COMMON_OPS                                                                                                     \
    .find_channel = find_channel, .capacity = capacity, .send = send_run, .explain_silence = explain_silence,          \
    .receive = receive

void network_attach(struct host *host)
{
    static const struct link_ops shared_ops = {COMMON_OPS, .shared = true}, network_ops = {COMMON_OPS};
    struct links *links = &host->worker.links;

    links_add(links, &host->link, world.plan->link == LINK_SHARED ? &shared_ops : &network_ops);
    REQUIRE(link_add_address(links, &host->port, &host->address, 0) == 0, "an address was refused");
    for (unsigned i = 0; i < MAX_HOSTS; i++)
        host->channels[i].link = &host->link;
}

void network_detach(struct host *host)
{
    while (host->arrivals.count)
        free(take_first(host));
    heap_reserve(&host->arrivals, 0);
}
