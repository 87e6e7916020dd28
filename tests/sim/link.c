/* A worker's two simulated links, which stand where shared memory and UDP do. They send and receive over channels. */
#include "sim.h"

/* What one channel may deliver in a round. */
enum { RECEIVE_LIMIT = 64 };

static struct process *process_of_link(const struct link *link)
{
    return process_of(worker_of(link->links));
}

static struct channel *channel_of(const struct link_channel *base)
{
    return CONTAINER_OF(base, struct channel, base);
}

static struct node *node_of_route(const struct link_route *route)
{
    return CONTAINER_OF(route, struct node, eqp.route);
}

static struct link_channel *find_channel(struct link *link, const struct path *path, uint8_t slot)
{
    struct process *process = process_of_link(link);
    struct channel *channel = channel_between(process, &world.processes[slot - 1]);

    if (link->ops->shared && !channel->shared)
        return NULL;
    /* The last link must find a channel for every path, even one that will not be used. */
    if (!link->ops->shared && channel->shared)
        return &process->unused_channel;
    channel->base.link = link;
    return &channel->base;
}

static uint32_t capacity(const struct link_channel *base)
{
    return channel_of(base)->window;
}

static bool send_batch(struct process *process)
{
    unsigned count = process->batch_count;

    for (unsigned i = 0; i < count; i++)
        channel_send(process->batch[i]);
    process->batch_count = 0;
    return count;
}

static void add_to_batch(struct process *process, struct transfer *transfer)
{
    if (process->batch_count == BATCH_FRAMES)
        send_batch(process);
    if (!process->batch_count)
        process->batched_at = world.now;
    process->batch[process->batch_count++] = transfer;
    link_note_unflushed(&process->worker.links, 0);
}

/* Sends the first `count` packets of a run. */
static void send_packets(struct channel *channel, struct link_route *route, const struct path *path,
                         const struct packet *run, const struct span *payload, uint32_t count)
{
    struct node *node = node_of_route(route);
    struct packet part = *run;

    node->process->background.idle_since = world.now;
    if (opcode_table[run->opcode].operation == OPERATION_ACKNOWLEDGE)
        node->ack_owed_at = 0;
    if (channel->carries_runs) {
        packet_narrow(&part, 0, count);
        /* Shared memory asks for an ACK even if the ring fills before the run ends. */
        if (channel->shared)
            part.ack_request = run->ack_request;
        route->position = MAX(route->position, channel_send(transfer_of_run(channel, path, &part, payload)));
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        part = *run;
        packet_narrow(&part, i, 1);
        add_to_batch(node->process, transfer_of_frame(channel, path, &part, payload, i * run->mtu));
    }
}

/* Keeps room for a held ACK, since nobody sends that again. */
static uint32_t room_in(const struct channel *channel, const struct link_route *route)
{
    uint32_t taken = channel->packets + (route->ack_state == ACK_HELD ? 1 : 0);

    return channel->carries_runs ? channel->capacity - MIN(taken, channel->capacity) : UINT32_MAX;
}

static int send_run(struct link_channel *base, struct link_route *route, const struct path *path,
                    const struct packet *run, const struct span *payload)
{
    struct channel *channel = channel_of(base);
    uint32_t count = MIN(packet_count(run), room_in(channel, route));
    struct packet ack;

    if (count < packet_count(run)) {
        world.cases[CASE_LINK_FULL]++;
        route->position = MAX(route->position, channel->busy_until + channel->delay);
    }
    if (!count)
        return 0;
    if (link_take_held_ack(route, &ack)) {
        world.cases[CASE_ACK_WITH_REPLY]++;
        send_packets(channel, route, path, &ack, &(struct span){0}, 1);
    }
    send_packets(channel, route, path, run, payload, count);
    return (int)count;
}

static bool flush(struct link *link, unsigned tx_queues, const struct timespec *limit)
{
    return world.running && send_batch(process_of_link(link));
}

/* As with shared memory, the sender of runs can see whether its last has been read. `position` is when that arrives. */
static enum silence_cause explain_silence(struct link_channel *base, const struct link_route *route,
                                          const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now)
{
    const struct channel *channel = channel_of(base);
    const struct requester *requester = &node_of_route(route)->eqp.qp.requester;

    if (!channel->carries_runs)
        return SILENCE_UNEXPLAINED;
    /* Nor can a peer answer a run of which it has only been sent the start. */
    bool is_cut = world.clean && !channel->shared && requester->next < requester->run_end;
    bool is_unread = is_cut || heap_first_due(&channel->transfers) <= route->position;
    return is_unread ? SILENCE_UNREAD : SILENCE_UNEXPLAINED;
}

static void deliver(struct process *process, const struct transfer *transfer, uint64_t now)
{
    struct links *links = &process->worker.links;
    struct arrival arrival = {.port = &process->port, .known_opcode = true};

    if (!transfer_parse(transfer, &arrival)) {
        port_count(&process->port, COUNTER_BAD_ICRC, 1);
        return;
    }
    struct engine_qp *eqp = worker_find_qp(&process->worker, packet_qpn(&arrival.packet));
    REQUIRE(eqp, "a packet is for an unknown QP");
    links->receiver(links, &arrival, now);
    if (eqp->held.packets.first)
        world.cases[CASE_HELD_PACKET]++;
    model_watch(&node_of(&eqp->qp)->peer->flow);
}

static unsigned receive_from(struct channel *channel, uint64_t now)
{
    unsigned taken = 0;
    struct transfer *transfer;

    for (; taken < RECEIVE_LIMIT && (transfer = channel_peek(channel)); taken++) {
        deliver(channel->receiver, transfer, now);
        channel_consume(transfer);
    }
    return taken;
}

static unsigned receive(struct link *link, uint64_t now)
{
    struct process *process = process_of_link(link);
    unsigned taken = 0;

    for (struct channel *channel = process->inbound; channel < process->inbound + world.process_count; channel++) {
        if (channel->shared != link->ops->shared || !channel_peek(channel))
            continue;
        taken += receive_from(channel, now);
        channel_update_receiver(channel);
    }
    process->round_at = world.now;
    /* Those that the round has taken already were held for a receive. */
    if (taken || process->worker.round.packets)
        process->background.idle_since = world.now;
    return taken;
}

static bool send_predicted(struct link_channel *base, struct link_route *route, const struct qp *qp,
                           const struct short_packet *packet)
{
    struct channel *channel = channel_of(base);
    uint8_t bytes[MAX_HEADER_SIZE + MAX_MTU];
    struct packet run;
    struct span payload;

    if (room_in(channel, route) < (unsigned)packet->has_ack + packet->has_request)
        return false;
    world.cases[CASE_PREDICTED_SEND]++;
    if (packet->has_ack) {
        short_build_ack(bytes, packet);
        REQUIRE(packet_parse(&run, bytes, ACK_SIZE) == PARSE_OK, "a short ACK does not parse");
        run.mtu = (uint16_t)qp->mtu;
        send_packets(channel, route, &qp->path, &run, &(struct span){0}, 1);
    }
    if (packet->has_request) {
        size_t size = (size_t)(short_build_request(bytes, packet) - bytes) + packet->length;
        REQUIRE(packet_parse(&run, bytes, size) == PARSE_OK, "a short request does not parse");
        run.mtu = (uint16_t)qp->mtu;
        span_of_own(&payload, packet->payload, packet->length);
        send_packets(channel, route, &qp->path, &run, &payload, 1);
    }
    return true;
}

/* All shards share a channel here, so one waits while another's packet is first. */
static bool peek(struct link *link, struct link_cursor *cursor)
{
    struct process *process = process_of_link(link);

    for (struct channel *channel = process->inbound; channel < process->inbound + world.process_count; channel++) {
        struct transfer *transfer = channel->shared && cursor->taken < RECEIVE_LIMIT ? channel_peek(channel) : NULL;
        if (!transfer || qpn_shard(get_be32(transfer->bytes + 4)) != cursor->shard)
            continue;
        channel->source =
            (struct short_source){1 + (uint64_t)(channel - process->inbound), transfer->path, &process->port};
        cursor->at = transfer;
        cursor->opcode = transfer->opcode;
        return true;
    }
    return false;
}

static bool parse(const struct link_cursor *cursor, uint8_t opcode, struct short_arrival *arrival)
{
    const struct transfer *transfer = cursor->at;
    struct short_packet *packet = &arrival->packet;

    arrival->source = &transfer->channel->source;
    arrival->mtu_and_format = link_mtu_and_format(transfer->mtu, transfer->path.format);
    packet->has_ack = opcode == OPCODE_ACKNOWLEDGE;
    packet->has_request = !packet->has_ack;
    if ((transfer->path.traffic_class & ECN_MASK) == ECN_CONGESTED)
        return false;
    return packet->has_ack ? short_parse_ack(packet, transfer->bytes)
                           : short_parse_request(packet, opcode, transfer->bytes, transfer->size);
}

static void finish_taking(struct link_cursor *cursor, enum engine_case way)
{
    struct transfer *transfer = cursor->at;
    struct channel *channel = transfer->channel;
    struct engine_qp *eqp = worker_find_qp(&channel->receiver->worker, get_be32(transfer->bytes + 4) & QPN_MASK);

    world.cases[way]++;
    cursor->taken++;
    model_watch(&node_of(&eqp->qp)->peer->flow);
    channel_consume(transfer);
    channel_update_receiver(channel);
    channel->receiver->background.idle_since = world.now;
}

static void consume(struct link_cursor *cursor)
{
    finish_taking(cursor, CASE_PREDICTED_RECEIVE);
}

static unsigned receive_shard(struct link *link, unsigned shard, bool *needs_worker, uint64_t now)
{
    struct link_cursor cursor = {.shard = shard};

    while (!*needs_worker && peek(link, &cursor)) {
        struct arrival arrival = {.port = &process_of_link(link)->port, .known_opcode = true};
        transfer_parse(cursor.at, &arrival);
        *needs_worker = !link->links->shard_receiver(link->links, &arrival, now);
        if (!*needs_worker)
            finish_taking(&cursor, CASE_SHARD_RECEIVE);
    }
    return cursor.taken;
}

static bool is_polled(struct link *link, uint64_t now)
{
    const struct process *process = process_of_link(link);

    for (const struct channel *channel = process->inbound; channel < process->inbound + world.process_count; channel++)
        if (channel->delay && !channel->shared)
            return true;
    return false;
}

#define COMMON_OPS                                                                                                     \
    .find_channel = find_channel, .capacity = capacity, .send = send_run, .explain_silence = explain_silence,          \
    .receive = receive

static const struct link_ops shared_ops = {
    COMMON_OPS,     .shared = true,     .send_predicted = send_predicted, .peek = peek,
    .parse = parse, .consume = consume, .receive_shard = receive_shard};
static const struct link_ops network_ops = {COMMON_OPS, .flush = flush, .is_polled = is_polled};

void link_attach(struct process *process)
{
    struct links *links = &process->worker.links;

    links_add(links, &process->shared_link, &shared_ops);
    links_add(links, &process->network_link, &network_ops);
    REQUIRE(link_add_address(links, &process->port, &process->address, 0) == 0, "an address was refused");
    process->unused_channel.link = &process->network_link;
    process->next_arrival = NEVER;
    for (unsigned i = 0; i < MAX_PROCESSES; i++)
        process->inbound[i].receiver = process;
}

void link_enter_thread(struct process *process, struct thread *thread)
{
    world.running = thread;
    if (thread->has_unflushed)
        link_note_unflushed(&process->worker.links, 0);
}

void link_leave_thread(struct process *process)
{
    world.running->has_unflushed = link_has_unflushed(&process->worker.links);
    if (world.running->has_unflushed && process->batch_count)
        world.cases[CASE_BATCH_LEFT]++;
    /* With no thread running, this clears the note and sends nothing. */
    world.running = NULL;
    link_flush(&process->worker.links);
}
